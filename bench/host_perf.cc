// Measures what the CPU backend promises beyond a collective's speed. Contenders take turns, and a time is the median
// over the rounds of the slowest rank.
#include <meshcomm/meshcomm.h>
#include <sched.h>

#include <algorithm>
#include <cstring>
#include <iostream>

#include "absl/strings/str_format.h"
#include "bench/bare_all_reduce.h"
#include "bench/perf/collectives.h"
#include "bench/timing.h"

namespace meshcomm::bench {
namespace {

constexpr char kUsage[] =
    "Usage: meshcomm run -n 2 --bind-to-cores host_perf PART\n"
    "  cliffs   The worst step from a size to twice that, and all over 3 times, from 8 B to 256 MiB\n"
    "  offsets  Buffers at other places within a page beside ones at its start\n"
    "  dtypes   16-bit all-reduces beside float32\n"
    "  bare     The same all-reduces beside ones that check nothing\n"
    "  packing  Copying a strided view beside memcpy\n"
    "  dtensor  full_tensor and S(0) to S(1), for bench/compare\n"
    "  overlap  A started 16 MiB broadcast behind compute; run it unbound\n";

constexpr const char* kPrograms[] = {"broadcast_perf", "all_gather_perf", "all_reduce_perf", "reduce_scatter_perf",
                                     "alltoall_perf"};

using Action = std::function<absl::Status()>;

// Microseconds a call of each action, which goes through about `bytes`.
absl::StatusOr<std::vector<double>> time_beside(const World& world, int64_t bytes, const std::vector<Action>& actions) {
  constexpr int kUntimedCalls = 2;  // Or a turn would pay for the state in which the last one left the caches.
  const int rounds = bytes > 32 << 20 ? 3 : 9;
  const int64_t calls = 2 + (2 << 20) / (bytes + 2048);
  const auto time_turn = [&](size_t index) -> absl::StatusOr<double> {
    for (int call = 0; call < kUntimedCalls; ++call) MESHCOMM_RETURN_IF_ERROR(actions[index]());
    MESHCOMM_RETURN_IF_ERROR(world.group().barrier());
    const Clock::time_point began = Clock::now();
    for (int64_t call = 0; call < calls; ++call) MESHCOMM_RETURN_IF_ERROR(actions[index]());
    double each = 1e6 * seconds_since(began) / static_cast<double>(calls);
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor view, Tensor::view(&each, {}, DType::float64, Device::cpu()));
    MESHCOMM_RETURN_IF_ERROR(world.group().all_reduce(view, ReduceOp::max));
    return each;
  };
  return medians_in_turn({.contenders = actions.size(), .rounds = rounds, .warms_up = true}, time_turn);
}

absl::StatusOr<Tensor> filled(const World& world, bool shared, Dims shape, DType dtype) {
  MESHCOMM_ASSIGN_OR_RETURN(Tensor tensor, shared ? world.empty(shape, dtype) : Tensor::empty(shape, dtype));
  std::memset(tensor.data(), kFillByte, tensor.nbytes());
  return tensor;
}

const char* memory_name(bool shared) { return shared ? "world" : "plain"; }

// An odd number of elements in each piece, on buffers that are shifted by one, unless `aligned`.
absl::StatusOr<Action> collective_on(const World& world, const Collective& collective, const Tensor& in,
                                     const Tensor& out, int64_t bytes, bool aligned) {
  const int64_t piece = bytes / size_of(in.dtype()) / world.size() + (aligned ? 0 : 1);
  const int64_t whole = piece * world.size();
  const bool gathers = collective.joins_output() && !collective.splits_input;
  const bool scatters = collective.splits_input && !collective.joins_output();
  Call call{world.group(), {}, {}, true, GroupRank(0), ReduceOp::sum};
  MESHCOMM_ASSIGN_OR_RETURN(call.in, in.narrow(0, aligned ? 0 : 1, gathers ? piece : whole));
  MESHCOMM_ASSIGN_OR_RETURN(call.out, out.narrow(0, aligned ? 0 : 1, scatters ? piece : whole));
  return [&collective, call]() mutable {
    call.root = GroupRank((call.root.value() + 1) % call.group.size());
    return collective.run(call);
  };
}

absl::Status time_cliffs(const World& world, std::string& report) {
  constexpr int64_t kLargest = 256 << 20;
  for (const bool shared : {false, true}) {
    const int64_t count = kLargest / 4 + world.size() + 1;
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor in, filled(world, shared, {count}, DType::float32));
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor out, filled(world, shared, {count}, DType::float32));
    for (const char* program : kPrograms) {
      absl::StrAppendFormat(&report, "%-20s %s:", program, memory_name(shared));
      std::vector<std::pair<double, int64_t>> steps;
      for (int64_t bytes = 8; bytes < kLargest; bytes *= 2) {
        std::vector<Action> actions;
        for (const int64_t size : {bytes, 2 * bytes}) {
          for (const bool aligned : {true, false}) {
            MESHCOMM_ASSIGN_OR_RETURN(actions.emplace_back(),
                                      collective_on(world, collective_of(program), in, out, size, aligned));
          }
        }
        MESHCOMM_ASSIGN_OR_RETURN(const std::vector<double> times, time_beside(world, 2 * bytes, actions));
        steps.emplace_back(std::max(times[2] / times[0], times[3] / times[1]), 2 * bytes);
      }
      std::sort(steps.rbegin(), steps.rend());
      for (size_t worst = 0; worst < steps.size() && (worst == 0 || steps[worst].first > 3); ++worst) {
        absl::StrAppendFormat(&report, "  %4.2fx to %9d B", steps[worst].first, steps[worst].second);
      }
      report += '\n';
    }
  }
  return absl::OkStatus();
}

