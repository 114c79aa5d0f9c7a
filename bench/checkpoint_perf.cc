// Times saving and loading a model beside plain reads and writes of the same bytes, turn about in one run. Every time
// is the slowest rank's, and the median of the repeats. docs/checkpoints.md has the method and the figures.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstring>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "bench/timing.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/file_descriptor.h"
#include "meshcomm/meshcomm.h"

namespace meshcomm::bench {
namespace {

namespace fs = std::filesystem;
using internal::FileDescriptor;
using Step = std::function<absl::Status()>;

struct Flags {
  std::string model, directory = fs::temp_directory_path(), save_to;
  std::optional<int> load_dim;
  int repeats = 5;
};

// The local tensors of a state, in which every tensor of one dim or more is sharded along `dim`.
struct Shards {
  StateDict state;
  std::vector<Tensor> locals;
  int64_t bytes = 0;
};

absl::StatusOr<Shards> make_shards(const DeviceMesh& mesh, const StateDict& described, int dim) {
  Shards shards;
  for (const auto& [name, entry] : described) {
    const auto& whole = std::get<Tensor>(entry);
    const Placement placement = whole.shape().empty() ? Placement(Replicate{}) : Shard{dim};
    MESHCOMM_ASSIGN_OR_RETURN(const DTensor tensor, DTensor::empty(mesh, {placement}, whole.shape(), whole.dtype()));
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor local, tensor.to_local());
    if (local.numel() > 0) std::memset(local.data(), 1, local.nbytes());
    shards.state[name] = tensor;
    shards.locals.push_back(local);
    shards.bytes += local.nbytes();
  }
  return shards;
}

absl::Status plain_io(const Shards& shards, const fs::path& path, bool writes) {
  const FileDescriptor file(open(path.c_str(), writes ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY, 0666));
  for (const Tensor& tensor : shards.locals) {
    for (int64_t done = 0; done < tensor.nbytes();) {
      char* const data = static_cast<char*>(tensor.data()) + done;
      const ssize_t count =
          writes ? write(file.get(), data, tensor.nbytes() - done) : read(file.get(), data, tensor.nbytes() - done);
      if (count <= 0) return internal::resource_error("use " + path.string());
      done += count;
    }
  }
  return !writes || fsync(file.get()) == 0 ? absl::OkStatus() : internal::resource_error("sync " + path.string());
}

class Bench {
 public:
  Bench(DeviceMesh mesh, Flags flags)
      : mesh_(std::move(mesh)), group_(mesh_.world().group()), flags_(std::move(flags)) {}

  absl::Status run() {
    MESHCOMM_ASSIGN_OR_RETURN(const StateDict described, checkpoint::describe(flags_.model));
    MESHCOMM_ASSIGN_OR_RETURN(Shards shards, make_shards(mesh_, described, flags_.load_dim.value_or(0)));
    MESHCOMM_RETURN_IF_ERROR(checkpoint::load(group_, flags_.model, shards.state).status());
    if (!flags_.save_to.empty()) return checkpoint::save(group_, flags_.save_to, shards.state);
    if (flags_.load_dim) return time_loads(shards);

    MESHCOMM_ASSIGN_OR_RETURN(const auto ids, group_.all_gather_bytes(absl::StrCat(getpid())));
    scratch_ = fs::path(flags_.directory) / ("checkpoint_perf." + ids[0]);
    absl::Status status = time_beside_plain(shards);
    if (status.ok()) status = time_by_count();
    status.Update(clear_scratch());
    if (std::error_code ignored; is_first()) fs::remove(scratch_, ignored);
    return status;
  }

 private:
  bool is_first() const { return group_.rank() == GroupRank(0); }
  void say(const std::string& line) const {
    if (is_first()) std::cout << line << "\n" << std::flush;
  }

  absl::StatusOr<double> largest(double own) const {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor value, Tensor::from_vector<double>({own}, {}));
    MESHCOMM_RETURN_IF_ERROR(group_.all_reduce(value, ReduceOp::max));
    return *static_cast<double*>(value.data());
  }

  // The median milliseconds of each step. `prepare` comes before each, and is not timed.
  absl::StatusOr<std::vector<double>> time(const Step& prepare, const std::vector<Step>& steps) const {
    return medians_in_turn({steps.size(), flags_.repeats}, [&](size_t step) -> absl::StatusOr<double> {
      MESHCOMM_RETURN_IF_ERROR(prepare());
      MESHCOMM_RETURN_IF_ERROR(group_.barrier());
      const Clock::time_point began = Clock::now();
      MESHCOMM_RETURN_IF_ERROR(steps[step]());
      return largest(1e3 * seconds_since(began));
    });
  }

  absl::Status clear_scratch() const {
    std::error_code error;
    if (is_first()) {
      fs::remove_all(scratch_, error);
      if (!error) fs::create_directories(scratch_, error);
      syncfs(FileDescriptor(open(scratch_.c_str(), O_RDONLY)).get());  // Or the next step pays for the removal.
    }
    return error ? internal::resource_error("clear " + scratch_.string(), error.value()) : group_.barrier();
  }

  static Step cache_step(bool cold, const fs::path& directory) {
    return [=] {
      std::error_code ignored;
      for (const fs::directory_entry& entry : fs::recursive_directory_iterator(directory, ignored)) {
        if (cold) posix_fadvise(FileDescriptor(open(entry.path().c_str(), O_RDONLY)).get(), 0, 0, POSIX_FADV_DONTNEED);
      }
      return absl::OkStatus();
    };
  }

