// How this processor is best fed. Ranks on one host may differ, so no protocol may depend on it. Only tests change it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

namespace meshcomm::internal {

inline constexpr int64_t kLine = 64;  // Of a cache, in bytes.

struct MemoryTraits {
  int64_t usable_cache_bytes;          // Of the last level.
  bool gains_from_strands;             // See in_strands().
  bool gains_from_short_loops;         // See kLoopedPastBytes.
  bool gains_from_looped_trays;        // From that for a pair's short reductions too.
  bool gains_from_prefetched_turns;    // See in_prefetched_strands().
  bool gains_from_prefetched_stamps;   // From taking a polled line back some steps before writing it.
  bool gains_from_spare_lines;         // From that and repeating the line. See backends/shm/spare_lines.h.
  bool gains_from_cached_own_pieces;   // Beside streamed ones. See Collective::caches_own_piece.
  bool gains_from_spread_arenas;       // See suggest_address().
  bool gains_from_joined_copies;       // See joins_copies().
  bool gains_from_early_deals;         // From refilling the trays of a long all_reduce or reduce while emptying them.
  bool gains_from_dirtied_lines;       // See dirty_lines().
  bool gains_from_cold_prefetches;     // See kColdLeadBytes.
  bool gains_from_narrow_float16;      // Zen 4 converts 8 lanes twice in less time than 16 once. Zen 5 does not.
  bool gains_from_halved_conversions;  // See TradedCollectives::all_reduce_in_pair().
  bool gains_from_wide_rows;           // From whole-line vectors, target prefetches and strands for short rows.
  bool gains_from_straight_rows;       // From streaming short rows one by one, without first putting them together.
  bool gains_from_demoted_payloads;    // See demote_lines().
  bool gains_from_short_take_backs;    // See taken_back_up_to_bytes().
  bool gains_from_parcelled_arenas;    // From copying an exchange's arena tensors twice. See Parcels.
  double far_nanoseconds = 85;         // A line that takes longer is on a far core. About one fetch from memory.
  int64_t nearest_cache_bytes = 32 << 10;  // A core's first level, for data.
  int64_t own_cache_bytes = 1 << 20;       // Its second.
};

extern MemoryTraits memory_traits;

// Reads the sizes from the kernel's folder for a core's caches. One that is not there stays a usual one.
void read_cache_sizes(const std::string& folder, MemoryTraits& traits);

// The traits are still zero for a caller's static initialiser that runs before ours.
inline int64_t part_of_own_cache(int parts) {
  return std::max<int64_t>(memory_traits.own_cache_bytes / parts, 2 << 10);
}

// Whether work that reads and writes `bytes` in all would only flush the last-level cache by writing through it.
inline bool outgrows_cache(int64_t bytes) { return bytes > memory_traits.usable_cache_bytes; }

}  // namespace meshcomm::internal
