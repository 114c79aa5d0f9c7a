// `meshcomm doctor`: what a job would find on this machine, and whether one works.
//
// CUDA starts threads and a broken driver can crash its caller, so the doctor never calls it. It runs itself again,
// with a hidden flag, for the look at the GPUs and for each trial.
#include <sys/utsname.h>
#include <unistd.h>

#include <filesystem>
#include <iomanip>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "meshcomm/backends/gloo/connections.h"
#include "meshcomm/collectives/world.h"
#include "meshcomm/core/cuda/device_ops.h"
#include "meshcomm/core/settings.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/cpu_mask.h"
#include "meshcomm/rendezvous/interfaces.h"
#include "meshcomm/tools/flags.h"
#include "meshcomm/tools/gpu_report.h"
#include "meshcomm/tools/job.h"

namespace meshcomm::internal {
namespace {

constexpr absl::Duration kTrialTimeout = absl::Seconds(60);
// The exit codes of the look at the GPUs.
enum GpusFound { kNoGpu = 0, kUnusable = 1, kOneGpu = 11, kSeveralGpus = 12 };

void print(const std::string& subject, const std::string& text) {
  std::cout << std::left << std::setw(12) << subject << text << '\n' << std::flush;
}

void print_host() {
  utsname system = {};
  uname(&system);
  const std::vector<std::string> addresses = interface_addresses();
  print("Host", absl::StrCat(system.nodename, ", ", system.sysname, " ", system.release, ", ", system.machine));
  print("Cores", absl::StrCat(allowed_cpus().size(), " usable of ", sysconf(_SC_NPROCESSORS_ONLN)));
  print("Network", addresses.empty() ? "loopback only" : absl::StrJoin(addresses, ", "));
  print("Gloo", gloo::is_available() ? "built in" : "not in this build, so CPU tensors move only within a host");
}

int look_at_gpus() {
  for (const Finding& finding : describe_gpus()) print(finding.subject, finding.text);
  const absl::StatusOr<int> count = cuda::count_gpus();
  if (count.ok()) return *count == 1 ? kOneGpu : kSeveralGpus;
  return absl::IsNotFound(count.status()) ? kNoGpu : kUnusable;
}

absl::Status try_all_reduce(absl::Duration timeout) {
  MESHCOMM_ASSIGN_OR_RETURN(const World world, World::from_env({.timeout = timeout}));
  constexpr int kCount = 1024;
  MESHCOMM_ASSIGN_OR_RETURN(Tensor values,
                            Tensor::from_vector(std::vector(kCount, world.rank().value() + 1), {kCount}));
  MESHCOMM_ASSIGN_OR_RETURN(values, values.to(world.device()));
  MESHCOMM_ASSIGN_OR_RETURN(const Work work, world.group().start({op::AllReduce{values, values}}));
  MESHCOMM_RETURN_IF_ERROR(work.wait());
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<int> sums, values.to_vector<int>());
  MESHCOMM_RETURN_IF_ERROR(world.close());
  const bool is_right = sums == std::vector(kCount, world.size() * (world.size() + 1) / 2);
  return is_right ? absl::OkStatus() : absl::DataLossError("the all-reduce gave wrong sums.");
}

absl::StatusOr<JobResult> run_again(int ranks, const std::string& flag) {
  std::error_code ignored;  // Starting "" fails, with a message.
  return run_job(
      {.command = {std::filesystem::read_symlink("/proc/self/exe", ignored), "doctor", flag}, .size = ranks});
}

struct Trial {
  const char *subject, *device, *what;
  int ranks;
};

// The doctor's exit code, if it were to end here.
int run_trial(const Trial& trial) {
  setenv("MESHCOMM_DEVICE", trial.device, 1);
  const absl::StatusOr<JobResult> result = run_again(trial.ranks, "--as-rank");
  const int exit_code = !result.ok() ? 1 : result->signal != 0 ? result->exit_code() : result->exit_code() != 0;
  const std::string cause = result.ok() ? result->describe() : std::string(result.status().message());
  print(trial.subject, absl::StrCat(trial.what, exit_code == 0 ? ": OK" : ": FAILED: " + cause));
  return exit_code;
}

}  // namespace

int doctor_main(int argc, char** argv) {
  CLI::App app("Prints what a job would find on this machine, and tries a collective. Exits with 1 if that fails.",
               "meshcomm doctor");
  const CLI::Option* const as_rank = app.add_flag("--as-rank")->group("");
  const CLI::Option* const as_gpu_probe = app.add_flag("--as-gpu-probe")->group("");
  if (const std::optional<int> exit_code = parse_flags(app, argc, argv)) return *exit_code;
  if (*as_gpu_probe) return look_at_gpus();

  const absl::StatusOr<Settings> settings = Settings::from_env();
  if (*as_rank && settings.ok()) {
    const absl::Status status = try_all_reduce(std::min(settings->timeout, kTrialTimeout));
    if (!status.ok()) std::cerr << absl::StrCat("meshcomm doctor: ", status.message(), "\n");
    return status.ok() ? 0 : 1;
  }

  print("meshcomm", MESHCOMM_VERSION);
  print_host();
  if (!settings.ok()) {
    print("Settings", absl::StrCat("FAILED: ", settings.status().message()));
    return 1;
  }
  const absl::StatusOr<JobResult> probe = run_again(1, "--as-gpu-probe");
  if (probe.ok() && probe->signal != 0) return probe->exit_code();
  const int gpus = probe.ok() ? probe->exit_code() : kUnusable;

  const int cpu_exit_code = run_trial({"CPU trial", "cpu", "all-reduce on 2 ranks", 2});
  if (cpu_exit_code > 1) return cpu_exit_code;
  if (settings->device == DeviceKind::cpu || (gpus == kNoGpu && !settings->device)) {
    print("GPU trial", settings->device ? "skipped: MESHCOMM_DEVICE is cpu" : "skipped: jobs here run on the CPU");
    return cpu_exit_code;
  }
  const Trial on_gpus = gpus == kOneGpu ? Trial{"GPU trial", "cuda", "all-reduce on 1 rank, as there is 1 GPU", 1}
                                        : Trial{"GPU trial", "cuda", "all-reduce on 2 ranks", 2};
  return std::max(cpu_exit_code, run_trial(on_gpus));
}

}  // namespace meshcomm::internal