constexpr int64_t kPage = 4096;

// The part of `tensor` that starts `offset` bytes into a page.
absl::StatusOr<Tensor> from_offset(const Tensor& tensor, int64_t offset) {
  const auto skipped = static_cast<int64_t>((offset - reinterpret_cast<uintptr_t>(tensor.data())) % kPage) / 4;
  return tensor.narrow(0, skipped, tensor.numel() - skipped);
}

absl::Status time_offsets(const World& world, std::string& report) {
  // Of input and output. They pass each other and the slots, 16 bytes into a line as malloc leaves them.
  std::vector<std::pair<int64_t, int64_t>> offsets = {{0, 0}, {0, 4}, {0, 16}, {0, 48}, {0, 64}, {16, 0}, {48, 0}};
  for (int64_t line = 0; line < kPage; line += 64) offsets.emplace_back((kPage - line) % kPage + 16, line + 16);
  report = "program              memory    bytes  median  worst  at offsets\n";
  for (const bool shared : {false, true}) {
    for (const int64_t bytes : {8 << 10, 64 << 10, 1 << 20, 16 << 20}) {
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor in, filled(world, shared, {(bytes + kPage) / 4}, DType::float32));
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor out, filled(world, shared, in.shape(), DType::float32));
      for (const char* program : kPrograms) {
        std::vector<Action> actions;
        for (const auto& [in_offset, out_offset] : offsets) {
          MESHCOMM_ASSIGN_OR_RETURN(const Tensor from, from_offset(in, in_offset));
          MESHCOMM_ASSIGN_OR_RETURN(const Tensor to, from_offset(out, out_offset));
          MESHCOMM_ASSIGN_OR_RETURN(actions.emplace_back(),
                                    collective_on(world, collective_of(program), from, to, bytes, true));
        }
        MESHCOMM_ASSIGN_OR_RETURN(const std::vector<double> times, time_beside(world, bytes, actions));
        const auto worst = std::max_element(times.begin(), times.end()) - times.begin();
        absl::StrAppendFormat(&report, "%-20s %s  %8d  %5.2fx  %4.2fx  %d, %d\n", program, memory_name(shared), bytes,
                              median(times) / times[0], times[worst] / times[0], offsets[worst].first,
                              offsets[worst].second);
      }
    }
  }
  return absl::OkStatus();
}

// Microseconds an all-reduce of `bytes` in float32, bfloat16 and float16, without the rewriting of its input.
absl::StatusOr<std::vector<double>> time_each_dtype(const World& world, bool shared, ReduceOp op, int64_t bytes) {
  const ProcessGroup group = world.group();
  // One buffer serves all, since a time also depends on the address and on what else fills the cache.
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor buffer, filled(world, shared, {bytes}, DType::uint8));
  std::vector<Action> actions;
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor tensor,
                              Tensor::view(buffer.data(), {bytes / size_of(dtype)}, dtype, Device::cpu()));
    actions.emplace_back([&group, tensor, op] {
      std::memset(tensor.data(), kFillByte, tensor.nbytes());
      return group.all_reduce(tensor, op);
    });
  }
  actions.emplace_back([&] {
    std::memset(buffer.data(), kFillByte, bytes);
    return absl::OkStatus();
  });
  MESHCOMM_ASSIGN_OR_RETURN(std::vector<double> times, time_beside(world, bytes, actions));
  const double rewriting = times.back();
  times.pop_back();
  for (double& time : times) time -= rewriting;
  return times;
}

