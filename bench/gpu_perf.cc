// What meshcomm itself costs on a GPU: its pack kernel beside cudaMemcpy, and a call's host time beside NCCL's own.
#include <iostream>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "bench/perf/raw_gpu.h"
#include "bench/timing.h"

namespace meshcomm::bench {
namespace {

constexpr char kUsage[] =
    "Usage: gpu_perf pack [MIB]                Pack and unpack MIB MiB (64) beside a device-to-device cudaMemcpy.\n"
    "       meshcomm run -n 2 gpu_perf calls   Host time of a small all-reduce beside NCCL's and an event record.\n";
constexpr int kMostMib = 2048;

using Action = std::function<absl::Status()>;

struct Rounds {
  int count, calls;
  bool includes_gpu_time;
};

// The median microseconds for one call of each action.
absl::StatusOr<std::vector<double>> time_beside(RawGpu& gpu, const std::vector<Action>& actions, const Rounds& rounds) {
  const auto time_turn = [&](size_t index) -> absl::StatusOr<double> {
    const Clock::time_point began = Clock::now();
    for (int call = 0; call < rounds.calls; ++call) MESHCOMM_RETURN_IF_ERROR(actions[index]());
    const double until_queued = seconds_since(began);
    MESHCOMM_RETURN_IF_ERROR(gpu.synchronize());
    return 1e6 * (rounds.includes_gpu_time ? seconds_since(began) : until_queued) / rounds.calls;
  };
  return medians_in_turn({.contenders = actions.size(), .rounds = rounds.count, .warms_up = true}, time_turn);
}

// Packs the left half of each row of `wide`, and unpacks that into the right half.
absl::Status time_packing(RawGpu& gpu, const Tensor& numbered, const Tensor& wide, int64_t width) {
  const CallOptions on_stream = {.stream = gpu.stream()};
  const int64_t rows = wide.numel() / (2 * width);
  MESHCOMM_RETURN_IF_ERROR(wide.copy_from(numbered, on_stream));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor used, wide.narrow(0, 0, rows * 2 * width));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor matrix, used.reshape({rows, 2 * width}));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor left, matrix.narrow(1, 0, width));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor right, matrix.narrow(1, width, width));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor packed, Tensor::empty({rows, width}, wide.dtype(), wide.device()));
  // cudaMemcpy is slower for an odd length, so it has the whole half.
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor original, wide.narrow(0, 0, wide.numel() / 2));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor copied, Tensor::empty(original.shape(), wide.dtype(), wide.device()));
  MESHCOMM_ASSIGN_OR_RETURN(
      const std::vector<double> times,
      time_beside(gpu,
                  {[&] { return packed.copy_from(left, on_stream); },
                   [&] { return right.copy_from(packed, on_stream); }, [&] { return gpu.copy(copied, original); }},
                  {.count = 5, .calls = 20, .includes_gpu_time = true}));

  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<uint8_t> moved, used.to_vector<uint8_t>(on_stream));
  const auto* const numbers = static_cast<const uint8_t*>(numbered.data());
  for (int64_t half = 0; half < 2 * rows; ++half) {
    if (std::equal(&moved[half * width], &moved[half * width] + width, numbers + half / 2 * 2 * width)) continue;
    return absl::DataLossError("the pack kernel moved the wrong bytes.");
  }
  const auto gbps = [](const Tensor& to, double microseconds) {
    return static_cast<double>(to.nbytes()) / microseconds / 1e3;
  };
  const double pack = gbps(packed, times[0]), unpack = gbps(packed, times[1]), copy = gbps(copied, times[2]);
  absl::PrintF("%10d  %10.1f  %10.1f  %10.1f  %9.1f%%  %9.1f%%\n", width, pack, unpack, copy, 100 * pack / copy,
               100 * unpack / copy);
  return absl::OkStatus();
}

