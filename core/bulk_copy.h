#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace meshcomm::internal {

// Copies with non-temporal stores, which do not fetch the target first and leave the cache as it is. They are ordered
// before any later store when this returns.
void stream_bytes(std::byte* to, const std::byte* from, int64_t bytes);

// The two ranges are apart, or the same.
inline void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes, bool streaming = false) {
  if (bytes == 0 || to == from) return;
  if (streaming) return stream_bytes(to, from, bytes);
  std::memcpy(to, from, bytes);
}

}  // namespace meshcomm::internal
