// A test's controls for the simulator of NCCL and the CUDA runtime. docs/gpu-testing.md lists what it checks.
//
// Call install(), then fork or exec the ranks; or call it in each rank before its first CUDA call. Each process gets a
// machine of its own at that call. As on a real one, a child forked later cannot use CUDA, so the process that runs the
// test cases should never make such a call itself.
//
// What NCCL or CUDA would refuse gets their error code. What they leave undefined is a violation: the process prints
// "simulator: " and the cause, and exits with kViolation, so that no error handling can hide it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace meshcomm::simulator {

inline constexpr int kViolation = 70;
// Fills new device memory, and the outputs of NCCL work that is running or was aborted.
inline constexpr uint8_t kPoison = 0xa5;

// What happens when ranks disagree about a call, or about the order of two communicators.
enum class Mismatch { violation, hang, garbage };

// The same names go in MESHCOMM_SIMULATOR, with numbers for values: "seed=7,gpus=1,one_kernel_at_a_time=1".
struct Options {
  int seed = 1;                       // Decides delays, the order of streams and of sums, and the number of polls.
  bool driver = true;                 // Without one, calls fail as the real libraries' do.
  int gpus = 64;                      // CUDA_VISIBLE_DEVICES may pick among them by index.
  int compute_capability = 90;        // NCCL reduces fp8 from 90.
  int memory_mib = 80 << 10;          // Of each GPU. A communicator takes 32 of them, and each connection 10.
  int nccl_version = 22809;           // As ncclGetVersion gives it.
  int max_delay_us = 300;             // How long queued work may lie before it runs, unless the host waits for it.
  int max_polls = 2;                  // How often a non-blocking call may say ncclInProgress without need.
  bool one_kernel_at_a_time = false;  // On each GPU.
  bool remote_errors = false;         // A dead or aborted rank's neighbours get ncclRemoteError. Otherwise: silence.
  Mismatch mismatch = Mismatch::violation;
};

// The variables ("NAME=value") that put a program on the simulator.
std::vector<std::string> environment(const Options& options = {});
// Sets them in this process.
void install(const Options& options = {});

// ---- The rest act on the calling process's machine. Functions go by their CUDA or NCCL names ("cudaMalloc",
// "ncclGroupEnd"), less any "WithFlags"; our kernels are launched by "cudaLaunchKernel".

// Lets `skip` calls of `function` pass, then fails one with `code`, a cudaError_t or an ncclResult_t.
void fail_call(const std::string& function, int code, int skip = 0);
// While set, calls of `function` do not return.
void hang_call(const std::string& function, bool hang = true);
// While set, no queued work starts, on any stream.
void pause_streams(bool pause = true);
// While set, NCCL's kernels make no progress. An abort still ends them.
void stall_nccl_kernels(bool stall = true);
// Gives every communicator this asynchronous error, with `text` as NCCL's last error. Their kernels are then stuck.
void raise_async_error(int code, const std::string& text);

int64_t call_count(const std::string& function);

struct Counters {
  // Calls by which the host may wait for a GPU: synchronisations, cudaFree, copies to or from the host, loading
  // kernels.
  int64_t host_waits = 0;
  // NCCL launches that nothing orders after the last one of another communicator on their GPU.
  int64_t unordered_launches = 0;
  int64_t connections = 0;
  int64_t pinned_bytes = 0;  // Copied to or from pinned memory.
};
Counters counters();

// What exists now. Whatever is left once a test has dropped its objects is a leak.
struct Census {
  int64_t communicators = 0, streams = 0, events = 0, graphs = 0, allocations = 0, open_groups = 0;
};
Census census();
// Such as "1 communicators, 2 events"; empty when nothing exists.
std::string leaks();

}  // namespace meshcomm::simulator
