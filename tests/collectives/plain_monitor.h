#pragma once

#include "meshcomm/backends/communicator.h"

namespace meshcomm::internal {

// For a backend that is tested without a world.
class PlainMonitor : public GroupMonitor {
 public:
  absl::Status status() const override { return absl::OkStatus(); }
  bool has_left(GroupRank) override { return false; }
  void note_wait(const Wait&) override {}
  absl::Status fail(absl::Status cause) override { return cause; }
  absl::Status report_lost(GroupRank) override { return absl::UnavailableError("lost"); }
  absl::Status report_disagreement(GroupRank, Chain) override { return absl::FailedPreconditionError("disagreement"); }
  absl::Status report_unequal_counts(GroupRank, int64_t, int64_t) override { return absl::InternalError("counts"); }
  absl::Status report_timeout(absl::Span<const GroupRank>, absl::Duration) override {
    return absl::DeadlineExceededError("timeout");
  }
};

}  // namespace meshcomm::internal
