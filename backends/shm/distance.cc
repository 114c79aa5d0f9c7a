#include "meshcomm/backends/shm/distance.h"

#include <bit>
#include <chrono>
#include <utility>

#include "meshcomm/core/hash.h"
#include "meshcomm/core/memory_traits.h"

namespace meshcomm::internal::shm {

// In one of 64 orders at random, none with a steady stride, so that no prefetcher can follow.
void Distance::lay_trail(Trail& own) {
  random_ = mix(random_, 0);
  // With such a factor and an odd term, the series comes to every stop before it repeats one.
  static_assert(std::has_single_bit(unsigned{Trail::kStops}));
  const uint32_t factor = (random_ >> 32) * 8 + 5, term = random_ | 1;
  uint32_t stop = 0;
  for (int hop = 0; hop <= kHops; ++hop) {
    const uint32_t next = (stop * factor + term) % Trail::kStops;
    own.stops[stop].next.store(next, std::memory_order_relaxed);
    stop = next;
  }
}

double Distance::nanoseconds_a_hop(const Trail& theirs) {
  // The first stop is not timed, since it may also miss the TLB.
  uint32_t stop = theirs.stops[0].next.load(std::memory_order_acquire);
  const auto began = std::chrono::steady_clock::now();
  for (int hop = 0; hop < kHops; ++hop) stop = theirs.stops[stop % Trail::kStops].next.load(std::memory_order_acquire);
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - began).count() / kHops;
}

void Distance::measure(const Trail& theirs) {
  const bool far = nanoseconds_a_hop(theirs) > memory_traits.far_nanoseconds;
  // An interrupt can spoil one sample.
  if (far == std::exchange(last_was_far_, far)) far_ = far;
}

}  // namespace meshcomm::internal::shm
