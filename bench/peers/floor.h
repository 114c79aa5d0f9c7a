// What a call between two ranks cannot do without: fetching a cache line that the other wrote, and moving its bytes.
// The bytes move within each rank here, by the library's own loops, so a floor shows what communicating adds and not
// how good the loops are.
#pragma once

#include <string_view>
#include <vector>

#include "bench/timing.h"
#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/core/tensor.h"

namespace meshcomm::bench {

class Floor {
 public:
  using Trail = internal::shm::Trail;

  // The trails are in memory that the two ranks share.
  Floor(Trail& own, const Trail& theirs) : own_(own), theirs_(theirs) {
    mover_.prepare_to_reduce({.dtype = DType::float32, .reduce = ReduceOp::sum});
  }

  // Both ranks call it. meet() is a barrier.
  template <class Meet>
  double microseconds_to_fetch_line(Meet meet) {
    std::vector<double> samples(101);
    for (double& sample : samples) {
      meet();
      distance_.lay_trail(own_);
      meet();
      sample = internal::shm::Distance::nanoseconds_a_hop(theirs_) / 1e3;
    }
    return median(samples);
  }

  enum class Stores { cached, streamed, half_streamed };

  // The ways in which the library may write the operation's output. None if it has no floor here.
  static std::vector<Stores> ways_of(std::string_view operation) {
    if (operation == "all_gather") return {Stores::cached, Stores::streamed, Stores::half_streamed};
    for (const char* const other : {"broadcast", "all_reduce", "reduce_scatter", "all_to_all"}) {
      if (operation == other) return {Stores::cached, Stores::streamed};
    }
    return {};
  }

  // Half of the operation's reads and writes, on this rank's own buffers and with no wait.
  void move_share(std::string_view operation, const Tensor& in, const Tensor& out, int root, Stores stores) {
    const bool streaming = stores != Stores::cached;
    auto* const from = static_cast<std::byte*>(in.data());
    auto* const to = static_cast<std::byte*>(out.data());
    const int64_t half = std::max(in.nbytes(), out.nbytes()) / 2;
    mover_.expect_cold_inputs(
        internal::outgrows_cache((operation == "all_reduce" ? 8 : 6) * half));  // As the library counts.
    if (operation == "broadcast") {
      mover_.relay({to + (1 - root) * half}, {from + root * half}, half, streaming);
    } else if (operation == "all_gather") {
      mover_.copy_to_each({{to, stores == Stores::streamed}, {to + half, streaming}}, from, half);
    } else if (operation == "all_reduce") {
      mover_.reduce({from, from + half}, {{to, streaming}, {to + half, streaming}}, half);
    } else if (operation == "reduce_scatter") {
      mover_.reduce({from, from + half}, {{to, streaming}}, half);
    } else {
      mover_.relay({to}, {from}, 2 * half, streaming);
    }
  }

 private:
  Trail& own_;
  const Trail& theirs_;
  internal::shm::Distance distance_;
  internal::shm::Mover mover_{2, false};
};

}  // namespace meshcomm::bench
