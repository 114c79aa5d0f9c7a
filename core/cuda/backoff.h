#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/time/time.h"

namespace meshcomm::internal::cuda {

// Paces a loop that polls for something that cannot wake it. It yields at first, and then sleeps for an eighth of the
// time gone by, so a short wait is not lengthened much and a long one uses almost no CPU.
class Backoff {
 public:
  void pause() {
    if (began_ == Clock::time_point()) began_ = Clock::now();
    waited_ = Clock::now() - began_;
    if (waited_ < std::chrono::microseconds(200)) return std::this_thread::yield();
    std::this_thread::sleep_for(std::min<Clock::duration>(waited_ / 8, std::chrono::milliseconds(10)));
  }

  absl::Duration waited() const { return absl::FromChrono(waited_); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point began_;
  Clock::duration waited_{};
};

}  // namespace meshcomm::internal::cuda
