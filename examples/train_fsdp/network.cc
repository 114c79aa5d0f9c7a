#include "network.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <span>

namespace train_fsdp {
namespace {

constexpr int kInputs = 4, kHidden = 50;

std::span<float> values(const meshcomm::Tensor& tensor) {
  return {static_cast<float*>(tensor.data()), static_cast<size_t>(tensor.numel())};
}

float draw(std::mt19937& random) { return std::uniform_real_distribution<float>(-1, 1)(random); }

// What the network is to learn.
float truth(const std::array<float, kInputs>& x) { return std::sin(2 * x[0]) + x[1] * x[2] - x[3]; }

}  // namespace

std::map<std::string, meshcomm::Shape> parameter_shapes() {
  return {{"hidden.weight", {kHidden, kInputs}}, {"hidden.bias", {kHidden}}, {"out.weight", {kHidden, 1}}};
}

std::vector<float> initial_values(const meshcomm::Shape& shape) {
  std::vector<float> result(shape[0] * (shape.size() > 1 ? shape[1] : 1));
  std::mt19937 random(result.size() + shape.size());
  std::generate(result.begin(), result.end(), [&] { return draw(random) / 2; });
  return result;
}

float backpropagate(const Tensors& weights, const Tensors& gradients, int step, int rank, int ranks) {
  const auto weight = values(weights.at("hidden.weight")), d_weight = values(gradients.at("hidden.weight"));
  const auto bias = values(weights.at("hidden.bias")), d_bias = values(gradients.at("hidden.bias"));
  const auto out = values(weights.at("out.weight")), d_out = values(gradients.at("out.weight"));
  for (const std::span<float> gradient : {d_weight, d_bias, d_out}) std::fill(gradient.begin(), gradient.end(), 0);

  std::mt19937 random(step);
  float loss = 0;
  for (int sample = 0; sample < kBatchSize; ++sample) {
    const std::array<float, kInputs> x = {draw(random), draw(random), draw(random), draw(random)};
    if (sample % ranks != rank) continue;
    std::array<float, kHidden> hidden;
    float error = -truth(x);
    for (int unit = 0; unit < kHidden; ++unit) {
      float sum = bias[unit];
      for (int input = 0; input < kInputs; ++input) sum += weight[unit * kInputs + input] * x[input];
      hidden[unit] = std::tanh(sum);
      error += out[unit] * hidden[unit];
    }
    loss += error * error / kBatchSize;
    const float d_error = 2 * error / kBatchSize;
    for (int unit = 0; unit < kHidden; ++unit) {
      const float d_sum = d_error * out[unit] * (1 - hidden[unit] * hidden[unit]);
      d_out[unit] += d_error * hidden[unit];
      d_bias[unit] += d_sum;
      for (int input = 0; input < kInputs; ++input) d_weight[unit * kInputs + input] += d_sum * x[input];
    }
  }
  return loss;
}

void adam(const meshcomm::Tensor& parameter, const meshcomm::Tensor& gradient, const meshcomm::Tensor& mean,
          const meshcomm::Tensor& square, int step) {
  constexpr float kRate = 0.01F, kBeta1 = 0.9F, kBeta2 = 0.999F, kEpsilon = 1e-8F;
  const float mean_scale = 1 - std::pow(kBeta1, static_cast<float>(step));
  const float square_scale = 1 - std::pow(kBeta2, static_cast<float>(step));
  const auto p = values(parameter), g = values(gradient), m = values(mean), v = values(square);
  for (size_t at = 0; at < p.size(); ++at) {
    m[at] = kBeta1 * m[at] + (1 - kBeta1) * g[at];
    v[at] = kBeta2 * v[at] + (1 - kBeta2) * g[at] * g[at];
    p[at] -= kRate * (m[at] / mean_scale) / (std::sqrt(v[at] / square_scale) + kEpsilon);
  }
}

}  // namespace train_fsdp
