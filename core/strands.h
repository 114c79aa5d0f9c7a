#pragma once

#include <algorithm>
#include <cstdint>

namespace meshcomm::internal {

inline constexpr int64_t kStrandTurnBytes = 1 << 10, kStrandsFromBytes = 48 << 10;

// Covers [0, bytes) with calls of visit(at, length). Each but the last is one turn long.
//
// A processor fetches only so far ahead of one run of addresses, which leaves it waiting for memory or for another
// core. So a long range is cut into strands that take turns. A short one would end before their fetching got going.
template <class Visit>
[[gnu::always_inline]] inline void in_strands(int64_t bytes, Visit visit) {
  constexpr uint64_t kStrands = 4, kPage = 4 << 10, kTurn = kStrandTurnBytes;
  const auto total = static_cast<uint64_t>(bytes);
  // No multiple of a page, or the strands would crowd the same cache sets and memory banks.
  const uint64_t strand = bytes < kStrandsFromBytes ? 0 : (total / kStrands - kTurn) / kPage * kPage + kTurn;
  for (uint64_t done = 0, turn = 0; done < total; done += kTurn, ++turn) {
    const uint64_t at = done < kStrands * strand ? turn % kStrands * strand + turn / kStrands * kTurn : done;
    visit(static_cast<int64_t>(at), static_cast<int64_t>(std::min(kTurn, total - done)));
  }
}

}  // namespace meshcomm::internal