absl::Status time_dtypes(const World& world, std::string& report) {
  report = "memory   op     bytes  float32 GB/s  bfloat16  float16\n";
  for (const bool shared : {false, true}) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg, ReduceOp::max}) {
      for (int64_t bytes = 1 << 10; bytes <= 16 << 20; bytes *= 2) {
        MESHCOMM_ASSIGN_OR_RETURN(const std::vector<double> times, time_each_dtype(world, shared, op, bytes));
        absl::StrAppendFormat(&report, "%s   %s %9d  %12.1f  %7.0f%%  %6.0f%%\n", memory_name(shared), to_string(op),
                              bytes, static_cast<double>(bytes) / times[0] / 1e3, 100 * times[0] / times[1],
                              100 * times[0] / times[2]);
      }
    }
  }
  return absl::OkStatus();
}

// Microseconds an all-reduce, and the quickest bare one, without the rewriting of the input.
absl::StatusOr<std::pair<double, double>> time_beside_bare(const World& world, BareAllReduce& bare, bool shared,
                                                           DType dtype, ReduceOp op, int64_t bytes) {
  using Way = BareAllReduce::Way;
  const ProcessGroup group = world.group();
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor tensor, filled(world, shared, {bytes / size_of(dtype)}, dtype));
  const auto rewrite = [bytes, fill = kFillByte + world.rank().value()](void* data) {
    std::memset(data, fill, bytes);
    return absl::OkStatus();
  };
  const Action by_meshcomm = [&] {
    MESHCOMM_RETURN_IF_ERROR(rewrite(tensor.data()));
    return group.all_reduce(tensor, op);
  };
  std::vector<Action> actions = {[&] { return rewrite(tensor.data()); }, by_meshcomm};
  std::vector<Way> ways = {Way::whole, Way::halves};
  if (shared) ways.push_back(Way::mapped);
  std::vector<std::byte> expected(bytes);
  for (const Way way : ways) {
    std::byte* const data = way == Way::mapped ? bare.shared_buffer() : static_cast<std::byte*>(tensor.data());
    actions.emplace_back([&, call = BareAllReduce::Call{data, bytes, dtype, op, way}] {
      MESHCOMM_RETURN_IF_ERROR(rewrite(call.data));
      bare.run(call);
      return absl::OkStatus();
    });
    MESHCOMM_RETURN_IF_ERROR(by_meshcomm());
    std::memcpy(expected.data(), tensor.data(), bytes);
    MESHCOMM_RETURN_IF_ERROR(actions.back()());
    if (std::memcmp(expected.data(), data, bytes) != 0) return absl::InternalError("a bare all-reduce is wrong.");
  }
  if (shared) actions.emplace_back([&] { return rewrite(bare.shared_buffer()); });
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<double> times, time_beside(world, bytes, actions));
  const double on_tensor = std::min(times[2], times[3]) - times[0];
  // The mapped way has a buffer of its own, which may take another time to rewrite.
  return std::pair{times[1] - times[0], shared ? std::min(on_tensor, times[4] - times[5]) : on_tensor};
}

absl::Status time_bare(const World& world, std::string& report) {
  MESHCOMM_ASSIGN_OR_RETURN(BareAllReduce bare, BareAllReduce::create(world));
  report = "memory   op     bytes  float32 GB/s  of bare  bfloat16  float16\n";
  for (const bool shared : {false, true}) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg}) {
      for (int64_t bytes = 1 << 10; bytes <= BareAllReduce::kLargestBytes; bytes *= 2) {
        absl::StrAppendFormat(&report, "%s   %s %9d", memory_name(shared), to_string(op), bytes);
        for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
          MESHCOMM_ASSIGN_OR_RETURN(const auto times, time_beside_bare(world, bare, shared, dtype, op, bytes));
          const double gigabytes_a_second = static_cast<double>(bytes) / times.first / 1e3;
          if (dtype == DType::float32) absl::StrAppendFormat(&report, "  %12.1f", gigabytes_a_second);
          absl::StrAppendFormat(&report, "  %6.0f%%", 100 * times.second / times.first);
        }
        report += '\n';
      }
    }
  }
  return absl::OkStatus();
}

absl::Status time_packing(const World& world, std::string& report) {
  report = "    bytes    row  memcpy GB/s  pack  unpack\n";
  for (const int64_t bytes : {128 << 10, 1 << 20, 64 << 20}) {
    for (const int64_t row : {256, 260, 1000, 4096}) {
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor wide, filled(world, false, {bytes / row, 2 * row}, DType::uint8));
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor left, wide.narrow(1, 0, row));
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor packed, filled(world, false, left.shape(), DType::uint8));
      const Action copy = [&] {
        std::memcpy(packed.data(), wide.data(), packed.nbytes());
        return absl::OkStatus();
      };
      MESHCOMM_ASSIGN_OR_RETURN(
          const std::vector<double> times,
          time_beside(world, bytes,
                      {copy, [&] { return packed.copy_from(left); }, [&] { return left.copy_from(packed); }}));
      absl::StrAppendFormat(&report, "%9d  %5d  %11.1f  %3.0f%%  %5.0f%%\n", bytes, row,
                            static_cast<double>(packed.nbytes()) / times[0] / 1e3, 100 * times[0] / times[1],
                            100 * times[0] / times[2]);
    }
  }
  return absl::OkStatus();
}

