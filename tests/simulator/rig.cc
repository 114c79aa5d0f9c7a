#include "tests/simulator/rig.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "absl/time/clock.h"
#include "tests/support/catch.h"

extern "C" const meshcomm::internal::cuda::CudaApi* meshcomm_cuda_api();

namespace meshcomm::test {
namespace {

constexpr absl::Duration kWhile = absl::Milliseconds(30);
void nap() { absl::SleepFor(absl::Microseconds(200)); }

}  // namespace

const internal::cuda::CudaApi& gpu = *meshcomm_cuda_api();

struct Process::Board {
  std::atomic<int> arrivals;
  ncclUniqueId id;
  std::array<pid_t, 64> processes;
};

Process::Process(int rank, int size, Board& board) : rank(rank), size(size), board_(board) {
  board.processes.at(rank) = getpid();
  barrier();
}

void Process::wait_for_exit_of(int peer) const {
  while (kill(board_.processes[peer], 0) == 0) nap();
}

void Process::barrier() {
  ++barriers_;
  for (++board_.arrivals; board_.arrivals < barriers_ * size;) nap();
}

void Process::end_with_the_others() {
  std::thread([processes = board_.processes] {
    while (std::ranges::all_of(processes, [](pid_t process) { return process == 0 || kill(process, 0) == 0; })) nap();
    _exit(0);
  }).detach();
}

ncclUniqueId Process::shared_id() {
  if (rank == 0) SUCCEEDS(ncclGetUniqueId(&board_.id));
  barrier();
  const ncclUniqueId id = board_.id;
  barrier();
  return id;
}

ncclComm_t Process::connect(bool is_blocking) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = is_blocking;
  ncclComm_t comm = nullptr;
  const ncclResult_t result = ncclCommInitRankConfig(&comm, size, shared_id(), rank, &config);
  SUCCEEDS(settle(comm, result));
  return comm;
}

ncclComm_t Process::warm(bool is_blocking) {
  ncclComm_t comm = connect(is_blocking);
  int* const value = zeros(1);
  SUCCEEDS(settle(comm, ncclAllReduce(value, value, 1, ncclInt, ncclSum, comm, nullptr)));
  SUCCEEDS(gpu.device_synchronize());
  SUCCEEDS(gpu.free(value));
  return comm;
}

std::vector<Outcome> simulate(int size, const Body& body, const simulator::Options& options) {
  using Board = Process::Board;
  void* const page = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EXPECT(page != MAP_FAILED);
  std::vector<Outcome> outcomes = run_processes(size, [&](int rank) {
    simulator::install(options);
    if (size > 1 && rank < options.gpus) SUCCEEDS(gpu.set_device(rank));
    Process process(rank, size, *static_cast<Board*>(page));
    body(process);
  });
  munmap(page, sizeof(Board));
  return outcomes;
}

void passes(int size, const Body& body, const simulator::Options& options) {
  require_all_ok(simulate(size, body, options));
}

void is_refused(const std::string& cause, int size, const Body& body, const simulator::Options& options) {
  // The ranks that are left would wait for ever, as real ones do, so each ends when another has been refused.
  const auto watched = [&](Process& self) {
    self.end_with_the_others();
    body(self);
    self.barrier();
  };
  const std::vector<Outcome> outcomes = simulate(size, watched, options);
  std::string outputs;
  for (const Outcome& outcome : outcomes) outputs += outcome.output;
  INFO("expected \"" << cause << "\" in: " << outputs);
  CHECK(std::ranges::any_of(outcomes, [&](const Outcome& outcome) {
    return outcome.exit_code == simulator::kViolation && outcome.output.find(cause) != std::string::npos;
  }));
}

cudaStream_t new_stream(unsigned flags) {
  cudaStream_t stream = nullptr;
  SUCCEEDS(gpu.stream_create_with_priority(&stream, flags, 0));
  return stream;
}

cudaEvent_t record(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  SUCCEEDS(gpu.event_create(&event, cudaEventDisableTiming));
  SUCCEEDS(gpu.event_record(event, stream));
  return event;
}

bool stays_busy(cudaStream_t stream) {
  cudaEvent_t event = record(stream);
  absl::SleepFor(kWhile);
  return gpu.event_query(event) == cudaErrorNotReady;
}

bool blocks_until(const std::function<void()>& call, const std::function<void()>& release) {
  std::atomic<bool> has_returned = false;
  std::thread caller([&] {
    call();
    has_returned = true;
  });
  absl::SleepFor(kWhile);
  const bool was_blocked = !has_returned;
  release();
  caller.join();
  return was_blocked;
}

ncclResult_t settle(ncclComm_t comm, ncclResult_t result) {
  for (; result == ncclInProgress; nap()) SUCCEEDS(ncclCommGetAsyncError(comm, &result));
  return result;
}

void* upload_bytes(const void* values, size_t bytes) {
  void* memory = nullptr;
  SUCCEEDS(gpu.malloc(&memory, bytes));
  SUCCEEDS(gpu.memcpy_async(memory, values, bytes, cudaMemcpyHostToDevice, nullptr));
  SUCCEEDS(gpu.device_synchronize());
  return memory;
}

void download_bytes(void* values, const void* from, size_t bytes) {
  SUCCEEDS(gpu.device_synchronize());
  SUCCEEDS(gpu.memcpy_async(values, from, bytes, cudaMemcpyDeviceToHost, nullptr));
  SUCCEEDS(gpu.device_synchronize());
}

ncclResult_t sum(int* data, ncclComm_t comm, cudaStream_t stream, size_t count) {
  return ncclAllReduce(data, data, count, ncclInt, ncclSum, comm, stream);
}

ncclResult_t grouped(const std::function<void()>& calls) {
  SUCCEEDS(ncclGroupStart());
  calls();
  return ncclGroupEnd();
}

cudaError_t fill(int* to, int count, uint8_t byte, cudaStream_t stream) {
  internal::cuda::FillArgs args{reinterpret_cast<std::byte*>(to), int64_t{4} * count};
  std::ranges::fill(args.pattern, std::byte{byte});
  return gpu.launch_fill(args, stream);
}

}  // namespace meshcomm::test
