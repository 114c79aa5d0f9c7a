#pragma once

#include <algorithm>
#include <cstdint>

#include "meshcomm/core/memory_traits.h"

namespace meshcomm::internal {

inline constexpr int64_t kStrands = 4, kStrandsFromBytes = 48 << 10;
// The usual turn is so short that the processor has all the strands' loads in view at once.
inline constexpr int64_t kStrandTurnBytes = 256, kLongestStrandTurnBytes = 1 << 10;

// A short range would end before the fetching of its strands got going.
inline bool goes_in_strands(int64_t bytes) { return bytes >= kStrandsFromBytes && memory_traits.gains_from_strands; }

// Of each strand, or 0. It is no multiple of a page, or the strands would crowd the same cache sets and memory banks.
inline int64_t strand_bytes(int64_t bytes) {
  constexpr int64_t kPage = 4 << 10, kStagger = kLongestStrandTurnBytes;
  return goes_in_strands(bytes) ? (bytes / kStrands - kStagger) / kPage * kPage + kStagger : 0;
}

// Covers [0, bytes) with calls of visit(at, length), each of at most `longest`. That is a turn or more, or all of it.
//
// Some processors fetch only so far ahead of one run of addresses, which leaves them waiting for memory or for another
// core. There a long range is cut into strands that take turns.
template <int64_t kTurn = kStrandTurnBytes, class Visit>
[[gnu::always_inline]] inline void in_strands(int64_t bytes, int64_t longest, Visit visit) {
  static_assert(kLongestStrandTurnBytes % kTurn == 0);
  const int64_t strand = strand_bytes(bytes);
  for (int64_t at = 0; at < strand; at += kTurn) {
#pragma GCC unroll 4
    for (int64_t index = 0; index < kStrands; ++index) visit(index * strand + at, kTurn);
  }
  for (int64_t at = kStrands * strand; at < bytes; at += longest) visit(at, std::min(longest, bytes - at));
}

}  // namespace meshcomm::internal
