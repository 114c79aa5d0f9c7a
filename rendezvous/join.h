// The ways into a world. Each returns once all ranks have met, or names those who did not come within `timeout`.
// A world of one opens no socket and starts no thread.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "meshcomm/core/settings.h"
#include "meshcomm/rendezvous/control_plane.h"
#include "meshcomm/rendezvous/launcher.h"

namespace meshcomm::internal {

using Joined = absl::StatusOr<std::unique_ptr<ControlPlane>>;

// As `launch` says, whose host must be tidy.
Joined join_launch(const Launch& launch, const Settings& settings, absl::Duration timeout);

// By the launcher's variables; a world of one when there are none.
Joined join_from_env(const Settings& settings, absl::Duration timeout);

// Rank 0 listens at `address` ("host:port").
Joined join_at(std::string_view address, GlobalRank rank, int size, const Settings& settings, absl::Duration timeout);

// Rank 0 listens on a free port, and `share` returns its argument on every rank.
Joined join_by_sharing(const std::function<absl::StatusOr<std::string>(std::string)>& share, GlobalRank rank, int size,
                       const Settings& settings, absl::Duration timeout);

}  // namespace meshcomm::internal
