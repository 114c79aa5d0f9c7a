#pragma once

#include <algorithm>
#include <cstdint>

#include "meshcomm/backends/shm/segment.h"
#include "meshcomm/backends/shm/tuning.h"

namespace meshcomm::internal::shm {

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
  static constexpr int kCallsForEachSample = 64;  // Of short calls.
  static constexpr int kHops = 6;                 // That are timed.

  void lay_trail(Trail& own);
  // After the peer has laid `theirs`.
  static double nanoseconds_a_hop(const Trail& theirs);
  void measure(const Trail& theirs);

  bool is_far() const { return far_; }

 private:
  uint64_t random_ = 0;
  bool far_ = false, last_was_far_ = false;
};

// The Distance to one peer over a series of short calls, in which the two need not meet. For each call of the series,
// the reader notes that it read and the writer that it writes.
class ShortCallDistance {
 public:
  ShortCallDistance(Port& own, const Port& peer) : own_(own.short_calls_trail), theirs_(peer.short_calls_trail) {}

  void note_read(int64_t bytes) {
    if (bytes >= kStreamedFarFromBytes && calls_read_++ % Distance::kCallsForEachSample == 0) distance_.lay_trail(own_);
  }
  // Returns whether the bytes should go through memory.
  bool note_write(int64_t bytes) {
    // The slots and envelopes keep a writer from running so far ahead that the reader has not laid its trail.
    constexpr uint64_t kCallsUntilLaid = std::max(kSlots, kEnvelopes) + 1;
    if (bytes < kStreamedFarFromBytes) return false;
    if (calls_written_++ % Distance::kCallsForEachSample == kCallsUntilLaid) distance_.measure(theirs_);
    return distance_.is_far();
  }
  // In a collective every member notes both, whatever its part.
  bool note_call(int64_t piece_bytes) {
    note_read(piece_bytes);
    return note_write(piece_bytes);
  }

 private:
  Trail& own_;
  const Trail& theirs_;
  uint64_t calls_read_ = 0, calls_written_ = 0;
  Distance distance_;  // Apart from that of long calls, since a trail that is followed late may have left its cache.
};

}  // namespace meshcomm::internal::shm
