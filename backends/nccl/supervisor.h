#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace meshcomm::internal::nccl {

// A shorter wait is not noted.
inline constexpr absl::Duration kLongWait = absl::Milliseconds(100);

// What the NCCL backend needs from the layer above. NCCL cannot tell which peer is late, dead or in another call, so
// unlike a GroupMonitor this one finds that out itself. Each report fails the group and returns its first cause.
class Supervisor {
 public:
  virtual ~Supervisor() = default;

  virtual absl::Status status() const = 0;  // The group's first failure.
  // Group rank 0's argument, on every member. An error has failed the group.
  virtual absl::StatusOr<std::string> share(std::string text) = 0;

  virtual absl::Status report_error(const absl::Status& error) = 0;  // This member's own; it never waits.
  virtual absl::Status adopt_cause(const absl::Status& cause) = 0;   // Another group's; it never waits.
  virtual absl::Status report_timeout(absl::Duration timeout) = 0;

  // NCCL does not say whose fault an error is. This takes a moment to look for a peer that has gone or failed, and
  // reports that one if there is one.
  virtual void look_for_culprit(const absl::Status& error) = 0;
  // Several times a second, while this member's launch is the one that its GPU or its host is waiting in.
  virtual void note_wait(absl::Duration waited, absl::Duration timeout) = 0;

  // Looks for peers that have gone or that disagree, and reports them. The watchdog calls it several times a second.
  // `is_stalled` says that this member has been waiting for its peers since the last time.
  virtual void patrol(bool is_stalled) = 0;
};

}  // namespace meshcomm::internal::nccl
