#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "absl/types/span.h"
#include "meshcomm/core/strands.h"

namespace meshcomm::internal {

// Copies with non-temporal stores, which do not fetch the target first and leave the cache as it is. Only the fence
// orders them before later stores, and one serves any number of copies.
void stream_unfenced(std::byte* to, const std::byte* from, int64_t bytes);
void fence_streams();

inline void stream_bytes(std::byte* to, const std::byte* from, int64_t bytes) {
  stream_unfenced(to, from, bytes);
  fence_streams();
}

// With ordinary stores. See in_strands(). The two ranges are apart.
void copy_in_strands(std::byte* to, const std::byte* from, int64_t bytes);

// With ordinary stores, prefetching the source. See kColdLeadBytes.
void copy_cold(std::byte* to, const std::byte* from, int64_t bytes);

inline int64_t bytes_to_next_line(const std::byte* place) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(place) % 64);
}

struct CopyTarget {
  std::byte* data;
  bool streaming;
};

// Whether copies this long go in one loop, where there are several, so that their waits for lines overlap.
inline bool joins_copies(int64_t bytes) { return bytes >= kStrandsFromBytes && memory_traits.gains_from_joined_copies; }

// The source is fetched once, and stays in the nearest cache for the other targets. One of them may be the source.
void copy_to_each(absl::Span<const CopyTarget> targets, const std::byte* from, int64_t bytes);

// Empties `buffer` to `to` and refills it from `from`, in short turns, so that the fetching of the two overlaps.
struct Refill {
  std::byte* to;
  std::byte* buffer;
  const std::byte* from;
  std::byte* kept = nullptr;  // If given, as much of `kept_from` is copied here in the same loop.
  const std::byte* kept_from = from;
  bool caches_kept = false;  // Even if `to` is streamed.
};
// `buffer` gets ordinary stores either way.
void empty_and_refill(const Refill& refill, int64_t bytes, bool streaming);

// Spoils the first byte of each line, for a buffer's only reader. Zen 4 is three or more times slower to take back a
// line that another core has only read than one that it has written, and prefetching for a write does not count.
inline void dirty_lines(std::byte* buffer, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLine) buffer[at] = {};
}
// A copy and that, in one loop.
void empty_and_dirty(std::byte* to, std::byte* buffer, int64_t bytes, bool streaming);

// A repetition of a copy. Strides are in bytes.
struct CopyAxis {
  int64_t length, to_stride, from_stride;
};

// Between these lengths, a loop of vectors beats a call of memcpy for each row.
inline constexpr int64_t kShortestRowBytes = 64, kLongestShortRowBytes = 1024;
// The source may go on for `rows_to_come` more, which a later call will want.
void copy_short_rows(std::byte* to, const std::byte* from, int64_t row_bytes, const CopyAxis& rows,
                     int64_t rows_to_come = 0);
// Streams the whole lines of each row, unfenced. The rows go in any order.
void stream_short_rows(std::byte* to, const std::byte* from, int64_t row_bytes, const CopyAxis& rows);

// Past this, glibc's memcpy may use the processor's string instruction. On Zen 3 that is some 20 times slower if the
// target's place in its page is just after the source's, as when only the target is from malloc.
inline constexpr int64_t kLongestPlainMemcpyBytes = 2 << 10;
inline bool stalls_string_copy(const std::byte* to, const std::byte* from) {
  const uintptr_t lead = (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from)) % 4096;
  return lead > 0 && lead < 32;
}
void copy_long(std::byte* to, const std::byte* from, int64_t bytes);

// The two ranges are apart, or the same.
inline void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes, bool streaming = false) {
  if (bytes == 0 || to == from) return;
  if (streaming) return stream_bytes(to, from, bytes);
  if (bytes > kLongestPlainMemcpyBytes) return copy_long(to, from, bytes);
  std::memcpy(to, from, bytes);
}

}  // namespace meshcomm::internal
