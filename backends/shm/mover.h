#pragma once

#include <bit>

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/core/bulk_copy.h"
#include "meshcomm/core/reduction.h"

namespace meshcomm::internal::shm {

// Every byte of a collective goes through here, so that tests can hold each algorithm to its stated cost.
class Mover {
 public:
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
