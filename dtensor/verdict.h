// Telling every rank of an error that one has seen alone, before any of them moves data.
#pragma once

#include <string>
#include <vector>

#include "meshcomm/mesh/mesh_state.h"

namespace meshcomm::internal {

// Collective over `group`. Gives every member's text, or else an error: this rank's own, or the first member's that
// had one, with its code and with that rank named.
absl::StatusOr<std::vector<std::string>> gather_or_fail(const ProcessGroup& group,
                                                        const absl::StatusOr<std::string>& mine,
                                                        const CallOptions& options);

// Collective over the mesh, and local outside it. Fails on every rank unless all pass the same text.
absl::Status agree_over(const MeshState& mesh, const absl::StatusOr<std::string>& mine, const CallOptions& options);

std::string name_rank(const World& world, GlobalRank rank);  // "global rank 3 on HOST"

}  // namespace meshcomm::internal
