// A writer that has taken its stamp's line back in good time can publish with one trip of that line. But a poll that
// comes just before the store takes the line away again, and then it makes three, which puts the two members out of
// step for the next call too. So a writer with one reader repeats the stamp on a few spare lines, and the reader polls
// each of those only once. The spares are a shortcut: either member may leave them out.
//
// `Lines` has a `head` and its `spares`.
#pragma once

#include "meshcomm/backends/shm/endpoint.h"
#include "meshcomm/core/prefetch.h"

namespace meshcomm::internal::shm {

inline bool gains_from_spare_lines(const Endpoint& endpoint) {
  return memory_traits.gains_from_spare_lines && !endpoint.is_crowded();
}

template <class Lines, class Fill>
[[gnu::always_inline]] inline void fill_stamp_lines(Lines& lines, bool uses_spares, Fill fill) {
  // Stores leave in order, so those lines go first that the reader is least likely to have taken.
  fill(lines.head);
  if (!uses_spares) return;
#pragma GCC unroll 4
  for (int spare = kSpareStamps - 1; spare >= 0; --spare) fill(lines.spares[spare]);
}

template <class Lines>
[[gnu::always_inline]] inline void take_stamp_lines_back(const Lines& lines, bool uses_spares) {
  take_lines_back(&lines.head, kLine);
  if (!uses_spares) return;
  for (const auto& spare : lines.spares) take_lines_back(&spare, kLine);
}

// For a reader that has found nothing on the first spare. Null if the others are not stamped either.
template <class Lines, class IsStamped>
[[gnu::always_inline]] inline const auto* poll_other_spares(const Lines& lines, IsStamped is_stamped) {
  const decltype(lines.head)* found = nullptr;
  for (int spare = 1; spare < kSpareStamps && found == nullptr; ++spare) {
    Endpoint::finish_poll();
    if (is_stamped(lines.spares[spare])) found = &lines.spares[spare];
  }
  return found;
}

}  // namespace meshcomm::internal::shm
