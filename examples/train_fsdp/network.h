// The arithmetic of the example, which meshcomm leaves to its user: a network of one hidden layer, and Adam.
// All tensors here are row-major float32 on the CPU.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "meshcomm/meshcomm.h"

namespace train_fsdp {

using Tensors = std::map<std::string, meshcomm::Tensor>;

inline constexpr int kBatchSize = 48;

std::map<std::string, meshcomm::Shape> parameter_shapes();
std::vector<float> initial_values(const meshcomm::Shape& shape);

// Of the batch for `step`, takes every `ranks`-th sample from `rank` on. Sets `gradients` to those samples' share of
// the batch's gradient, and returns their share of its loss. The batch itself does not depend on the number of ranks.
float backpropagate(const Tensors& weights, const Tensors& gradients, int step, int rank, int ranks);

// One update, element by element, so it works on any shard.
void adam(const meshcomm::Tensor& parameter, const meshcomm::Tensor& gradient, const meshcomm::Tensor& mean,
          const meshcomm::Tensor& square, int step);

}  // namespace train_fsdp
