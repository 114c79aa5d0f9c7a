// Where one way of moving bytes gives way to another. What depends on fitting a cache follows that cache's size. The
// constants weigh a copy against a step, a fence or a prefetch, and members must agree on those that shape a protocol.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/backends/shm/segment.h"
#include "meshcomm/core/reduction.h"
#include "meshcomm/core/strands.h"

namespace meshcomm::internal::shm {

// Up to here, even pieces go inline.
inline constexpr int64_t kInlineUpToBytes = 1 << 10;

// Between these, a loop of vectors beats memcpy on Zen 3 and 5, where that is slow to start but then catches up.
inline constexpr int64_t kLoopedPastBytes = 2 << 10, kLoopedBelowBytes = 8 << 10;

// From here on, streaming a piece to a far reader saves more than its fence costs.
inline constexpr int64_t kStreamedFarFromBytes = 3 << 10;

// Up to here, demoting a payload saves its reader more than it costs its writer. One that trades has a tray to
// read meanwhile.
inline constexpr int64_t kDemotedUpToBytes = 4 << 10, kDemotedTrayUpToBytes = 2 << 10;

// From here on, copying once pays for the two extra steps that show the buffers and hand them back.
inline constexpr int64_t kMappedFromBytes = 8 << 10;

// A shorter piece stays in or beside the nearest cache, so copying it again later costs nothing more.
inline int64_t fetched_twice_below_bytes() { return memory_traits.nearest_cache_bytes * 3 / 2; }

// Up to here, a reduction's time is in its steps, so each member reads all the inputs and saves one.
inline constexpr int64_t kOnePhaseUpToBytes = 32 << 10;
static_assert(kOnePhaseUpToBytes < kStrandsFromBytes, "A member that goes in strands may keep the other of two NaNs");

// Whether each member reduces a share, and a second step spreads the results.
inline bool takes_two_phases(const FlatOp& op, int64_t bytes, int members) {
  return bytes * members > kOnePhaseUpToBytes ||
         (op.kind == OpKind::all_reduce && bytes > kInlineUpToBytes && reduces_slowly(op.dtype, op.reduce));
}

// Up to here, waiting for the answer to a send's offer can take longer than the copy that it may save.
inline constexpr int64_t kUnansweredUpToBytes = 256 << 10;

// Up to here, a parcel's second copy costs less than the steps that would save it.
inline constexpr int64_t kParcelledArenasUpToBytes = 32 << 10;

// Up to here, a piece that a peer has read stays in that core's own cache, beside its copy.
inline int64_t stays_with_reader_up_to_bytes() { return memory_traits.own_cache_bytes / 2; }

// Even from a near core.
inline bool is_slow_to_take_back(int64_t bytes) {
  return memory_traits.gains_from_dirtied_lines && bytes <= stays_with_reader_up_to_bytes();
}

// Whether the only reader of a slot or an enclosure calls dirty_lines() on it. A streamed one is not taken back, and a
// shorter one is prefetched in time.
inline bool dirties_after_reading(int64_t bytes, bool was_streamed) {
  return memory_traits.gains_from_dirtied_lines && bytes > kInlineUpToBytes && !was_streamed;
}

inline constexpr int64_t kSmallestChunkBytes = 8 << 10;
inline constexpr int kUsualChunks = 4;
// Up to here, a writer takes back the lines for its next payload. It has less time to spare if it has one to read.
inline int64_t taken_back_up_to_bytes(bool is_exchange = false) {
  return !memory_traits.gains_from_short_take_backs ? kSmallestChunkBytes : is_exchange ? 512 : 4 << 10;
}
// In a longer pipeline, the wait for a slot's lines overlaps with the reading of the chunk before.
inline constexpr int kTakesSlotsBackUpToSteps = 2;

// A message is cut into several chunks, so that writer and reader copy at once, but not into tiny ones.
constexpr int64_t chunk_bytes(int64_t bytes, int chunks = kUsualChunks) {
  if (bytes <= kSmallestChunkBytes) return bytes;
  return std::clamp(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes) / chunks)), kSmallestChunkBytes,
                    kSlotBytes);
}

// The length of the chunk that starts `at` bytes into a piece; 0 past its end.
constexpr int64_t chunk_at(int64_t at, int64_t chunk, int64_t piece_bytes) {
  return std::clamp<int64_t>(piece_bytes - at, 0, chunk);
}

}  // namespace meshcomm::internal::shm
