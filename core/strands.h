#pragma once

#include <cstdint>

namespace meshcomm::internal {

inline constexpr int64_t kStrandTurnBytes = 1 << 10;

// Covers [0, bytes) with calls of visit(at, length). Each but the last is one turn long.
//
// A processor fetches only so far ahead of one run of addresses, which leaves it waiting for memory or for another
// core. So a long range is cut into strands that take turns. A short one would end before their fetching got going.
template <class Visit>
[[gnu::always_inline]] inline void in_strands(int64_t bytes, Visit visit) {
  constexpr int64_t kStrands = 4, kShortestStrand = 64 << 10, kPage = 4 << 10;
  // No multiple of a page, or the strands would crowd the same cache sets and memory banks.
  const int64_t strand =
      bytes < kStrands * kShortestStrand ? 0 : (bytes / kStrands - kStrandTurnBytes) / kPage * kPage + kStrandTurnBytes;
  for (int64_t at = 0; at < strand; at += kStrandTurnBytes) {
    for (int64_t index = 0; index < kStrands; ++index) visit(index * strand + at, kStrandTurnBytes);
  }
  int64_t at = kStrands * strand;
  for (; bytes - at > kStrandTurnBytes; at += kStrandTurnBytes) visit(at, kStrandTurnBytes);
  visit(at, bytes - at);
}

}  // namespace meshcomm::internal
