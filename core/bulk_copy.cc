#include "meshcomm/core/bulk_copy.h"

#include <algorithm>
#include <functional>

#include "meshcomm/core/dispatch.h"
#include "meshcomm/core/prefetch.h"
#include "meshcomm/core/strands.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshcomm/core/bulk_copy.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace meshcomm::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Whole lines only: a partly streamed one is read back from memory after all.
template <bool kStreaming>
HWY_INLINE void copy_lines(std::byte* to, const std::byte* from, int64_t bytes) {
  const hn::CappedTag<uint32_t, kLine / sizeof(uint32_t)> d;
  const auto vector = static_cast<int64_t>(hn::Lanes(d) * sizeof(uint32_t));
  for (int64_t line = 0; line < bytes; line += kLine) {
    for (int64_t at = line; at < line + kLine; at += vector) {
      const auto lanes = hn::LoadU(d, reinterpret_cast<const uint32_t*>(from + at));
      auto* const target = reinterpret_cast<uint32_t*>(to + at);
      kStreaming ? hn::Stream(lanes, d, target) : hn::StoreU(lanes, d, target);
    }
  }
}

template <bool kStreaming>
HWY_INLINE void copy_by_lines(std::byte* to, const std::byte* from, int64_t bytes) {
  const int64_t head = std::min(bytes, bytes_to_next_line(to));
  const int64_t end = head + (bytes - head) / kLine * kLine;
  copy_bytes(to, from, head);
  in_prefetched_strands(
      end - head, end - head, prefetches_turns(bytes),
      [&](int64_t at, int64_t length) HWY_ATTR {
        prefetch_lines(from + head + at, length);
        if (!kStreaming) take_lines_back(to + head + at, length);
      },
      [&](int64_t at, int64_t length) HWY_ATTR { copy_lines<kStreaming>(to + head + at, from + head + at, length); });
  copy_bytes(to + end, from + end, bytes - end);
}

template <bool kStreaming>
HWY_INLINE void copy_prefetched(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t at = std::min(bytes, bytes_to_next_line(to));
  copy_bytes(to, from, at);
  for (; at + kColdLeadBytes < bytes; at += kLine) {
    __builtin_prefetch(from + at + kColdLeadBytes);
    copy_lines<kStreaming>(to + at, from + at, kLine);
  }
  copy_by_lines<kStreaming>(to + at, from + at, bytes - at);
}

// The source of a long stream is mostly cold, and otherwise the stores take longer than the loads.
void stream(std::byte* to, const std::byte* from, int64_t bytes) {
  prefetches_if_cold(bytes) ? copy_prefetched<true>(to, from, bytes) : copy_by_lines<true>(to, from, bytes);
}
void store_cold(std::byte* to, const std::byte* from, int64_t bytes) { copy_prefetched<false>(to, from, bytes); }
void store(std::byte* to, const std::byte* from, int64_t bytes) { copy_by_lines<false>(to, from, bytes); }

template <bool kStreaming>
HWY_INLINE void empty_by_lines(std::byte* to, std::byte* buffer, int64_t bytes) {
  constexpr int64_t kTurn = 256;
  const int64_t head = std::min(bytes, bytes_to_next_line(to));
  const int64_t in_turns = (bytes - head) / kTurn * kTurn;
  copy_bytes(to, buffer, head);
  for (int64_t at = 0; at < in_turns; at += kTurn) {
    copy_lines<kStreaming>(to + head + at, buffer + head + at, kTurn);
    dirty_lines(buffer + at, kTurn);
  }
  copy_by_lines<kStreaming>(to + head + in_turns, buffer + head + in_turns, bytes - head - in_turns);
  dirty_lines(buffer + in_turns, bytes - in_turns);
}

void empty_lines(std::byte* to, std::byte* buffer, int64_t bytes, bool streaming) {
  streaming ? empty_by_lines<true>(to, buffer, bytes) : empty_by_lines<false>(to, buffer, bytes);
}

// Each target's lines start at an offset of its own, so what one loop can copy to all of them is a line short.
HWY_INLINE int64_t shared_lines_of(int64_t bytes) { return std::max<int64_t>(bytes / kLine - 1, 0) * kLine; }

// What such a loop leaves out.
template <bool kStreaming>
void copy_ends(std::byte* to, const std::byte* from, int64_t bytes) {
  const int64_t head = std::min(bytes, bytes_to_next_line(to));
  const int64_t tail = head + shared_lines_of(bytes);
  copy_bytes(to, from, head);
  copy_by_lines<kStreaming>(to + tail, from + tail, bytes - tail);
}

