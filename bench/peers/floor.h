// What a call between two ranks cannot do without: one trip of a cache line, and moving its bytes. The bytes move
// within each rank here, by the library's own loops, so a floor shows what communicating adds and not how good the
// loops are.
#pragma once

#include <atomic>
#include <string_view>

#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/core/tensor.h"

namespace meshcomm::bench {

class Floor {
 public:
  // `turn` starts as 0, in memory that the two ranks share.
  Floor(int rank, std::atomic<int>& turn) : rank_(rank), turn_(turn) {
    mover_.prepare_to_reduce({.dtype = DType::float32, .reduce = ReduceOp::sum});
  }

  // Two trips, when both ranks call it.
  void bounce_line() {
    while (turn_.load(std::memory_order_acquire) != rank_) {
    }
    turn_.store(1 - rank_, std::memory_order_release);
  }

  // Half of the operation's reads and writes, on this rank's own buffers and with no wait.
  void move_share(std::string_view operation, const Tensor& in, const Tensor& out, int root, bool streaming) {
    auto* const from = static_cast<std::byte*>(in.data());
    auto* const to = static_cast<std::byte*>(out.data());
    const int64_t half = std::max(in.nbytes(), out.nbytes()) / 2;
    if (operation == "broadcast") {
      mover_.relay({to + (1 - root) * half}, {from + root * half}, half, streaming);
    } else if (operation == "all_gather") {
      mover_.copy_to_each({{to, streaming}, {to + half, streaming}}, from, half);
    } else if (operation == "all_reduce") {
      mover_.reduce({from, from + half}, {{to, streaming}, {to + half, streaming}}, half);
    } else if (operation == "reduce_scatter") {
      mover_.reduce({from, from + half}, {{to, streaming}}, half);
    } else {
      mover_.relay({to}, {from}, 2 * half, streaming);
    }
  }

 private:
  const int rank_;
  std::atomic<int>& turn_;
  internal::shm::Mover mover_{2};
};

}  // namespace meshcomm::bench
