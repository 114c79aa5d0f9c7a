// Each prints a table of medians over `rounds` timings.
#pragma once

#include <vector>

#include "bench/timing.h"
#include "meshcomm/meshcomm.h"

namespace meshcomm::bench {

absl::Status time_plans(int rounds);
absl::Status time_copies(int rounds);
absl::Status time_model(int rounds);

// The slowest rank's seconds for `body`.
template <typename Body>
absl::StatusOr<double> time_on_all(const World& world, const Body& body) {
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor probe, world.empty({1}, DType::uint8));
  MESHCOMM_RETURN_IF_ERROR(world.group().barrier());
  const auto start = Clock::now();
  MESHCOMM_RETURN_IF_ERROR(body());
  MESHCOMM_RETURN_IF_ERROR(probe.to(Device::cpu()).status());  // Waits for a GPU's stream.
  MESHCOMM_ASSIGN_OR_RETURN(Tensor seconds, Tensor::from_vector<double>({seconds_since(start)}, {}));
  MESHCOMM_ASSIGN_OR_RETURN(seconds, seconds.to(world.device()));
  MESHCOMM_RETURN_IF_ERROR(world.group().all_reduce(seconds, ReduceOp::max));
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<double> slowest, seconds.to_vector<double>());
  return slowest[0];
}

}  // namespace meshcomm::bench
