// Checkpoints that have no manifest: Hugging Face's, in which each tensor is whole in one safetensors file, and the
// pieces that torch.distributed.checkpoint writes for Hugging Face storage.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "meshcomm/checkpoint/catalogue.h"

namespace meshcomm::internal {

inline constexpr char kModelName[] = "model.safetensors";
inline constexpr char kModelIndexName[] = "model.safetensors.index.json";
// The key, in the metadata of a file of pieces, of JSON that gives the corner of each in the whole tensor.
inline constexpr char kCornersKey[] = "DCP_SHARDING_INFO";

// `path` is a safetensors file, an index, a model's directory, or its folder in the hub's cache. Only headers are read.
absl::StatusOr<Catalogue> catalogue_model(const std::filesystem::path& path);

}  // namespace meshcomm::internal
