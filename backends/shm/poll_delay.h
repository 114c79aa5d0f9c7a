#pragma once

#include <hwy/cache_control.h>

#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/endpoint.h"
#include "meshcomm/backends/shm/steps.h"

namespace meshcomm::internal::shm {

// Holds back the first poll in a pair's smallest calls, when the two are on far cores.
//
// A writer takes its stamp's line back early, so that the stamp makes one trip. A poll that comes just before the store
// takes the line away again, and then it makes three. A member that comes late waits for nothing, but its own stamp
// is on the way meanwhile.
class PollDelay {
 public:
  PollDelay(const Endpoint& endpoint, const Steps& steps, Distance& distance)
      : endpoint_(endpoint), steps_(steps), distance_(distance) {}

  // Both members call it in the same calls.
  void note_call() {
    if (!memory_traits.gains_from_prefetched_stamps || ++calls_ % kCallsThatCountAsOne != 0) return;
    distance_.measure_in_passing(endpoint_.own_port().short_calls_trail,
                                 endpoint_.port(endpoint_.after(1)).short_calls_trail);
  }

  void before_polling() {
    if (!distance_.is_far() || !memory_traits.gains_from_prefetched_stamps) return;
    // A peer that needed nothing from this member of late may be far ahead.
    if (steps_.last_call_sent() + 1 < endpoint_.collectives_entered()) return;
    for (int pause = 0; pause < kPauses; ++pause) hwy::Pause();
    ++delays_;
  }

  int64_t delays() const { return delays_; }

  static constexpr int kCallsThatCountAsOne = 8;  // A sample takes as long as several of these calls.

 private:
  static constexpr int kPauses = 3;  // Under half a trip.

  const Endpoint& endpoint_;
  const Steps& steps_;
  Distance& distance_;
  uint64_t calls_ = 0;
  int64_t delays_ = 0;
};

}  // namespace meshcomm::internal::shm