// Two targets are runs enough to keep the processor fetching, so they need no strands.
void store_to_both(std::byte* first, std::byte* second, const std::byte* from, int64_t bytes) {
  if (first == from || second == from) return store(first == from ? second : first, from, bytes);
  const int64_t first_head = bytes_to_next_line(first), second_head = bytes_to_next_line(second);
  constexpr int64_t kTurn = HWY_MAX_BYTES == kLine ? 4 * kLine : kLine;  // Turns of one vector are slower.
  const int64_t shared = shared_lines_of(bytes);
  const auto store_turn = [&](int64_t at, int64_t length) HWY_ATTR {
    copy_lines<false>(first + first_head + at, from + first_head + at, length);
    copy_lines<false>(second + second_head + at, from + second_head + at, length);
  };
  for (int64_t at = 0; at + kTurn <= shared; at += kTurn) store_turn(at, kTurn);
  store_turn(shared - shared % kTurn, shared % kTurn);
  copy_ends<false>(first, from, bytes);
  copy_ends<false>(second, from, bytes);
}

void copy_in_turns(absl::Span<const CopyTarget> targets, const std::byte* from, int64_t bytes) {
  constexpr int64_t kTurn = 2 * kStrandTurnBytes;  // Shorter runs of streams to several targets are slower.
  const int64_t prefetched_end = prefetches_if_cold(bytes) ? bytes - kColdLeadBytes : 0;
  const auto prefetch = [&](int64_t at, int64_t length) HWY_ATTR {
    prefetch_lines(from + at, length);
    for (const auto [to, streaming] : targets) {
      if (to != from && !streaming) take_lines_back(to + at, length);
    }
  };
  const auto copy_turn = [&](int64_t at, int64_t length) HWY_ATTR {
    if (at + length <= prefetched_end) prefetch_lines(from + at + kColdLeadBytes, length);
    for (const auto [to, streaming] : targets) {
      if (to == from) continue;
      const int64_t start = bytes_to_next_line(to) + at;
      streaming ? copy_lines<true>(to + start, from + start, length)
                : copy_lines<false>(to + start, from + start, length);
    }
  };
  in_prefetched_strands<kTurn>(shared_lines_of(bytes), kLongestStrandTurnBytes, prefetches_turns(bytes), prefetch,
                               copy_turn);
  for (const auto [to, streaming] : targets) {
    if (to != from) streaming ? copy_ends<true>(to, from, bytes) : copy_ends<false>(to, from, bytes);
  }
}

template <bool kStreaming, bool kStreamsKept, bool kIsCold = false>
HWY_INLINE void refill_by_lines(const Refill& refill, int64_t bytes) {
  // A load waits for a recent store to the same place in any other page, and a stream takes long. In shorter turns,
  // one copy's stores hold up the next one's loads, and a target just ahead of a source costs several times as much.
  // Zen 5 minds that less than long bursts of prefetches.
  constexpr int64_t kTurn = kIsCold ? 256 : kStreaming ? 1024 : 512;
  const auto [to, buffer, from, kept, kept_from, caches_kept] = refill;
  const int64_t shared = shared_lines_of(bytes);
  const int64_t head = std::min(bytes, bytes_to_next_line(to));
  const int64_t kept_head = std::min(bytes, bytes_to_next_line(kept));
  const bool has_two_sources = kept != nullptr && kept_from != from;
  copy_bytes(to, buffer, head);
  for (int64_t at = 0; at < shared; at += kTurn) {
    const int64_t length = std::min(kTurn, shared - at);
    for (int64_t line = at; line < at + length; line += kLine) {
      // The processor's own fetching falls behind among so many runs. With both kinds of store, a shorter lead and no
      // claim on the cache are quicker.
      constexpr bool kMixes = kStreaming != kStreamsKept;
      if constexpr (kIsCold) {
        __builtin_prefetch(from + line + kColdLeadBytes, 0, 0);
        if (has_two_sources) __builtin_prefetch(kept_from + line + kColdLeadBytes, 0, 0);
        // It may come from a far core, which may be writing what follows it.
        if (line + kColdLeadBytes / 2 < bytes) __builtin_prefetch(buffer + line + kColdLeadBytes / 2);
      } else {
        __builtin_prefetch(from + line + (kMixes ? 1024 : 4096), 0, kMixes ? 0 : 2);
      }
      copy_lines<kStreaming>(to + head + line, buffer + head + line, kLine);
    }
    copy_lines<false>(buffer + at, from + at, length);
    if (kept != nullptr) copy_lines<kStreamsKept>(kept + kept_head + at, kept_from + kept_head + at, length);
  }
  copy_by_lines<kStreaming>(to + head + shared, buffer + head + shared, bytes - head - shared);
  copy_bytes(buffer + shared, from + shared, bytes - shared);
  if (kept != nullptr) copy_ends<kStreamsKept>(kept, kept_from, bytes);
}

