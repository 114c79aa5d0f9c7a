#include "partition.h"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace export_weights {
namespace {

using meshcomm::Shape;
using meshcomm::Shard;

// Whether the name, without its last part, ends in one of `modules`.
bool is_in(const std::string& name, std::initializer_list<const char*> modules) {
  const std::string module = absl::StrCat(".", name.substr(0, name.rfind('.')));
  return std::any_of(modules.begin(), modules.end(),
                     [&](const char* ending) { return module.ends_with(absl::StrCat(".", ending)); });
}

// Megatron splits the first matrix of each pair by its outputs (columns) and the second by its inputs (rows), so that
// nothing is exchanged between the two. Only the first one's bias is split. Embeddings are split by vocabulary.
std::optional<Shard> split_of(const std::string& name, const Shape& shape) {
  const bool is_matrix = shape.size() == 2 && name.ends_with(".weight");
  const bool is_bias = shape.size() == 1 && name.ends_with(".bias");
  if (!is_matrix && !is_bias) return std::nullopt;

  // GPT-2's Conv1D stores [inputs, outputs], and has Q, K and V side by side in one matrix.
  const int last = is_matrix ? 1 : 0;
  if (is_in(name, {"c_attn"}) && shape[last] > 0 && shape[last] % 3 == 0) {
    return Shard{.dim = last, .segments = std::vector<int64_t>(3, shape[last] / 3)};
  }
  if (is_in(name, {"c_fc"})) return Shard{last};
  if (is_in(name, {"c_proj"}) && is_matrix) return Shard{0};

  // A Linear stores [outputs, inputs].
  if (is_in(name, {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "query", "key", "value", "intermediate.dense",
                   "fc1", "wte", "embed_tokens", "word_embeddings", "lm_head"})) {
    return Shard{0};
  }
  if (is_in(name, {"o_proj", "out_proj", "down_proj", "output.dense", "fc2"}) && is_matrix) return Shard{1};
  return std::nullopt;
}

// A name's place in the forward pass: "encoder.layer.3.output.bias" is in layer 3 of the stack "encoder.layer.".
struct Position {
  enum Part { embeddings, layers, head };
  Part part;
  std::string stack = {};
  int layer = 0;

  bool operator<(const Position& other) const {
    return std::tie(part, stack, layer) < std::tie(other.part, other.stack, other.layer);
  }
};

Position position_of(const std::string& name) {
  std::string stack;
  for (const std::string& part : std::vector<std::string>(absl::StrSplit(name, '.'))) {
    if (int layer = 0; absl::SimpleAtoi(part, &layer)) return {Position::layers, stack, layer};
    stack += part + ".";
  }
  return {absl::StrContains(name, "embed") || is_in(name, {"wte", "wpe"}) ? Position::embeddings : Position::head};
}

}  // namespace

std::vector<Weight> partition(const meshcomm::StateDict& model, int stages) {
  std::map<Position, std::vector<std::string>> names_at;
  for (const auto& [name, tensor] : model) names_at[position_of(name)].push_back(name);
  const int64_t layers = std::count_if(names_at.begin(), names_at.end(),
                                       [](const auto& entry) { return entry.first.part == Position::layers; });

  std::vector<Weight> weights;
  int64_t layers_placed = 0;
  for (const auto& [position, names] : names_at) {
    int stage = position.part == Position::head ? stages - 1 : 0;
    if (position.part == Position::layers) stage = static_cast<int>(layers_placed++ * stages / layers);
    for (const std::string& name : names) {
      const auto& tensor = std::get<meshcomm::Tensor>(model.at(name));
      weights.push_back({name, tensor.shape(), tensor.dtype(), stage, split_of(name, tensor.shape())});
    }
  }
  return weights;
}

}  // namespace export_weights
