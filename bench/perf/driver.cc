#include "bench/perf/driver.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>
#include <numeric>
#include <random>

#include "absl/strings/str_format.h"
#include "bench/perf/flags.h"
#include "bench/perf/raw_gpu.h"
#include "bench/perf/report.h"

namespace meshcomm::bench {
namespace {

using Bytes = std::vector<uint8_t>;

// Different for every rank of the world and every check, so that data from the wrong group or call shows.
Bytes pattern(GlobalRank rank, uint64_t check, int64_t bytes) {
  std::mt19937_64 random(check << 32 | rank.value());
  std::vector<uint64_t> words(bytes / sizeof(uint64_t) + 1);
  std::generate(words.begin(), words.end(), std::ref(random));
  const auto* const first = reinterpret_cast<const uint8_t*>(words.data());
  return {first, first + bytes};
}

absl::StatusOr<Tensor> shaped_like(const Tensor& tensor, Bytes& bytes) {
  return Tensor::view(bytes.data(), tensor.shape(), tensor.dtype(), Device::cpu());
}

absl::StatusOr<ProcessGroup> choose_group(const World& world, const Flags& flags) {
  if (flags.mesh.empty()) return world.group();
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<MeshDim> dims, parse_mesh(flags.mesh));
  if (flags.dim.empty() && dims.size() > 1) {
    return absl::InvalidArgumentError("--mesh has several dims. Say with --dim which one to run along.");
  }
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, dims));
  return mesh.group(flags.dim.empty() ? dims[0].name : flags.dim);
}

class Driver {
 public:
  Driver(const Collective& collective, const Flags& flags, World world, ProcessGroup group)
      : collective_(collective), flags_(flags), world_(std::move(world)), group_(std::move(group)) {}