void refill_lines(const Refill& refill, int64_t bytes, bool streaming) {
  if (!streaming) return refill_by_lines<false, false>(refill, bytes);
  if (refill.kept != nullptr && refill.caches_kept) return refill_by_lines<true, false>(refill, bytes);
  if (prefetches_if_cold(bytes)) return refill_by_lines<true, true, true>(refill, bytes);
  refill_by_lines<true, true>(refill, bytes);
}

// The processor's own prefetcher does not follow rows at an odd stride.
HWY_INLINE int64_t rows_to_prefetch(int64_t row_bytes) { return 1 + 2048 / row_bytes; }

// In turns of one vector or two, which are at most the shortest row.
template <int kVectors>
HWY_INLINE void copy_rows(std::byte* to, const std::byte* from, int64_t row_bytes, const CopyAxis rows,
                          int64_t rows_to_come) {
  const hn::CappedTag<uint8_t, kShortestRowBytes / kVectors> d;
  const auto vector = static_cast<int64_t>(hn::Lanes(d));
  const int64_t turn = kVectors * vector;
  int64_t ahead = rows_to_prefetch(row_bytes) * rows.from_stride;
  // Past the last row may be pages that were never touched, where a prefetch takes longer than copying a row.
  const int64_t prefetching_rows = rows.length + rows_to_come - rows_to_prefetch(row_bytes);
  constexpr bool kPrefetchesTarget = kVectors == 1;
  int64_t target_ahead = rows_to_prefetch(row_bytes) * rows.to_stride;
  const auto copy_turn = [&](int64_t at) HWY_ATTR {
    __builtin_prefetch(from + at + ahead + turn - 1);
    if (kPrefetchesTarget) take_lines_back(to + at + target_ahead + turn - 1, 1);
    const auto* const source = reinterpret_cast<const uint8_t*>(from + at);
    const auto first = hn::LoadU(d, source);
    [[maybe_unused]] const auto second = kVectors == 2 ? hn::LoadU(d, source + vector) : first;
    hn::StoreU(first, d, reinterpret_cast<uint8_t*>(to + at));
    if constexpr (kVectors == 2) hn::StoreU(second, d, reinterpret_cast<uint8_t*>(to + at + vector));
  };
  for (int64_t row = 0; row < rows.length; ++row, to += rows.to_stride, from += rows.from_stride) {
    if (row >= prefetching_rows) ahead = 0;
    if (row >= prefetching_rows - rows_to_come) target_ahead = 0;
    __builtin_prefetch(from + ahead);
    if (kPrefetchesTarget) take_lines_back(to + target_ahead, 1);
    // The ends overlap the middle, whose stores are aligned.
    copy_turn(0);
    const int64_t last = row_bytes - turn;
    int64_t at = turn - static_cast<int64_t>(reinterpret_cast<uintptr_t>(to) % vector);
    for (; at < last; at += turn) copy_turn(at);
    copy_turn(last);
  }
}

void short_rows(std::byte* to, const std::byte* from, int64_t row_bytes, const CopyAxis rows, int64_t rows_to_come) {
  if (HWY_MAX_BYTES == kLine && memory_traits.gains_from_wide_rows)
    return copy_rows<1>(to, from, row_bytes, rows, rows_to_come);
  copy_rows<2>(to, from, row_bytes, rows, rows_to_come);
}

