// How messages speak of the members of a group or mesh.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "meshcomm/core/rank.h"

namespace meshcomm::internal {

// "4,5,6,7", cut short in the middle when there are many.
std::string list_ranks(absl::Span<const GlobalRank> ranks);

// The error for a `rank` that names none of `members`, with a hint if the other kind of rank would. `role` is what it
// was given as, such as "root", and `whole` is "group" or "mesh".
[[gnu::cold]] absl::Status not_among(absl::Span<const GlobalRank> members, Rank rank, const char* role,
                                     const char* whole);

}  // namespace meshcomm::internal
