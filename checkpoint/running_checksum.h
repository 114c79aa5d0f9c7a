#pragma once

#include <cstdint>
#include <memory>

namespace meshcomm::internal {

// The 64-bit XXH3 of bytes that come in parts.
class RunningChecksum {
 public:
  static std::unique_ptr<RunningChecksum> create();  // For the widest vectors that this processor has.

  virtual ~RunningChecksum() = default;
  virtual void add(const void* data, int64_t bytes) = 0;
  virtual uint64_t take() = 0;  // And starts again.
};

}  // namespace meshcomm::internal