absl::Status time_dtensor(const World& world, std::string& report) {
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, {{"tp", -1}}));
  for (const int64_t side : {64, 2048}) {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor whole, filled(world, false, {side, side}, DType::float32));
    MESHCOMM_ASSIGN_OR_RETURN(const DTensor rows, DTensor::distribute(whole, mesh, {Shard{0}}));
    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<double> times,
                              time_beside(world, whole.nbytes(),
                                          {[&] { return rows.full_tensor().status(); },
                                           [&] { return rows.redistribute({Shard{1}}).status(); }}));
    absl::StrAppendFormat(&report, "full_tensor %d %.4f\nrows_to_columns %d %.4f\n", whole.nbytes(), times[0],
                          whole.nbytes(), times[1]);
  }
  return absl::OkStatus();
}

// Rank 0 computes on a core of its own. Its progress thread shares the others with the remaining ranks.
absl::Status time_overlap(const World& world, std::string& report) {
  cpu_set_t others, own;
  sched_getaffinity(0, sizeof(others), &others);
  if (CPU_COUNT(&others) < 2) return absl::FailedPreconditionError("overlap needs two cores. Run it unbound.");
  int first = 0;
  while (!CPU_ISSET(first, &others)) ++first;
  CPU_ZERO(&own);
  CPU_SET(first, &own);
  CPU_CLR(first, &others);
  sched_setaffinity(0, sizeof(others), &others);

  const ProcessGroup group = world.group();
  for (const bool shared : {false, true}) {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor tensor, filled(world, shared, {16 << 20}, DType::uint8));
    const Op broadcast[] = {op::Broadcast{tensor, GroupRank(0)}};
    volatile uint64_t state = 1;
    const auto compute = [&](int64_t steps) {
      for (int64_t step = 0; step < steps && world.rank() == GlobalRank(0); ++step) state = state * 3 + 1;
      return absl::OkStatus();
    };
    const auto behind = [&](int64_t steps) {
      MESHCOMM_ASSIGN_OR_RETURN(const Work work, group.start(broadcast));
      MESHCOMM_RETURN_IF_ERROR(compute(steps));
      // Or the wait would run the transfer on the core that is for computing, and so give it one more.
      while (steps == 0 && world.rank() == GlobalRank(0) && !work.done()) sched_yield();
      return work.wait();
    };
    MESHCOMM_RETURN_IF_ERROR(behind(0));  // The progress thread keeps the cores that it starts with.
    if (world.rank() == GlobalRank(0)) sched_setaffinity(0, sizeof(own), &own);

    int64_t steps = 1 << 20;
    const std::vector<Action> actions = {[&] { return behind(0); }, [&] { return compute(steps); },
                                         [&] { return behind(steps); }};
    MESHCOMM_ASSIGN_OR_RETURN(std::vector<double> times, time_beside(world, tensor.nbytes(), actions));
    steps = static_cast<int64_t>(static_cast<double>(steps) * times[0] / times[1]);
    MESHCOMM_ASSIGN_OR_RETURN(times, time_beside(world, tensor.nbytes(), actions));
    absl::StrAppendFormat(&report, "%s: transfer %.0f us, compute %.0f us, both %.0f us, which is %.2fx the longer\n",
                          memory_name(shared), times[0], times[1], times[2], times[2] / std::max(times[0], times[1]));
  }
  return absl::OkStatus();
}

using Part = absl::Status (*)(const World&, std::string& report);

absl::Status run(Part part) {
  MESHCOMM_ASSIGN_OR_RETURN(const World world, World::from_env({.device = Device::cpu()}));
  std::string report;
  MESHCOMM_RETURN_IF_ERROR(part(world, report));
  if (world.rank() == GlobalRank(0)) std::cout << report << std::flush;
  return world.close();
}

int run(const std::string& word) {
  const std::map<std::string, Part> parts = {
      {"cliffs", time_cliffs},   {"offsets", time_offsets}, {"dtypes", time_dtypes},  {"bare", time_bare},
      {"packing", time_packing}, {"dtensor", time_dtensor}, {"overlap", time_overlap}};
  if (!parts.contains(word)) {
    const bool wants_help = word == "--help" || word == "-h";
    (wants_help ? std::cout : std::cerr) << kUsage;
    return wants_help ? 0 : 2;
  }
  const absl::Status status = run(parts.at(word));
  if (!status.ok()) std::cerr << absl::StrFormat("host_perf: %s\n", status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace meshcomm::bench

int main(int argc, char** argv) { return meshcomm::bench::run(argc == 2 ? argv[1] : ""); }
