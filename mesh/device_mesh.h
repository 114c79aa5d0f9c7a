#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "meshcomm/collectives/world.h"
#include "meshcomm/mesh/rank_grid.h"

namespace meshcomm {
namespace internal {
class MeshState;
}

// A RankGrid with a connected group along each dimension. Copies share the groups, and keep the world open. Slices
// use their parent's groups, so one thread at a time may communicate on a mesh and its slices.
class DeviceMesh {
 public:
  DeviceMesh() = default;

  // Collective over `ranks` (all of the world when empty). For any other rank the call is local, and gives a mesh that
  // it can name as the other end of a transfer.
  static absl::StatusOr<DeviceMesh> create(const World& world, std::vector<MeshDim> dims,
                                           std::vector<GlobalRank> ranks = {});

  const World& world() const;
  const RankGrid& grid() const;
  std::optional<std::vector<int>> coordinate() const;  // Empty outside the mesh.

  // These three never communicate. The first two need the caller's coordinate, so they fail outside the mesh.
  absl::StatusOr<ProcessGroup> group(std::string_view dim) const;
  absl::StatusOr<DeviceMesh> slice(std::vector<std::string> dims) const;     // torch's mesh["dp", "tp"], in any order.
  absl::StatusOr<DeviceMesh> select(std::string_view dim, int index) const;  // One stage, mine or not, without `dim`.

  // The same ranks, with `dims` merged into one named `name` where the first of them stood. Collective over the mesh.
  absl::StatusOr<DeviceMesh> flatten(std::vector<std::string> dims, std::string name) const;

 private:
  friend class internal::MeshState;
  std::shared_ptr<const internal::MeshState> state_;
};

}  // namespace meshcomm
