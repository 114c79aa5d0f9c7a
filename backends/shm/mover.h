#pragma once

#include <algorithm>
#include <bit>
#include <functional>

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/core/bulk_copy.h"
#include "meshcomm/core/reduction.h"

namespace meshcomm::internal::shm {

// Every byte of a collective goes through here, so that tests can hold each algorithm to its stated cost.
class Mover {
 public:
  struct Target {
    std::byte* data;
    bool streaming;
  };

  void copy(std::byte* to, const std::byte* from, int64_t bytes, bool streaming = false) {
    if (to != from) bytes_read_ += bytes;
    copy_bytes(to, from, bytes, streaming);
  }

  void copy(SpacedBytes<std::byte> to, SpacedBytes<const std::byte> from, int64_t bytes, bool streaming) {
    if (!to.spacing.has_gaps() && !from.spacing.has_gaps())
      return copy(to.start + to.at, from.start + from.at, bytes, streaming);
    bytes_read_ += bytes;
    copy_spaced(to, from, bytes, streaming);
  }

  // The source is fetched once, and stays in the nearest caches for the other targets. Streams take short turns, so
  // that fetching the source overlaps with all of them.
  void copy_to_each(absl::Span<const Target> targets, const std::byte* from, int64_t bytes) {
    const bool any_streams = std::any_of(targets.begin(), targets.end(), std::mem_fn(&Target::streaming));
    const int64_t stretch = any_streams ? 4 << 10 : 64 << 10;
    for (int64_t at = 0; at < bytes; at += stretch) {
      const int64_t length = std::min(stretch, bytes - at);
      for (const auto [to, streaming] : targets) {
        if (to == from) continue;
        bytes_read_ += length;
        streaming ? stream_unfenced(to + at, from + at, length) : copy_bytes(to + at, from + at, length);
      }
    }
    if (any_streams) fence_streams();
  }

  void reduce(const FlatOp& op, absl::Span<const std::byte* const> inputs, absl::Span<std::byte* const> outputs,
              int64_t bytes) {
    bytes_read_ += bytes * std::ssize(inputs);
    const int64_t count = bytes >> std::countr_zero(static_cast<uint64_t>(size_of(op.dtype)));
    reduce_on_cpu({inputs, outputs, count, op.dtype, op.reduce});
  }

  int64_t bytes_read() const { return bytes_read_; }

 private:
  int64_t bytes_read_ = 0;
};

}  // namespace meshcomm::internal::shm
