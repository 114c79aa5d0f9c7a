// One test for every backend.
#pragma once

#include <string>

#include "meshcomm/collectives/group_access.h"
#include "meshcomm/meshcomm.h"
#include "tests/support/catch.h"
#include "tests/support/gate.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

// Runs the rest of the test case once for each backend that this build has.
#define EVERY_BACKEND(name)                                     \
  const Backend name = GENERATE(from_range(tested_backends())); \
  INFO(name_of(name))

namespace meshcomm::test {

// `gloo` has each rank on a host of its own, and `tiered` two on each. `nccl` is on the simulator, unless
// uses_real_gpus().
enum class Backend { shared_memory, gloo, tiered, nccl };
inline constexpr Backend kBuiltBackends[] = {BUILT_BACKENDS};
std::string name_of(Backend backend);
// A run on real GPUs is for NCCL alone.
std::vector<Backend> tested_backends();

// In a rank's process, before it joins.
void choose_backend(Backend backend, int rank, int seed = 1);
Job job_on(Backend backend, int size, absl::Duration timeout = absl::Seconds(60));

// Returns when the operation is done and, on a GPU, vouched for.
absl::Status complete(const ProcessGroup& group, const Op& op, const CallOptions& options = {});
absl::Status complete_batch(const ProcessGroup& group, const std::vector<Op>& ops, const CallOptions& options = {});
Op sum_of_ones(const World& world, int64_t count = 4);
// A group that has made a call. On a GPU the first one waits on the host for its connections.
ProcessGroup warm_group(const World& world, const std::vector<int>& members);

inline internal::Channel& channel_of(const ProcessGroup& group) { return *internal::GroupAccess::channel(group); }
inline int rank_of(const World& world) { return world.rank().value(); }
inline std::string culprit(int rank) { return "global rank " + std::to_string(rank) + " on "; }
inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string::npos; }
void require_ok_but(int rank, std::vector<Outcome> outcomes);

// What this process holds now.
struct Holdings {
  int64_t descriptors, threads, shared_mappings;
  bool operator==(const Holdings&) const = default;
};
Holdings holdings();
std::ostream& operator<<(std::ostream& out, const Holdings& held);
// Allows a moment, since a thread that has been joined lingers in the kernel's list.
void expect_holdings(const Holdings& expected);

}  // namespace meshcomm::test
