// Worlds on simulated GPUs. With MESHCOMM_TEST_REAL_GPUS set they are on the machine's own, where only the cases tagged
// [hardware] can run: those make no use of the simulator's controls.
#pragma once

#include "meshcomm/core/cuda/cuda_api.h"
#include "tests/simulator/simulator.h"
#include "tests/support/catch.h"
#include "tests/support/gate.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

#define CUDA_OK(...) EXPECT_EQ(static_cast<int>(::meshcomm::test::cuda().__VA_ARGS__), 0)

namespace meshcomm::test {

// `variables` are further "NAME=value" settings for each rank.
Job gpu_job(int size, const simulator::Options& options = {}, const std::vector<std::string>& variables = {});

const internal::cuda::CudaApi& cuda();
// On the world's device, which it makes current. It does not wait for the default stream.
Stream new_stream(const World& world);

inline bool is_rank(const World& world, int rank) { return world.rank() == GlobalRank(rank); }
inline Tensor filled(const World& world, int64_t count, int64_t value) {
  return tensor_of(world, Ints(count, value), {count});
}
inline Ints values_on(Stream stream, const Tensor& tensor) { return VALUE(tensor.to_vector<int64_t>({stream})); }

// The failure that the watchdog gives the group, with no call to prompt it.
absl::Status await_failure(const ProcessGroup& group);

class Graph {
 public:
  Graph(Stream stream, const std::function<void()>& calls);
  Graph(const Graph&) = delete;
  ~Graph();

  void launch() const;

 private:
  Stream stream_;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t instance_ = nullptr;
};

}  // namespace meshcomm::test
