// What one rank computes on its own. Every tensor is float32, row-major and on the CPU, with a row for each token.
// A rank's share may have no columns at all. Nothing here allocates.
#pragma once

#include <cstdint>

#include "meshcomm/meshcomm.h"

namespace gpt2 {

using meshcomm::Tensor;

inline float* row(const Tensor& matrix, int64_t index) {
  return static_cast<float*>(matrix.data()) + index * matrix.shape().back();
}

// A matrix is [inputs, outputs], as GPT-2 stores it. A layer norm's weight is a vector.
struct Affine {
  Tensor weight, bias;
};

void multiply(const Tensor& in, const Tensor& weight, const Tensor& out);
void add(const Tensor& term, const Tensor& sum);  // A vector is added to every row.
void layer_norm(const Tensor& in, const Affine& norm, float epsilon, const Tensor& out);
void gelu(const Tensor& values);

// The keys and values of the tokens so far, each [heads, positions, head size], and room for a score per position.
struct KvCache {
  Tensor keys, values, scores;
};

// Causal attention for the tokens from `position` on, which are added to `cache`. A row of `qkv` holds the queries of
// the cache's heads, then their keys, then their values.
void attend(const Tensor& qkv, int64_t position, const KvCache& cache, const Tensor& out);

// The dot product of the last row of `in` with each row of `embeddings`.
void score_last_row(const Tensor& in, const Tensor& embeddings, const Tensor& logits);

}  // namespace gpt2
