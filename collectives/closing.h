#pragma once

#include <memory>
#include <vector>

#include "meshcomm/collectives/channel.h"
#include "meshcomm/core/steady_clock.h"

namespace meshcomm::internal {

// The waits of a world's close(). Each group may take a timeout, until one runs out of it, here or on another member.
// The rest then have what is left of one timeout from the start, so a stalled rank does not cost one for each group.
class Closing {
 public:
  Closing(absl::Span<const std::shared_ptr<Channel>> channels, absl::Duration timeout)
      : timeout_(timeout), deadline_(steady_now() + timeout) {
    for (const auto& channel : channels) {
      if (!channel->health().failed()) were_sound_.push_back(channel.get());
    }
  }

  void finish(Channel& channel) const {
    const absl::Status overdue = find_timeout();
    const absl::Duration left = absl::Trunc(deadline_ - steady_now(), absl::Milliseconds(1));
    if (overdue.ok()) return channel.finish(timeout_);
    if (left > absl::ZeroDuration()) return channel.finish(left);
    if (!channel.retire()) channel.health().fail(overdue).IgnoreError();
    channel.finish(timeout_);
  }

 private:
  absl::Status find_timeout() const {
    for (Channel* const channel : were_sound_) {
      if (absl::Status status = channel->health().status(); absl::IsDeadlineExceeded(status)) return status;
    }
    return absl::OkStatus();
  }

  const absl::Duration timeout_;
  const absl::Duration deadline_;  // On the steady clock.
  std::vector<Channel*> were_sound_;
};

}  // namespace meshcomm::internal
