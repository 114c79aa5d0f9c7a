#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

namespace meshcomm::internal {

// Whether a caller waits for its started work at once, as one does that only wants to send and receive together.
//
// Handing such work to another thread and back takes many times as long as a short message. So while the habit lasts,
// new work is kept for its waiter for a while. That is about the time that the habit has saved, and is lost just once
// if the caller computes instead.
class WaitHabit {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::microseconds kAtOnce{5}, kHandOver{10}, kLongestKept{1000};
  static constexpr int kFewestWaits = 8;  // A thread's timed sleep can overrun by about so many handovers.

  explicit WaitHabit(Clock::duration at_once = kAtOnce) : at_once_(at_once) {}

  // Returns for how long to keep the work.
  Clock::duration note_start(Clock::time_point now) {
    if (has_left_work_alone(now)) prompt_waits_ = 0;
    unawaited_since_ = now;
    return prompt_waits_ < kFewestWaits ? Clock::duration::zero() : prompt_waits_ * kHandOver;
  }

  // From a start that may have lost its core to the thread that it woke, or from a wait for earlier work.
  void note_return(Clock::time_point now) {
    if (unawaited_since_) unawaited_since_ = now;
  }

  void note_wait(Clock::time_point now, bool is_for_all) {
    if (has_left_work_alone(now)) {
      prompt_waits_ = 0;
    } else if (is_for_all && unawaited_since_) {
      prompt_waits_ = std::min<int>(prompt_waits_ + 1, kLongestKept / kHandOver);
    }
    if (is_for_all) unawaited_since_.reset();
  }

 private:
  bool has_left_work_alone(Clock::time_point now) const {
    return unawaited_since_ && now - *unawaited_since_ > at_once_;
  }

  Clock::duration at_once_;
  int prompt_waits_ = 0;  // In a row.
  std::optional<Clock::time_point> unawaited_since_;
};

}  // namespace meshcomm::internal
