#include "bench/perf/driver.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <numeric>

#include "absl/strings/str_format.h"
#include "bench/perf/flags.h"
#include "bench/perf/raw_gpu.h"
#include "bench/perf/report.h"
#include "bench/perf/test_data.h"
#include "bench/timing.h"

namespace meshcomm::bench {
namespace {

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
    if (collective_.has_root() && flags_.root >= 0) {
      MESHCOMM_RETURN_IF_ERROR(group_.to_global_rank(GroupRank(flags_.root)).status());
    }
    if (world_.device().is_cuda()) {
      MESHCOMM_ASSIGN_OR_RETURN(gpu_, RawGpu::create(world_.device()));
      if (collective_.run_raw != nullptr) MESHCOMM_RETURN_IF_ERROR(gpu_->connect(group_));
      options_.stream = gpu_->stream();
    }
    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> ranks, world_.group().all_gather_bytes(describe_rank()));
    if (world_.rank() == GlobalRank(0)) report_.emplace(std::string(collective_.program), flags_, ranks);
    const bool each_root = collective_.has_root() && flags_.root < 0;
    for (int cycle = 0; flags_.cycles == 0 || cycle < flags_.cycles; ++cycle) {
      for (const DType dtype : flags_.dtypes) {
        for (const ReduceOp reduce : flags_.reductions) {
          for (int turn = 0; turn < (each_root ? group_.size() : 1); ++turn) {
            MESHCOMM_RETURN_IF_ERROR(run_sizes(dtype, reduce, GroupRank(each_root ? turn : flags_.root)));
          }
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

  absl::Status run_sizes(DType dtype, ReduceOp reduce, GroupRank root) {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor in_storage, allocate(dtype));
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor out_storage, allocate(dtype));
    const int in_pieces = collective_.splits_input ? group_.size() : 1;
    const int out_pieces = collective_.joins_output() ? group_.size() : 1;
    const bool has_pieces = collective_.splits_input || collective_.joins_output();
    const int pieces = std::max(in_pieces, out_pieces);
    for (int64_t size = flags_.min_bytes; size <= flags_.max_bytes;
         size = std::max(size + 1, flags_.step_factor > 1 ? size * flags_.step_factor : size + flags_.step_bytes)) {
      const int64_t count = (has_pieces ? size / pieces / 16 * 16 : size) / size_of(dtype);
      Row row{count * pieces * size_of(dtype), count, dtype, collective_.reduces() ? reduction_name(reduce) : "none",
              collective_.has_root() ? root.value() : -1};
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor in, in_storage.narrow(0, flags_.unalign, count * in_pieces));
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor out, out_storage.narrow(0, flags_.unalign, count * out_pieces));
      const Call out_of_place{group_, in, out, false, root, reduce, options_};
      MESHCOMM_ASSIGN_OR_RETURN(const Call in_place, in_place_form(out_of_place));
      MESHCOMM_ASSIGN_OR_RETURN(row.out_of_place, measure(out_of_place, Library::meshcomm));
      MESHCOMM_ASSIGN_OR_RETURN(row.in_place, measure(in_place, Library::meshcomm));
      if (!in_place.in_place) row.in_place.wrong.reset();
      if (gpu_ && collective_.run_raw != nullptr) {
        MESHCOMM_ASSIGN_OR_RETURN(row.nccl_out_of_place, measure(out_of_place, Library::nccl));
        MESHCOMM_ASSIGN_OR_RETURN(row.nccl_in_place, measure(in_place, Library::nccl));
      }
      if (report_) report_->add(row);
    }
    return absl::OkStatus();
  }

  // Where there is none, the call is timed again as it is, so that the table keeps its columns.
  absl::StatusOr<Call> in_place_form(Call call) const {
    if (!collective_.can_run_in_place()) return call;
    const Tensor whole = collective_.splits_input ? call.in : call.out;
    Tensor& piece = collective_.splits_input ? call.out : call.in;
    const int64_t first = piece.numel() < whole.numel() ? piece.numel() * group_.rank().value() : 0;
    MESHCOMM_ASSIGN_OR_RETURN(piece, whole.narrow(0, first, piece.numel()));
    call.in_place = true;
    return call;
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
    const auto began = Clock::now();
    MESHCOMM_RETURN_IF_ERROR(repeat(call, library, calls));
    const double microseconds = 1e6 * seconds_since(began) / static_cast<double>(calls);

    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<double> times, from_all(microseconds));
    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<int64_t> wrongs, from_all(wrong));
    const double by_average[] = {times[0], std::accumulate(times.begin(), times.end(), 0.0) / world_.size(),
                                 *std::min_element(times.begin(), times.end()),
                                 *std::max_element(times.begin(), times.end())};
    Cell cell{by_average[flags_.average]};
    cell.algorithm_gbps = static_cast<double>(std::max(call.in.nbytes(), call.out.nbytes())) / cell.microseconds / 1e3;
    cell.bus_gbps = cell.algorithm_gbps * collective_.bus_factor(group_.size());
    if (flags_.checks > 0) cell.wrong = std::accumulate(wrongs.begin(), wrongs.end(), int64_t{0});
    return cell;
  }

  absl::Status run_once(const Call& call, Library library) const {
    return library == Library::meshcomm ? collective_.run(call) : collective_.run_raw(*gpu_, call);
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
    auto [input, expected] = make_test_data(collective_, call, ++checks_made_);
    Bytes output(call.out.nbytes());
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
  const std::variant<Flags, EarlyExit> parsed =
      parse_flags(std::string(collective.program), collective.reduces(), argc, argv);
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
    if (!status.ok()) outcome = {1, absl::StrFormat("%s: %s\n", std::string(collective.program), status.message())};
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

int perf_main(const char* program, int argc, char** argv) { return perf_main(collective_of(program), argc, argv); }

}  // namespace meshcomm::bench
