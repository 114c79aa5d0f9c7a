// The job itself: a model spread over a pp x tp mesh, and exported from there to every rank.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <vector>

#include "meshcomm/meshcomm.h"
#include "model_files.h"
#include "partition.h"

namespace export_weights {

// Each of these is collective over the world, which the mesh fills, and fails on all ranks or on none.

// This rank's shards of its own stage's weights.
absl::StatusOr<meshcomm::StateDict> load_stage(const meshcomm::DeviceMesh& mesh, const std::vector<Weight>& weights,
                                               const std::filesystem::path& model);

struct Exported {
  int64_t bytes_moved = 0;  // What the ranks received and did not hold, summed over them.
  absl::Duration time;      // Without the comparisons.
};

// Gives every rank each weight in turn, whole, and compares it with `stored`. No rank holds two at once.
absl::StatusOr<Exported> export_all(const meshcomm::DeviceMesh& mesh, const std::vector<Weight>& weights,
                                    const meshcomm::StateDict& stage, const StoredBytes& stored,
                                    const std::function<void(size_t done)>& on_progress);

}  // namespace export_weights
