#pragma once

#include <algorithm>
#include <vector>

#include "meshcomm/backends/flat_op.h"

namespace meshcomm::internal::shm {

// Of a buffer, in bytes.
struct Part {
  int64_t at, bytes;
};

// Where each member's piece lies in a buffer, in bytes.
class Division {
 public:
  void assign(const FlatOp& op, Dims counts) {
    const int64_t element = size_of(op.dtype);
    ends_.clear();
    largest_ = counts.empty() ? op.count * element : 0;
    int64_t end = 0;
    for (const int64_t count : counts) {
      ends_.push_back(end += count * element);
      largest_ = std::max(largest_, count * element);
    }
  }

  int64_t offset(int member) const { return ends_.empty() || member == 0 ? member * largest_ : ends_[member - 1]; }
  int64_t bytes(int member) const { return offset(member + 1) - offset(member); }
  int64_t largest() const { return largest_; }

  // Byte `at` of a member's piece of `buffer`.
  template <class Byte>
  SpacedBytes<Byte> place(Byte* buffer, const Spacing& spacing, int member, int64_t at = 0) const {
    return {buffer + (spacing.has_gaps() ? member * spacing.piece_stride : offset(member)), spacing, at};
  }

 private:
  std::vector<int64_t> ends_;  // Empty when the pieces are even.
  int64_t largest_ = 0;
};

// A collective with its sizes worked out.
struct Collective {
  const FlatOp* op = nullptr;
  int root = 0;
  int64_t own_bytes = 0;  // FlatOp::count
  Division in, out;
  int64_t largest = 0;     // Of any piece on any member, so all agree on it.
  bool streaming = false;  // Outputs bypass the cache.
  bool far = false;        // Slots do.
  // Streams are bound by the link that writes to memory. So in an all-gather not much larger than the cache, a member's
  // own piece gets ordinary stores. An all-to-all, which reads twice as much, would lose as often as it gained.
  bool caches_own_piece = false;

  bool streams_own_piece() const { return streaming && !caches_own_piece; }
};

}  // namespace meshcomm::internal::shm
