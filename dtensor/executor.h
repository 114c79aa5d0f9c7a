#pragma once

#include "meshcomm/dtensor/dtensor_state.h"

namespace meshcomm::internal {

struct Move {
  const char* name;  // The public call, as a literal.
  const DTensorState& from;
  const DTensorState& to;  // Of the same world, shape and dtype. If its local part is meta, it gets storage.
  // The target is the call's own result. It goes on the source's device if the ranks are the same, and the call keeps
  // no scratch memory.
  bool is_new;
};

// Collective over both meshes. Plans are kept with the target's mesh, up to a fixed number.
absl::Status execute(const Move& move, const CallOptions& options);

// Returns `cause` for a call that is refused before it has a plan. The next call between the two meshes then cannot
// pair with one that a peer did not refuse.
absl::Status refuse(const char* name, const DeviceMesh& from, const DeviceMesh& to, const absl::Status& cause);

}  // namespace meshcomm::internal
