#include "meshcomm/core/bulk_copy.h"

#include <hwy/cache_control.h>

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshcomm/core/bulk_copy.cc"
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
  hwy::FlushStream();
}

}  // namespace meshcomm::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshcomm::internal {

HWY_EXPORT(stream);

void stream_bytes(std::byte* to, const std::byte* from, int64_t bytes) {
  HWY_DYNAMIC_DISPATCH(stream)(to, from, bytes);
}

}  // namespace meshcomm::internal
#endif
