// Where each weight of a transformer goes on a pp x tp mesh, judged by its name.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "meshcomm/meshcomm.h"

namespace export_weights {

struct Weight {
  std::string name;
  meshcomm::Shape shape;
  meshcomm::DType dtype;
  int stage;
  std::optional<meshcomm::Shard> split;  // Over tp. Norms, and whatever is not recognised, stay plain tensors.
};

// Each stage gets a run of layers; the first also gets the embeddings, and the last whatever else is in no layer.
// `model` is what checkpoint::describe gives. The result is in order of stage and layer.
std::vector<Weight> partition(const meshcomm::StateDict& model, int stages);

}  // namespace export_weights