  absl::Status run() {
    if (collective_.has_root && flags_.root >= 0) {
      MESHCOMM_RETURN_IF_ERROR(group_.to_global_rank(GroupRank(flags_.root)).status());
    }
    if (world_.device().is_cuda()) {
      MESHCOMM_ASSIGN_OR_RETURN(gpu_, RawGpu::create(world_.device()));
      MESHCOMM_RETURN_IF_ERROR(gpu_->connect(group_));
      options_.stream = gpu_->stream();
    }
    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> ranks, world_.group().all_gather_bytes(describe_rank()));
    if (world_.rank() == GlobalRank(0)) report_.emplace(collective_.program, flags_, ranks);
    const bool each_root = collective_.has_root && flags_.root < 0;
    for (int cycle = 0; flags_.cycles == 0 || cycle < flags_.cycles; ++cycle) {
      for (const DType dtype : flags_.dtypes) {
        for (int turn = 0; turn < (each_root ? group_.size() : 1); ++turn) {
          MESHCOMM_RETURN_IF_ERROR(run_sizes(dtype, GroupRank(each_root ? turn : flags_.root)));
        }
      }
    }
    return report_ ? report_->finish() : absl::OkStatus();
  }

 private:
  enum class Library { meshcomm, nccl };

  std::string describe_rank() const {
    return absl::StrFormat("Rank %2d Group %2d Pid %6d on %10s device %2d [%s] %s%s", world_.rank().value(),
                           group_.members()[0].value(), getpid(), world_.host_of(world_.rank()).value_or(""),
                           world_.device().index(), to_string(world_.device()), gpu_ ? gpu_->model() + ", " : "",
                           flags_.world_memory ? "world memory" : "plain memory");
  }

  absl::StatusOr<Tensor> allocate(DType dtype) const {
    const int64_t count = flags_.max_bytes / size_of(dtype) + flags_.unalign;
    return flags_.world_memory ? world_.empty({count}, dtype, options_.stream)
                               : Tensor::empty({count}, dtype, world_.device());
  }

  absl::Status run_sizes(DType dtype, GroupRank root) {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor in_storage, allocate(dtype));
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor out_storage, allocate(dtype));
    const int pieces = collective_.gathers ? group_.size() : 1;
    for (int64_t size = flags_.min_bytes; size <= flags_.max_bytes;
         size = std::max(size + 1, flags_.step_factor > 1 ? size * flags_.step_factor : size + flags_.step_bytes)) {
      const int64_t count = (collective_.gathers ? size / pieces / 16 * 16 : size) / size_of(dtype);
      Row row{count * pieces * size_of(dtype), count, dtype, collective_.has_root ? root.value() : -1};
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor in, in_storage.narrow(0, flags_.unalign, count));
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor out, out_storage.narrow(0, flags_.unalign, count * pieces));
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor own,
                                out.narrow(0, collective_.gathers ? count * group_.rank().value() : 0, count));
      const Call out_of_place{group_, in, out, false, root, options_};
      const Call in_place{group_, own, out, true, root, options_};
      MESHCOMM_ASSIGN_OR_RETURN(row.out_of_place, measure(out_of_place, Library::meshcomm));
      MESHCOMM_ASSIGN_OR_RETURN(row.in_place, measure(in_place, Library::meshcomm));
      if (gpu_) {
        MESHCOMM_ASSIGN_OR_RETURN(row.nccl_out_of_place, measure(out_of_place, Library::nccl));
        MESHCOMM_ASSIGN_OR_RETURN(row.nccl_in_place, measure(in_place, Library::nccl));
      }
      if (report_) report_->add(row);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Cell> measure(const Call& call, Library library) {
    // Checking first also gives the buffers their pages.
    int64_t wrong = 0;
    for (int check = 0; check < std::max(flags_.checks, 1); ++check) {
      MESHCOMM_ASSIGN_OR_RETURN(const int64_t more, count_wrong(call, library));
      wrong += more;
    }
    MESHCOMM_RETURN_IF_ERROR(repeat(call, library, flags_.warm_up_iterations));
    MESHCOMM_RETURN_IF_ERROR(world_.group().barrier());
    const int64_t calls = int64_t{flags_.iterations} * flags_.aggregated;
    const auto began = std::chrono::steady_clock::now();
    MESHCOMM_RETURN_IF_ERROR(repeat(call, library, calls));
    const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - began;

    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<double> times, from_all(elapsed.count() / static_cast<double>(calls)));
    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<int64_t> wrongs, from_all(wrong));
    const double by_average[] = {times[0], std::accumulate(times.begin(), times.end(), 0.0) / world_.size(),
                                 *std::min_element(times.begin(), times.end()),
                                 *std::max_element(times.begin(), times.end())};
    Cell cell{by_average[flags_.average]};
    cell.algorithm_gbps = static_cast<double>(call.out.nbytes()) / cell.microseconds / 1e3;
    cell.bus_gbps = cell.algorithm_gbps * (collective_.gathers ? (group_.size() - 1.0) / group_.size() : 1);
    if (flags_.checks > 0) cell.wrong = std::accumulate(wrongs.begin(), wrongs.end(), int64_t{0});
    return cell;
  }

  absl::Status run_once(const Call& call, Library library) const {
    if (library == Library::meshcomm) return collective_.run(call);
    return collective_.gathers ? gpu_->all_gather(call.in, call.out) : gpu_->broadcast(call.in, call.out, call.root);
  }

  // The calls have ended when it returns.
  absl::Status repeat(const Call& call, Library library, int64_t times) const {
    for (int64_t time = 0; time < times; ++time) {
      MESHCOMM_RETURN_IF_ERROR(run_once(call, library));
      if (gpu_ && flags_.blocking > 0) MESHCOMM_RETURN_IF_ERROR(gpu_->synchronize());
    }
    if (gpu_) MESHCOMM_RETURN_IF_ERROR(gpu_->synchronize());
    return gpu_ ? group_.status() : absl::OkStatus();
  }

  absl::StatusOr<int64_t> count_wrong(const Call& call, Library library) {
    ++checks_made_;
    Bytes expected;
    for (int member = 0; member < group_.size(); ++member) {
      if (!collective_.gathers && GroupRank(member) != call.root) continue;
      const Bytes piece = pattern(group_.members()[member], checks_made_, call.in.nbytes());
      expected.insert(expected.end(), piece.begin(), piece.end());
    }
    Bytes input = pattern(world_.rank(), checks_made_, call.in.nbytes());
    Bytes output(expected.size());
    std::transform(expected.begin(), expected.end(), output.begin(), std::bit_not<uint8_t>());
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor host_in, shaped_like(call.in, input));
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor host_out, shaped_like(call.out, output));
    MESHCOMM_RETURN_IF_ERROR(call.out.copy_from(host_out, options_));
    MESHCOMM_RETURN_IF_ERROR(call.in.copy_from(host_in, options_));
    MESHCOMM_RETURN_IF_ERROR(repeat(call, library, 1));
    MESHCOMM_RETURN_IF_ERROR(host_out.copy_from(call.out, options_));

    int64_t wrong = 0;
    if (output == expected) return wrong;
    const int64_t element = size_of(call.out.dtype());
    for (size_t at = 0; at < expected.size(); at += element)
      wrong += std::memcmp(&output[at], &expected[at], element) != 0;
    return wrong;
  }

  template <typename T>
  absl::StatusOr<std::vector<T>> from_all(T own) const {
    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                              world_.group().all_gather_bytes({reinterpret_cast<const char*>(&own), sizeof(T)}));
    std::vector<T> values(all.size());
    for (size_t rank = 0; rank < all.size(); ++rank) std::memcpy(&values[rank], all[rank].data(), sizeof(T));
    return values;
  }

  const Collective& collective_;
  const Flags& flags_;
  const World world_;
  const ProcessGroup group_;
  std::unique_ptr<RawGpu> gpu_;  // Null on the CPU.
  CallOptions options_;
  std::optional<Report> report_;  // On rank 0.
  uint64_t checks_made_ = 0;
};

}  // namespace

