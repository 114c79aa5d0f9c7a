#pragma once

#include <algorithm>
#include <cstdint>

#include "meshcomm/backends/shm/segment.h"
#include "meshcomm/backends/shm/tuning.h"

namespace meshcomm::internal::shm {

// A line that takes longer to fetch is on a far core. Only tests change it.
extern double far_nanoseconds;

// Whether a peer's core is so far from this one that chunks should go to it through memory.
//
// An ordinary store to a slot first takes the line back from its last reader. Between cores that share a cache that
// is cheap, and the chunk then never leaves the cache. Between others it costs more than a streaming store to memory.
// Threads move, and so do a virtual machine's cores, so the distance is measured again and again: the peer writes a
// trail of cache lines, each naming the next, and this member times how long it takes to follow.
class Distance {
 public:
  // Measuring costs up to a microsecond, so in a run of messages that take only a few, most skip it.
  static constexpr bool is_cheap_beside(int64_t bytes) { return bytes >= 4 * kSlotBytes; }
  static constexpr bool is_due(uint64_t message, int64_t bytes) { return message % 32 < 2 || is_cheap_beside(bytes); }
  static constexpr int kCallsForEachSample = 64;  // In passing.
  static constexpr int kHops = 6;                 // That are timed.

  void lay_trail(Trail& own);
  // After the peer has laid `theirs`.
  static double nanoseconds_a_hop(const Trail& theirs);
  void measure(const Trail& theirs);

  // The same two, for a series of short calls in which the members need not meet. In every call of it the reader makes
  // the first and the writer the second.
  void lay_in_passing(Trail& own) {
    if (calls_read_++ % kCallsForEachSample == 0) lay_trail(own);
  }
  bool is_far_in_passing(const Trail& theirs) {
    // The slots and envelopes keep a writer from running so far ahead that the reader has not laid its trail.
    constexpr uint64_t kCallsUntilLaid = std::max(kSlots, kEnvelopes) + 1;
    if (calls_written_++ % kCallsForEachSample == kCallsUntilLaid) measure(theirs);
    return far_;
  }

  bool is_far() const { return far_; }

 private:
  uint64_t random_ = 0, calls_read_ = 0, calls_written_ = 0;
  bool far_ = false, last_was_far_ = false;
};

// The Distance to one peer over a group's short collectives. Every member notes each of those, whatever its part.
class ShortCallDistance {
 public:
  ShortCallDistance(Port& own, const Port& peer) : own_(own.short_calls_trail), theirs_(peer.short_calls_trail) {}

  // Returns whether the call's pieces should go through memory.
  bool note_call(int64_t piece_bytes) {
    if (piece_bytes < kStreamedFarFromBytes) return false;
    distance_.lay_in_passing(own_);
    return distance_.is_far_in_passing(theirs_);
  }

 private:
  Trail& own_;
  const Trail& theirs_;
  Distance distance_;  // Apart from that of long calls, since a trail that is followed late may have left its cache.
};

}  // namespace meshcomm::internal::shm
