#include "tests/diagnosis/backends.h"

#include <filesystem>
#include <fstream>

#include "absl/time/clock.h"
#include "tests/simulator/simulator.h"

namespace meshcomm::test {

std::string name_of(Backend backend) {
  return std::array{"shared memory", "Gloo", "shared memory and Gloo", "NCCL"}[static_cast<int>(backend)];
}

std::vector<Backend> tested_backends() {
  if (uses_real_gpus()) return {Backend::nccl};
  return {std::begin(kBuiltBackends), std::end(kBuiltBackends)};
}

void choose_backend(Backend backend, int rank, [[maybe_unused]] int seed) {
  const int host = backend == Backend::gloo ? rank : backend == Backend::tiered ? rank / 2 : 0;
  setenv("MESHCOMM_HOST_ID", std::to_string(host).c_str(), 1);
#ifdef WITH_SIMULATOR
  const auto mismatch = seed % 2 == 1 ? simulator::Mismatch::hang : simulator::Mismatch::garbage;
  if (backend == Backend::nccl && !uses_real_gpus())
    simulator::install({.seed = seed, .remote_errors = seed % 3 == 0, .mismatch = mismatch});
#endif
  setenv("MESHCOMM_DEVICE", backend == Backend::nccl ? "cuda" : "cpu", 1);
}

Job job_on(Backend backend, int size, absl::Duration timeout) {
  return {size, {.timeout = timeout}, [backend](int rank) { choose_backend(backend, rank); }};
}

absl::Status complete_batch(const ProcessGroup& group, const std::vector<Op>& ops, const CallOptions& options) {
  MESHCOMM_ASSIGN_OR_RETURN(const Work work, group.start(ops, options));
  return work.wait();
}

absl::Status complete(const ProcessGroup& group, const Op& op, const CallOptions& options) {
  const bool is_on_gpu = std::getenv("MESHCOMM_DEVICE") == std::string("cuda");
  return is_on_gpu ? complete_batch(group, {op}, options) : group.run(op, options);
}

Op sum_of_ones(const World& world, int64_t count) {
  const Tensor ones = tensor_of(world, Ints(count, 1), {count});
  return op::AllReduce{ones, ones};
}

ProcessGroup warm_group(const World& world, const std::vector<int>& members) {
  ProcessGroup group = VALUE(world.new_group(global_ranks(members)));
  EXPECT_OK(complete(group, sum_of_ones(world)));
  return group;
}

void require_ok_but(int rank, std::vector<Outcome> outcomes) {
  outcomes[rank] = {};
  require_all_ok(outcomes);
}

Holdings holdings() {
  using std::filesystem::directory_iterator;
  Holdings held{std::distance(directory_iterator("/proc/self/fd"), {}),
                std::distance(directory_iterator("/proc/self/task"), {}), 0};
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);)
    held.shared_mappings += contains(line, "memfd:meshcomm arena") || contains(line, "memfd:meshcomm group");
  return held;
}

std::ostream& operator<<(std::ostream& out, const Holdings& held) {
  return out << held.descriptors << " descriptors, " << held.threads << " threads, " << held.shared_mappings
             << " shared mappings";
}

void expect_holdings(const Holdings& expected) {
  for (int tries = 0; tries < 500 && holdings() != expected; ++tries) absl::SleepFor(absl::Milliseconds(10));
  EXPECT_EQ(holdings(), expected);
}

}  // namespace meshcomm::test
