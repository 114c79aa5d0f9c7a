#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "meshcomm/core/device.h"
#include "meshcomm/core/settings.h"

namespace meshcomm::internal {

// The device of a rank that is `local_rank` of the `local_size` on its host: `wanted` if that is set, else by
// MESHCOMM_DEVICE, else a GPU if there is one. Falling back to the CPU on a machine with a GPU logs a warning.
absl::StatusOr<Device> choose_device(std::optional<Device> wanted, const Settings& settings, int local_rank,
                                     int local_size, const Log& log);

}  // namespace meshcomm::internal
