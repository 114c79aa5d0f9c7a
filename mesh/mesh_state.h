#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "meshcomm/mesh/device_mesh.h"
#include "meshcomm/mesh/grid.h"

namespace meshcomm::internal {

// What a DeviceMesh refers to. Outside the mesh its groups are default-constructed.
class MeshState {
 public:
  // Room for one object of a higher folder, shared by a mesh and its slices.
  struct Attachment {
    std::once_flag made;
    std::shared_ptr<void> object;
  };

  static const MeshState* of(const DeviceMesh& mesh) { return mesh.state_.get(); }
  static DeviceMesh wrap(MeshState state);

  // The group over `dims`, which are one dim, or all the wide ones if `spans_transfers`.
  const ProcessGroup& group(const MeshDims& dims) const { return dims.size() == 1 ? lines[dims[0]] : transfers; }
  absl::Status outside_error(const std::string& call) const;

  World world;
  RankGrid grid;
  std::optional<int> position = {};      // This rank's.
  std::vector<ProcessGroup> lines = {};  // Along each dim.
  // For DTensor's traffic across dims. A slice has its parent's, and may use it for sends and recvs only.
  ProcessGroup transfers = {};
  bool spans_transfers = false;  // Whether the members of `transfers` are the grid's ranks, in order.
  std::shared_ptr<Attachment> attachment = std::make_shared<Attachment>();
};

}  // namespace meshcomm::internal
