// What the benchmarks' timers share.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::bench {

using Clock = std::chrono::steady_clock;

// Some processors move lines of zeros faster than others. Any float of these bytes is an ordinary number.
inline constexpr int kFillByte = 0x3c;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Of an even number of values, the upper of the middle two.
inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

struct Turns {
  size_t contenders;
  int rounds;
  bool warms_up = false;  // One more round comes first, and does not count.
};

// Each contender's median time. They take turns in every round, so that a change in the machine affects all alike.
inline absl::StatusOr<std::vector<double>> medians_in_turn(
    const Turns& turns, absl::FunctionRef<absl::StatusOr<double>(size_t contender)> time_turn) {
  std::vector<std::vector<double>> times(turns.contenders);
  for (int round = turns.warms_up ? -1 : 0; round < turns.rounds; ++round) {
    for (size_t contender = 0; contender < turns.contenders; ++contender) {
      MESHCOMM_ASSIGN_OR_RETURN(const double time, time_turn(contender));
      if (round >= 0) times[contender].push_back(time);
    }
  }
  std::vector<double> medians(turns.contenders);
  std::transform(times.begin(), times.end(), medians.begin(), median);
  return medians;
}

}  // namespace meshcomm::bench
