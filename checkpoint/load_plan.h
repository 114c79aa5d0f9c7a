// One member's part of a load. It never communicates.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "meshcomm/checkpoint/catalogue_reader.h"
#include "meshcomm/checkpoint/checkpoint.h"
#include "meshcomm/collectives/world.h"

namespace meshcomm::internal {

struct LoadPlan {
  struct NewStorage {
    Tensor meta, storage;
  };
  std::vector<PieceRead> reads;
  std::vector<std::pair<Tensor, ReduceOp>> blanks;       // Terms of a Partial that take the op's identity.
  std::map<const TensorState*, NewStorage> new_storage;  // By the meta tensor.
  std::vector<std::string> missing;
};

// Checks `state` against the catalogue and allocates for its meta entries. It changes none of them.
absl::StatusOr<LoadPlan> plan_load(const Catalogue& catalogue, const StateDict& state,
                                   const checkpoint::LoadOptions& options, const World& world, Stream stream);

absl::Status read_all(const Catalogue& catalogue, const LoadPlan& plan, Stream stream);

}  // namespace meshcomm::internal