absl::Status run_pack(int mebibytes) {
  MESHCOMM_ASSIGN_OR_RETURN(const std::unique_ptr<RawGpu> gpu, RawGpu::create(Device::cuda(0)));
  const int64_t bytes = 2 * (int64_t{mebibytes} << 20);
  std::vector<int32_t> numbers(bytes / sizeof(int32_t));
  std::iota(numbers.begin(), numbers.end(), 0);
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor numbered, Tensor::view(numbers.data(), {bytes}, DType::uint8, Device::cpu()));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor wide, Tensor::empty({bytes}, DType::uint8, Device::cuda(0)));
  absl::PrintF("# %d MiB on %s. Target: 85%% of cudaMemcpy at 64 MiB, for rows of 256 B or more.\n", mebibytes,
               gpu->model());
  absl::PrintF("#  row (B)  pack (GB/s)     unpack  cudaMemcpy  pack/copy  unpack/copy\n");
  // The odd ones allow only narrow loads, and their ends share a sector of memory with what lies beside them.
  for (const int64_t row_bytes : {16, 64, 256, 257, 258, 260, 1000, 1001, 1002, 4096, 65536}) {
    MESHCOMM_RETURN_IF_ERROR(time_packing(*gpu, numbered, wide, row_bytes));
  }
  return absl::OkStatus();
}

absl::Status run_calls() {
  MESHCOMM_ASSIGN_OR_RETURN(const World world, World::from_env());
  if (world.size() < 2 || !world.device().is_cuda()) {
    return absl::FailedPreconditionError("`calls` needs two or more ranks on GPUs. See `meshcomm doctor`.");
  }
  const ProcessGroup group = world.group();
  MESHCOMM_ASSIGN_OR_RETURN(const std::unique_ptr<RawGpu> gpu, RawGpu::create(world.device()));
  MESHCOMM_RETURN_IF_ERROR(gpu->connect(group));
  const CallOptions on_stream = {.stream = gpu->stream()};
  MESHCOMM_ASSIGN_OR_RETURN(Tensor values, Tensor::from_vector<float>({0, 0}, {2}));
  MESHCOMM_ASSIGN_OR_RETURN(values, values.to(world.device(), on_stream));
  const Action raw = [&] {
    MESHCOMM_RETURN_IF_ERROR(gpu->sum_floats(values));
    return gpu->record_event();
  };
  // A round is short enough that no queue fills and holds the host back.
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<double> times,
                            time_beside(*gpu, {[&] { return group.all_reduce(values, ReduceOp::sum, on_stream); }, raw},
                                        {.count = 15, .calls = 50, .includes_gpu_time = false}));
  if (world.rank() == GlobalRank(0)) {
    absl::PrintF("# Host time of an all-reduce of 8 B, on rank 0 of %d on %s. Target: at most 1 us more.\n",
                 world.size(), gpu->model());
    absl::PrintF("meshcomm %.2f us, NCCL and one event record %.2f us, difference %+.2f us\n", times[0], times[1],
                 times[0] - times[1]);
  }
  return group.barrier();
}

int run(const std::vector<std::string>& words) {
  int mebibytes = 64;
  const bool is_pack = !words.empty() && words.size() <= 2 && words[0] == "pack";
  if (!is_pack && words != std::vector<std::string>{"calls"}) {
    const bool wants_help = words.size() == 1 && (words[0] == "--help" || words[0] == "-h");
    (wants_help ? std::cout : std::cerr) << kUsage;
    return wants_help ? 0 : 2;
  }
  if (words.size() == 2 && (!absl::SimpleAtoi(words[1], &mebibytes) || mebibytes < 1 || mebibytes > kMostMib)) {
    std::cerr << "gpu_perf: MIB is \"" << words[1] << "\". Give a whole number from 1 to " << kMostMib << ".\n";
    return 2;
  }
  const absl::Status status = is_pack ? run_pack(mebibytes) : run_calls();
  if (!status.ok()) std::cerr << absl::StrFormat("gpu_perf: %s\n", status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace meshcomm::bench

int main(int argc, char** argv) { return meshcomm::bench::run({argv + 1, argv + argc}); }
