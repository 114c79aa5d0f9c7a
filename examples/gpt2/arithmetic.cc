#include "arithmetic.h"

#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace gpt2 {
namespace {

void softmax(float* scores, int64_t count) {
  const float largest = *std::max_element(scores, scores + count);
  float total = 0;
  for (int64_t at = 0; at < count; ++at) total += scores[at] = std::exp(scores[at] - largest);
  cblas_sscal(count, 1 / total, scores, 1);
}

}  // namespace

void multiply(const Tensor& in, const Tensor& weight, const Tensor& out) {
  const int64_t tokens = in.shape()[0], inputs = weight.shape()[0], outputs = weight.shape()[1];
  if (weight.numel() == 0) {
    std::fill_n(row(out, 0), out.numel(), 0.0F);
  } else if (tokens == 1) {
    cblas_sgemv(CblasRowMajor, CblasTrans, inputs, outputs, 1, row(weight, 0), outputs, row(in, 0), 1, 0, row(out, 0),
                1);
  } else {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, tokens, outputs, inputs, 1, row(in, 0), inputs,
                row(weight, 0), outputs, 0, row(out, 0), outputs);
  }
}

void add(const Tensor& term, const Tensor& sum) {
  for (int64_t at = 0; at < sum.numel(); at += term.numel()) {
    cblas_saxpy(term.numel(), 1, row(term, 0), 1, row(sum, 0) + at, 1);
  }
}

void layer_norm(const Tensor& in, const Affine& norm, float epsilon, const Tensor& out) {
  const int64_t width = in.shape()[1];
  const float *const weight = row(norm.weight, 0), *const bias = row(norm.bias, 0);
  for (int64_t token = 0; token < in.shape()[0]; ++token) {
    const float* const x = row(in, token);
    float* const y = row(out, token);
    const float mean = std::accumulate(x, x + width, 0.0) / width;
    for (int64_t at = 0; at < width; ++at) y[at] = x[at] - mean;
    const float scale = 1 / std::sqrt(cblas_sdot(width, y, 1, y, 1) / width + epsilon);
    for (int64_t at = 0; at < width; ++at) y[at] = y[at] * scale * weight[at] + bias[at];
  }
}

// The usual x/2 (1 + tanh u) equals x / (1 + exp(-2u)), which is cheaper.
void gelu(const Tensor& values) {
  constexpr float kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  std::for_each_n(row(values, 0), values.numel(),
                  [](float& x) { x /= 1 + std::exp(-2 * kRootOfTwoOverPi * (x + 0.044715F * x * x * x)); });
}

void attend(const Tensor& qkv, int64_t position, const KvCache& cache, const Tensor& out) {
  const int64_t heads = cache.keys.shape()[0], positions = cache.keys.shape()[1], size = cache.keys.shape()[2];
  float* const scores = row(cache.scores, 0);
  for (int64_t head = 0; head < heads; ++head) {
    float *const keys = row(cache.keys, head * positions), *const values = row(cache.values, head * positions);
    for (int64_t token = 0; token < qkv.shape()[0]; ++token) {
      const float* const query = row(qkv, token) + head * size;
      const int64_t seen = position + token + 1;
      std::copy_n(query + heads * size, size, keys + (seen - 1) * size);
      std::copy_n(query + 2 * heads * size, size, values + (seen - 1) * size);
      cblas_sgemv(CblasRowMajor, CblasNoTrans, seen, size, 1 / std::sqrt(size), keys, size, query, 1, 0, scores, 1);
      softmax(scores, seen);
      cblas_sgemv(CblasRowMajor, CblasTrans, seen, size, 1, values, size, scores, 1, 0, row(out, token) + head * size,
                  1);
    }
  }
}

void score_last_row(const Tensor& in, const Tensor& embeddings, const Tensor& logits) {
  const int64_t width = in.shape()[1];
  cblas_sgemv(CblasRowMajor, CblasNoTrans, logits.numel(), width, 1, row(embeddings, 0), width,
              row(in, in.shape()[0] - 1), 1, 0, row(logits, 0), 1);
}

}  // namespace gpt2
