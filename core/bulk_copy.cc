#include "meshcomm/core/bulk_copy.h"

#include <unistd.h>

#include <algorithm>

#include "meshcomm/core/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshcomm/core/bulk_copy.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace meshcomm::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void stream(std::byte* to, const std::byte* from, int64_t bytes) {
  const hn::ScalableTag<uint32_t> d;
  const auto vector = static_cast<int64_t>(hn::Lanes(d) * sizeof(uint32_t));
  // Whole lines only: a partly written one is read back from memory after all.
  const int64_t line = std::max<int64_t>(vector, 64);
  const auto head = std::min(bytes, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % line));
  const int64_t end = head + (bytes - head) / line * line;
  std::memcpy(to, from, head);
  for (int64_t at = head; at < end; at += vector) {
    hn::Stream(hn::LoadU(d, reinterpret_cast<const uint32_t*>(from + at)), d, reinterpret_cast<uint32_t*>(to + at));
  }
  std::memcpy(to + end, from + end, bytes - end);
}

void short_rows(std::byte* to, const std::byte* from, int64_t row_bytes, const CopyAxis rows) {
  const hn::CappedTag<uint8_t, kShortestRowBytes / 2> d;
  const auto vector = static_cast<int64_t>(hn::Lanes(d));
  // The processor's own prefetcher does not follow rows at an odd stride.
  const int64_t ahead = (1 + 2048 / row_bytes) * rows.from_stride;
  const auto copy_two = [&](int64_t at) HWY_ATTR {
    __builtin_prefetch(from + at + ahead + 2 * vector - 1);
    const auto* const source = reinterpret_cast<const uint8_t*>(from + at);
    const auto first = hn::LoadU(d, source);
    const auto second = hn::LoadU(d, source + vector);
    hn::StoreU(first, d, reinterpret_cast<uint8_t*>(to + at));
    hn::StoreU(second, d, reinterpret_cast<uint8_t*>(to + at + vector));
  };
  for (int64_t row = 0; row < rows.length; ++row, to += rows.to_stride, from += rows.from_stride) {
    // The ends overlap the middle, whose stores are aligned.
    __builtin_prefetch(from + ahead);
    copy_two(0);
    const int64_t last = row_bytes - 2 * vector;
    int64_t at = 2 * vector - static_cast<int64_t>(reinterpret_cast<uintptr_t>(to) % vector);
    for (; at < last; at += 2 * vector) copy_two(at);
    copy_two(last);
  }
}

}  // namespace meshcomm::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshcomm::internal {

void stream_unfenced(std::byte* to, const std::byte* from, int64_t bytes) {
  MESHCOMM_DISPATCH(stream)(to, from, bytes);
}

void fence_streams() { hwy::FlushStream(); }

// A core seldom reaches more than 32 MiB, whatever the socket reports in all. Other work takes half of it.
int64_t usable_cache_bytes = [] {
  constexpr int64_t kUsualReach = 32 << 20;
  const int64_t reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
  return (reported > 0 ? std::min(reported, kUsualReach) : kUsualReach) / 2;
}();

void copy_short_rows(std::byte* to, const std::byte* from, int64_t row_bytes, const CopyAxis& rows) {
  MESHCOMM_DISPATCH(short_rows)(to, from, row_bytes, rows);
}

}  // namespace meshcomm::internal
#endif