void stream_rows(std::byte* to, const std::byte* from, int64_t row_bytes, const CopyAxis rows) {
  const int64_t strands = memory_traits.gains_from_wide_rows ? 8 : 1;
  const int64_t ahead = std::max<int64_t>(rows_to_prefetch(row_bytes) / strands, 1);
  const auto stream_row = [&](int64_t row) HWY_ATTR {
    if (row + ahead < rows.length) {
      const std::byte* const source = from + (row + ahead) * rows.from_stride;
      prefetch_lines(source, row_bytes);
      __builtin_prefetch(source + row_bytes - 1);
      // A line that the row fills only in part gets ordinary stores, which would wait for it.
      std::byte* const start = to + (row + ahead) * rows.to_stride;
      if (bytes_to_next_line(start) != 0) __builtin_prefetch(start, 1);
      if (bytes_to_next_line(start + row_bytes) != 0) __builtin_prefetch(start + row_bytes - 1, 1);
    }
    copy_by_lines<true>(to + row * rows.to_stride, from + row * rows.from_stride, row_bytes);
  };
  // Odd, so that it is seldom a multiple of a page. See in_strands().
  const int64_t strand = std::max<int64_t>((rows.length / strands - 1) | 1, 0);
  for (int64_t row = 0; row < strand; ++row) {
    for (int64_t index = 0; index < strands; ++index) stream_row(index * strand + row);
  }
  for (int64_t row = strands * strand; row < rows.length; ++row) stream_row(row);
}

}  // namespace meshcomm::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshcomm::internal {
namespace {

// A shorter one may lie in the nearest cache, where memcpy is quicker.
bool prefetches_copy(int64_t bytes) {
  return prefetches_turns(bytes) && bytes >= memory_traits.nearest_cache_bytes * 2 / 3;
}

}  // namespace

void stream_unfenced(std::byte* to, const std::byte* from, int64_t bytes) {
  MESHCOMM_DISPATCH(stream)(to, from, bytes);
}

void copy_in_strands(std::byte* to, const std::byte* from, int64_t bytes) { MESHCOMM_DISPATCH(store)(to, from, bytes); }

void copy_cold(std::byte* to, const std::byte* from, int64_t bytes) { MESHCOMM_DISPATCH(store_cold)(to, from, bytes); }

void copy_long(std::byte* to, const std::byte* from, int64_t bytes) {
  if (stalls_string_copy(to, from) || prefetches_copy(bytes)) return copy_in_strands(to, from, bytes);
  // A memcpy that outgrows the core's own cache may change to a slower loop.
  const int64_t stretch = part_of_own_cache(4);
  for (int64_t at = 0; at < bytes; at += stretch) std::memcpy(to + at, from + at, std::min(stretch, bytes - at));
}

void copy_to_each(absl::Span<const CopyTarget> targets, const std::byte* from, int64_t bytes) {
  const auto streams = std::count_if(targets.begin(), targets.end(), std::mem_fn(&CopyTarget::streaming));
  const bool joins_streams = streams > 0 && (joins_copies(bytes) || prefetches_if_cold(bytes));
  if (streams == std::ssize(targets) || joins_streams || prefetches_copy(bytes)) {
    MESHCOMM_DISPATCH(copy_in_turns)(targets, from, bytes);
  } else if (streams == 0 && targets.size() == 2 && joins_copies(bytes)) {
    MESHCOMM_DISPATCH(store_to_both)(targets[0].data, targets[1].data, from, bytes);
  } else {
    // Streams take short turns, so that fetching the source overlaps with all of them. Only a long memcpy is quick.
    const int64_t stretch = streams > 0 ? 4 << 10 : part_of_own_cache(8);
    for (int64_t at = 0; at < bytes; at += stretch) {
      const int64_t length = std::min(stretch, bytes - at);
      for (const auto [to, streaming] : targets) {
        if (to == from) continue;
        streaming ? stream_unfenced(to + at, from + at, length) : copy_bytes(to + at, from + at, length);
      }
    }
  }
  if (streams > 0) fence_streams();
}

void empty_and_refill(const Refill& refill, int64_t bytes, bool streaming) {
  MESHCOMM_DISPATCH(refill_lines)(refill, bytes, streaming);
  if (streaming) fence_streams();
}

void empty_and_dirty(std::byte* to, std::byte* buffer, int64_t bytes, bool streaming) {
  MESHCOMM_DISPATCH(empty_lines)(to, buffer, bytes, streaming);
  if (streaming) fence_streams();
}

void fence_streams() { hwy::FlushStream(); }

void copy_short_rows(std::byte* to, const std::byte* from, int64_t row_bytes, const CopyAxis& rows,
                     int64_t rows_to_come) {
  MESHCOMM_DISPATCH(short_rows)(to, from, row_bytes, rows, rows_to_come);
}

void stream_short_rows(std::byte* to, const std::byte* from, int64_t row_bytes, const CopyAxis& rows) {
  MESHCOMM_DISPATCH(stream_rows)(to, from, row_bytes, rows);
}

}  // namespace meshcomm::internal
#endif
