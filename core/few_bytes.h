#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace meshcomm::internal {

inline constexpr int64_t kFewBytes = 64;

// Loads up to kFewBytes, and calls use(write), where write(to) stores them. That is quicker than a call of memcpy, and
// more so for several targets.
template <class Use>
[[gnu::always_inline]] inline void with_few_bytes(const std::byte* from, int64_t bytes, Use use) {
  // The two ends cover any length from one of them to both.
  const auto by_ends = [&]<size_t kEnd>(std::array<std::byte, kEnd> first) {
    std::array<std::byte, kEnd> last;
    std::memcpy(&first, from, kEnd);
    std::memcpy(&last, from + bytes - kEnd, kEnd);
    use([&](std::byte* to) {
      std::memcpy(to, &first, kEnd);
      std::memcpy(to + bytes - kEnd, &last, kEnd);
    });
  };
  if (bytes > 16) return bytes > 32 ? by_ends(std::array<std::byte, 32>()) : by_ends(std::array<std::byte, 16>());
  if (bytes >= 4) return bytes >= 8 ? by_ends(std::array<std::byte, 8>()) : by_ends(std::array<std::byte, 4>());
  if (bytes >= 1) return bytes >= 2 ? by_ends(std::array<std::byte, 2>()) : by_ends(std::array<std::byte, 1>());
  use([](std::byte*) {});
}

}  // namespace meshcomm::internal
