#pragma once

#include <chrono>

#include "absl/time/time.h"

namespace meshcomm::internal {

// For measuring waits: unlike absl::Now(), it does not jump when the system's time is set.
inline absl::Duration steady_now() { return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()); }

}  // namespace meshcomm::internal
