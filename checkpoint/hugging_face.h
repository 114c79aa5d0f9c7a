// Checkpoints in which each tensor is whole in one safetensors file, as Hugging Face lays them out.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "meshcomm/checkpoint/catalogue.h"

namespace meshcomm::internal {

// `path` is a safetensors file, an index, a model's directory, or its folder in the hub's cache. Only headers are read.
absl::StatusOr<Catalogue> catalogue_model(const std::filesystem::path& path);

}  // namespace meshcomm::internal
