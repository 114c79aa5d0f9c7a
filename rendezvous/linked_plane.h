#pragma once

#include <memory>

#include "meshcomm/core/log.h"
#include "meshcomm/rendezvous/control_plane.h"
#include "meshcomm/rendezvous/launcher.h"
#include "meshcomm/rendezvous/member_table.h"

namespace meshcomm::internal {

// The control plane of a rank that has joined. What a rank sends to itself is handled on the calling thread.
absl::StatusOr<std::unique_ptr<ControlPlane>> make_control_plane(MemberTable table, const LogSettings& log,
                                                                 LauncherLine launcher);

}  // namespace meshcomm::internal
