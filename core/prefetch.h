// Prefetching where the processor's own falls short.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "meshcomm/core/reduction.h"
#include "meshcomm/core/strands.h"

namespace meshcomm::internal {

// About what is reduced while a line comes from a far core. It helps all floats a little, and small ones most: their
// kernels take so many instructions a line that they would fetch lines almost one by one.
inline constexpr int64_t kPrefetchLeadBytes = 1 << 10;
// In a longer range, the processor's own fetching gets going.
inline constexpr int64_t kPrefetchedBelowBytes = kStrandsFromBytes;

// For a long source that is cold: in memory, or in a far core's cache. Zen 5 does not fetch far enough ahead of one
// by itself, though a source in a near cache is slower for this.
inline constexpr int64_t kColdLeadBytes = 4 << 10;
inline bool prefetches_if_cold(int64_t bytes) {
  return bytes >= kPrefetchedBelowBytes && memory_traits.gains_from_cold_prefetches;
}

[[gnu::always_inline]] inline void prefetch_lines(const std::byte* from, int64_t bytes) {
  asm volatile("");  // Or GCC takes a function that only prefetches for one that does nothing, and drops its calls.
  for (int64_t at = 0; at < bytes; at += kLine) __builtin_prefetch(from + at);
}

// Before they are written, from the cores that last read them.
[[gnu::always_inline]] inline void take_lines_back(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLine) {
#ifdef __x86_64__  // There the builtin would prefetch for reading, unless every caller had a compiler flag.
    asm volatile("prefetchw %0" : : "m"(static_cast<const std::byte*>(from)[at]));
#else
    asm volatile("");
    __builtin_prefetch(static_cast<const std::byte*>(from) + at, 1);
#endif
  }
}

inline constexpr int64_t kPrefetchedTurnsFromBytes = 8 << 10;
inline bool prefetches_turns(int64_t bytes) {
  return bytes >= kPrefetchedTurnsFromBytes && memory_traits.gains_from_prefetched_turns;
}

// in_strands(), but if it `prefetches`, each turn begins with prefetch(at, length) for a later one. That stays within
// the range, since another core may be using what follows.
//
// Sapphire Rapids waits for the lines of a cold target almost one by one, and fetches ahead only within a page.
template <int64_t kTurn = kStrandTurnBytes, class Prefetch, class Visit>
[[gnu::always_inline]] inline void in_prefetched_strands(int64_t bytes, int64_t longest, bool prefetches,
                                                         Prefetch prefetch, Visit visit) {
  constexpr int64_t kLead = std::max<int64_t>(kTurn, 512);
  const int64_t done = prefetches ? bytes - bytes % kTurn : 0;
  const int64_t strand = prefetches ? strand_bytes(bytes) : 0;
  // One loop with one visit, which may be a whole kernel: a branch within in_strands() doubles the library's code.
  for (uint64_t turn = 0; turn < static_cast<uint64_t>(done / kTurn); ++turn) {
    auto at = static_cast<int64_t>(turn * kTurn);
    if (at < kStrands * strand) at = static_cast<int64_t>(turn % kStrands * strand + turn / kStrands * kTurn);
    if (at + kLead + kTurn <= bytes) prefetch(at + kLead, kTurn);
    visit(at, kTurn);
  }
  in_strands<kTurn>(
      bytes - done,
      longest, [&](int64_t at, int64_t length) __attribute__((always_inline)) { visit(done + at, length); });
}

// Moves lines that were just written out to the shared cache, where another core finds them sooner than in this one's.
// A processor without the instruction takes it for one that does nothing.
[[gnu::always_inline]] inline void demote_lines([[maybe_unused]] const std::byte* from,
                                                [[maybe_unused]] int64_t bytes) {
#ifdef __x86_64__
  for (int64_t at = 0; at < bytes; at += kLine) asm volatile("cldemote %0" : : "m"(from[at]));
#endif
}

// Before a kernel runs, for the lines that it does not prefetch itself.
[[gnu::always_inline]] inline void prefetch_start(const std::byte* input, int64_t bytes) {
  if (bytes > kLine) prefetch_lines(input, std::min(bytes, kPrefetchLeadBytes));
}

// In each turn of a kernel, which takes `turn` bytes from `at`. It stops at the inputs' end, since another core may be
// writing what follows. More than two inputs keep enough lines on their way, and are slower for it.
template <class Inputs>
[[gnu::always_inline]] inline void prefetch_ahead(const Inputs& inputs, int64_t bytes, int64_t at, int64_t turn,
                                                  bool are_cold) {
  if constexpr (std::is_same_v<Inputs, TwoInputs>) {
    const bool is_short = bytes < kPrefetchedBelowBytes;
    const int64_t lead = is_short ? kPrefetchLeadBytes : kColdLeadBytes;
    const int64_t last = is_short || are_cold ? bytes - lead - turn : -1;
    if (at > last) return;
    for (const std::byte* const input : inputs) prefetch_lines(input + at + lead, turn);
  }
}

}  // namespace meshcomm::internal
