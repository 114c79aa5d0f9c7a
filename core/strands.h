#pragma once

#include <algorithm>
#include <cstdint>

#include "meshcomm/core/memory_traits.h"

namespace meshcomm::internal {

inline constexpr int64_t kStrandTurnBytes = 1 << 10, kStrandsFromBytes = 48 << 10;

// A short range would end before the fetching of its strands got going.
inline bool goes_in_strands(int64_t bytes) { return bytes >= kStrandsFromBytes && memory_traits.gains_from_strands; }

// Covers [0, bytes) with calls of visit(at, length), each of at most `longest`. That is a turn or more, or all of it.
//
// Some processors fetch only so far ahead of one run of addresses, which leaves them waiting for memory or for another
// core. There a long range is cut into strands that take turns.
template <class Visit>
[[gnu::always_inline]] inline void in_strands(int64_t bytes, int64_t longest, Visit visit) {
  constexpr uint64_t kStrands = 4, kPage = 4 << 10, kTurn = kStrandTurnBytes;
  const auto total = static_cast<uint64_t>(bytes);
  // No multiple of a page, or the strands would crowd the same cache sets and memory banks.
  const uint64_t strand = goes_in_strands(bytes) ? (total / kStrands - kTurn) / kPage * kPage + kTurn : 0;
  const uint64_t length = strand > 0 ? kTurn : longest;
  for (uint64_t done = 0, turn = 0; done < total; done += length, ++turn) {
    const uint64_t at = done < kStrands * strand ? turn % kStrands * strand + turn / kStrands * kTurn : done;
    visit(static_cast<int64_t>(at), static_cast<int64_t>(std::min(length, total - done)));
  }
}

}  // namespace meshcomm::internal