int perf_main(const Collective& collective, int argc, char** argv) {
  const std::variant<Flags, EarlyExit> parsed = parse_flags(collective.program, argc, argv);
  const Flags* const flags = std::get_if<Flags>(&parsed);
  WorldOptions options;
  if (flags != nullptr && flags->timeout_seconds > 0) options.timeout = absl::Seconds(flags->timeout_seconds);
  // WorldOptions can name one GPU, but only this variable can ask for whichever is the rank's.
  if (flags != nullptr && !flags->device.empty()) setenv("MESHCOMM_DEVICE", flags->device.c_str(), 1);
  const absl::StatusOr<World> world = World::from_env(options);
  if (!world.ok()) {
    std::cerr << collective.program << ": " << world.status().message() << '\n';
    return 1;
  }

  const bool is_first = world->rank() == GlobalRank(0);
  EarlyExit outcome = flags != nullptr ? EarlyExit{0, ""} : std::get<EarlyExit>(parsed);
  if (flags != nullptr) {
    const absl::StatusOr<ProcessGroup> group = choose_group(*world, *flags);
    const absl::Status status = group.ok() ? Driver(collective, *flags, *world, *group).run() : group.status();
    if (!status.ok()) outcome = {1, absl::StrFormat("%s: %s\n", collective.program, status.message())};
    // All ranks find the same fault in the flags. Any other may be this rank's alone.
    if (!status.ok() && !absl::IsInvalidArgument(status)) {
      std::cerr << outcome.text;
      return outcome.code;
    }
  }
  if (is_first) (outcome.code == 0 ? std::cout : std::cerr) << outcome.text << std::flush;
  // A launcher stops the job at the first exit, so nobody leaves before rank 0 has spoken.
  return world->group().barrier().ok() ? outcome.code : 1;
}

}  // namespace meshcomm::bench
