// For the simulator's own tests, which drive it directly and not through meshcomm.
#pragma once

#include <nccl.h>

#include <functional>
#include <vector>

#include "meshcomm/core/cuda/cuda_api.h"
#include "tests/simulator/simulator.h"
#include "tests/support/checks.h"
#include "tests/support/processes.h"

#define SUCCEEDS(...) EXPECT_EQ(static_cast<int>(__VA_ARGS__), 0)

namespace meshcomm::test {

extern const internal::cuda::CudaApi& gpu;
inline constexpr int kPoisonedInt = static_cast<int>(0x01010101U * simulator::kPoison);

// One of several processes. Rank r starts on device r.
class Process {
 public:
  struct Board;
  Process(int rank, int size, Board& board);

  void barrier();
  void end_with_the_others();  // From now on, this process exits as soon as another has.
  void wait_for_exit_of(int peer) const;
  ncclUniqueId shared_id();  // A new one, made by rank 0.
  ncclComm_t connect(bool is_blocking = true);
  // As connect, and then makes the connections of its collectives.
  ncclComm_t warm(bool is_blocking = true);

  const int rank, size;

 private:
  Board& board_;
  int barriers_ = 0;
};
using Body = std::function<void(Process&)>;

std::vector<Outcome> simulate(int size, const Body& body, const simulator::Options& options = {});
void passes(int size, const Body& body, const simulator::Options& options = {});
// Some rank must end with a violation that says `cause`. The others are then ended.
void is_refused(const std::string& cause, int size, const Body& body, const simulator::Options& options = {});

cudaStream_t new_stream(unsigned flags = cudaStreamNonBlocking);
cudaEvent_t record(cudaStream_t stream);
bool stays_busy(cudaStream_t stream);
// Whether `call` is still running after a while, and returns once `release` has been called.
bool blocks_until(const std::function<void()>& call, const std::function<void()>& release);
// Polls while `result` is ncclInProgress.
ncclResult_t settle(ncclComm_t comm, ncclResult_t result);

// Both wait for the whole device.
void* upload_bytes(const void* values, size_t bytes);
void download_bytes(void* values, const void* from, size_t bytes);

template <class T = int>
T* upload(const std::vector<T>& values) {
  return static_cast<T*>(upload_bytes(values.data(), values.size() * sizeof(T)));
}

template <class T>
std::vector<T> download(const T* from, size_t count) {
  std::vector<T> values(count);
  download_bytes(values.data(), from, count * sizeof(T));
  return values;
}

inline int* zeros(size_t count) { return upload(std::vector<int>(count)); }

ncclResult_t sum(int* data, ncclComm_t comm, cudaStream_t stream = nullptr, size_t count = 1);
ncclResult_t grouped(const std::function<void()>& calls);
// Launches our fill kernel.
cudaError_t fill(int* to, int count, uint8_t byte, cudaStream_t stream);

}  // namespace meshcomm::test
