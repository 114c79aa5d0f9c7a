#include "meshcomm/rendezvous/launcher.h"

#include <chrono>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "meshcomm/core/settings.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {
namespace {

// A launcher that names ranks in variables of its own.
struct OtherLauncher {
  const char* name;
  const char* rank;
  const char* size;
};

// Launchers nest, and the outer one's variables stay set, so the likeliest to be innermost comes first. A batch script
// has SLURM_NTASKS even without srun, which is why the step's count is read.
constexpr OtherLauncher kOtherLaunchers[] = {
    {"Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"MPICH's mpiexec", "PMI_RANK", "PMI_SIZE"},
    {"Slurm's srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
};

absl::StatusOr<int> read_number(const char* name, int least, int most, const std::string& hint = "") {
  const std::string text = read_variable(name).value_or("");
  int value = 0;
  if (absl::SimpleAtoi(text, &value) && value >= least && value <= most) return value;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is \"", text, "\". Give a whole number from ", least, " to ", most, hint, "."));
}

absl::Status require_variables(std::initializer_list<const char*> required) {
  std::vector<std::string> missing;
  std::vector<std::string> present;
  for (const char* name : required) {
    const std::optional<std::string> value = read_variable(name);
    (value ? present : missing).push_back(value ? absl::StrCat(name, "=", *value) : name);
  }
  if (missing.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      absl::StrJoin(missing, " and "), missing.size() == 1 ? " is" : " are", " not set, but the environment has ",
      absl::StrJoin(present, ", "),
      ". Set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or start the program with `meshcomm run`."));
}

absl::StatusOr<Launch> launch_from_rank_variables(const std::string& token) {
  Launch launch;
  MESHCOMM_RETURN_IF_ERROR(require_variables({"RANK", "WORLD_SIZE"}));
  MESHCOMM_ASSIGN_OR_RETURN(launch.size, read_number("WORLD_SIZE", 1, kMaxWorldSize));
  MESHCOMM_ASSIGN_OR_RETURN(launch.rank,
                            read_number("RANK", 0, launch.size - 1, absl::StrCat(", as WORLD_SIZE is ", launch.size)));
  if (launch.size == 1) return launch;

  if (absl::EqualsIgnoreCase(read_variable("TORCHELASTIC_USE_AGENT_STORE").value_or(""), "True")) {
    return absl::UnimplementedError(
        "TORCHELASTIC_USE_AGENT_STORE is True: torchrun's own store holds MASTER_PORT, and meshcomm cannot join "
        "through it. Run `TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun` with --standalone or --rdzv-backend c10d, or "
        "use `meshcomm run`.");
  }
  MESHCOMM_RETURN_IF_ERROR(require_variables({"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}));
  launch.host = read_variable("MASTER_ADDR").value_or("");
  MESHCOMM_ASSIGN_OR_RETURN(launch.port, read_number("MASTER_PORT", 1, 65535));
  if (read_variable("LOCAL_WORLD_SIZE")) {
    MESHCOMM_ASSIGN_OR_RETURN(const int local_size, read_number("LOCAL_WORLD_SIZE", 1, launch.size,
                                                                absl::StrCat(", as WORLD_SIZE is ", launch.size)));
    launch.one_host = local_size == launch.size;
  }
  launch.line = LauncherLine(read_variable(LauncherLine::kVariable).value_or(""), token);
  return launch;
}

}  // namespace

absl::StatusOr<Launch> launch_from_env(const std::string& token) {
  if (read_variable("RANK") || read_variable("WORLD_SIZE")) return launch_from_rank_variables(token);
  for (const OtherLauncher& launcher : kOtherLaunchers) {
    const std::optional<std::string> size = read_variable(launcher.size);
    if (!size) continue;
    if (*size == "1") return Launch{};
    return absl::UnimplementedError(
        absl::StrCat("this process was started by ", launcher.name, " (", launcher.size, " is ", *size,
                     "), whose variables meshcomm does not read. Give each process RANK=$", launcher.rank,
                     ", WORLD_SIZE=$", launcher.size, ", MASTER_ADDR and MASTER_PORT, or use `meshcomm run`."));
  }
  if (read_variable("PMI_PORT")) {
    return absl::UnimplementedError(
        "this process was started by `mpiexec -pmi-port` (PMI_PORT is set), which does not say how many ranks there "
        "are. Give each process RANK=$PMI_ID, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or use `meshcomm run`.");
  }
  return Launch{};
}

// Not absl::Now(), which each process estimates for itself.
int64_t LauncherLine::now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void LauncherLine::tell(Standing standing, int rank) const {
  if (socket_name_.empty()) return;
  const Endpoint launcher = Endpoint::abstract(socket_name_);
  const FileDescriptor socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const timeval patience = absl::ToTimeval(absl::Milliseconds(200));
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  const std::string report =
      Encoder().text(token_).number(static_cast<int>(standing)).number(rank).number(now()).take();
  sendto(socket.get(), report.data(), report.size(), MSG_NOSIGNAL, launcher.data(), launcher.size());
}

std::optional<LauncherLine::Report> LauncherLine::parse(std::string_view datagram) const {
  Decoder fields(datagram);
  const bool has_token = same_secret(fields.text(), token_);
  Report report = {static_cast<Standing>(fields.number(1)), static_cast<int>(fields.number())};
  if (!has_token || !fields.ok()) return std::nullopt;
  report.time = fields.number(INT64_MAX / 2);  // 0 from a program that was built with an older library.
  return report;
}

}  // namespace meshcomm::internal