  absl::Status say_peak_memory(const char* when, const Shards& shards) const {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    const double own = static_cast<double>(shards.bytes) / (1 << 20);
    MESHCOMM_ASSIGN_OR_RETURN(const double extra, largest(static_cast<double>(usage.ru_maxrss) / 1024 - own));
    say(absl::StrFormat("peak memory %s: a rank's shards (%.0f MiB) plus %.0f MiB", when, own, extra));
    return absl::OkStatus();
  }

  absl::Status time_loads(Shards& shards) const {
    const Step load = [&] { return checkpoint::load(group_, flags_.model, shards.state).status(); };
    for (const bool cold : {false, true}) {
      MESHCOMM_ASSIGN_OR_RETURN(const auto times, time(cache_step(cold, flags_.model), {load}));
      say(absl::StrFormat("meshcomm load as S(%d), %s: %.1f ms", *flags_.load_dim, cold ? "cold" : "cached", times[0]));
    }
    return say_peak_memory("of the loads", shards);
  }

  absl::Status time_beside_plain(Shards& shards) const {
    const auto report = [&](const char* what, const char* plain, const std::vector<double>& times) {
      say(absl::StrFormat("%-13s %8.1f ms   %-22s %8.1f ms   %3.0f%% of its speed", what, times[1], plain, times[0],
                          100 * times[0] / times[1]));
    };
    const fs::path plain = scratch_ / absl::StrCat("plain.", group_.rank().value()), saved = scratch_ / "saved";
    const Step clear = [this] { return clear_scratch(); };
    const Step write = [&] { return plain_io(shards, plain, true); };
    const Step read = [&] { return plain_io(shards, plain, false); };
    const Step save = [&] { return checkpoint::save(group_, saved, shards.state); };
    const Step load = [&] { return checkpoint::load(group_, saved, shards.state).status(); };
    say(absl::StrFormat("%d tensors on %d ranks", shards.state.size(), group_.size()));
    MESHCOMM_ASSIGN_OR_RETURN(std::vector<double> times, time(clear, {write, save}));
    report("save", "plain write and fsync", times);
    MESHCOMM_RETURN_IF_ERROR(write());
    for (const bool cold : {false, true}) {
      MESHCOMM_ASSIGN_OR_RETURN(times, time(cache_step(cold, scratch_), {read, load}));
      report(cold ? "load, cold" : "load, cached", "plain read", times);
    }
    MESHCOMM_RETURN_IF_ERROR(say_peak_memory("so far", shards));

    std::optional<Work> work;
    const Step finish = [&] {
      if (work) MESHCOMM_RETURN_IF_ERROR(work->wait());
      return clear();
    };
    const Step start = [&]() -> absl::Status {
      MESHCOMM_ASSIGN_OR_RETURN(work, checkpoint::start_save(group_, saved, shards.state));
      return absl::OkStatus();
    };
    MESHCOMM_ASSIGN_OR_RETURN(times, time(finish, {start}));
    say(absl::StrFormat("start_save returns after %.1f ms", times[0]));
    MESHCOMM_RETURN_IF_ERROR(finish());
    return say_peak_memory("with start_save", shards);
  }

  // Tensors so small that the time for each counts, and not their bytes.
  absl::Status time_by_count() const {
    for (const int count : {1'000, 3'000, 10'000, 30'000}) {
      StateDict described;
      for (int index = 0; index < count; ++index) {
        MESHCOMM_ASSIGN_OR_RETURN(described[absl::StrCat("model.layers.", index, ".weight")],
                                  Tensor::empty({32, 32}, DType::float32, Device::meta()));
      }
      MESHCOMM_ASSIGN_OR_RETURN(Shards shards, make_shards(mesh_, described, 0));
      const Step save = [&] { return checkpoint::save(group_, scratch_ / "saved", shards.state); };
      const Step load = [&] { return checkpoint::load(group_, scratch_ / "saved", shards.state).status(); };
      MESHCOMM_ASSIGN_OR_RETURN(const auto saves, time([this] { return clear_scratch(); }, {save}));
      MESHCOMM_ASSIGN_OR_RETURN(const auto loads, time(cache_step(false, scratch_), {load}));
      say(absl::StrFormat("%6d tensors of 4 KiB: save %7.1f ms (%4.1f us each), load %7.1f ms (%4.1f us each)", count,
                          saves[0], 1000 * saves[0] / count, loads[0], 1000 * loads[0] / count));
    }
    return absl::OkStatus();
  }

  const DeviceMesh mesh_;
  const ProcessGroup group_;
  const Flags flags_;
  fs::path scratch_;
};

absl::Status run(const Flags& flags) {
  MESHCOMM_ASSIGN_OR_RETURN(const World world, World::from_env({.device = Device::cpu()}));
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, {{"dp", world.size()}}));
  MESHCOMM_RETURN_IF_ERROR(Bench(mesh, flags).run());
  return world.close();
}

}  // namespace
}  // namespace meshcomm::bench

int main(int argc, char** argv) {
  CLI::App app("Times saving and loading a model's CPU shards. Start it under `meshcomm run`.", "checkpoint_perf");
  meshcomm::bench::Flags flags;
  app.add_option("model", flags.model, "A checkpoint or a Hugging Face model directory")->required();
  app.add_option("--directory", flags.directory, "Where to write meanwhile")->capture_default_str();
  app.add_option("--repeats", flags.repeats, "Of each timing")->capture_default_str()->check(CLI::PositiveNumber);
  app.add_option("--save-to", flags.save_to, "Only save the model there, sharded by rows");
  app.add_option("--load-dim", flags.load_dim, "Only time loading the model, sharded along this dim")
      ->check(CLI::Range(-1, 0));
  CLI11_PARSE(app, argc, argv);
  const absl::Status status = meshcomm::bench::run(flags);
  if (!status.ok()) absl::FPrintF(stderr, "checkpoint_perf: %s\n", status.ToString());
  return status.ok() ? 0 : 1;
}
