#include "meshcomm/rendezvous/launcher.h"

#include <sys/socket.h>

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/core/settings.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/member.h"
#include "meshcomm/rendezvous/slurm_lists.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

// What a launcher calls things.
struct Dialect {
  const char* rank;
  const char* size;
  const char* local_size;
  const char* advice;  // For when a variable is missing.
};

constexpr Dialect kTorchrun = {
    "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE",
    "Set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or start the program with `meshcomm run`."};
constexpr Dialect kOpenMpi = {
    "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
    "Start the job with `mpirun -x MASTER_ADDR=HOST -x MASTER_PORT=PORT`, where HOST is rank 0's."};
constexpr Dialect kHydra = {
    "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS",
    "Start the job with `mpiexec -genv MASTER_ADDR HOST -genv MASTER_PORT PORT`, where HOST is rank 0's."};
// A batch script has SLURM_PROCID and SLURM_NTASKS even without srun, which is why the step's count is read.
constexpr Dialect kSlurm = {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE",
                            "Export MASTER_ADDR, which is rank 0's host, and MASTER_PORT before srun."};

bool is_set(const char* name) { return read_variable(name).has_value(); }
std::string text_of(const char* name) { return read_variable(name).value_or(""); }

absl::Status bad_value(const char* name, const std::string& advice) {
  return absl::InvalidArgumentError(absl::StrCat(name, " is \"", text_of(name), "\". ", advice));
}

absl::StatusOr<int> read_number(const char* name, int least, int most, const std::string& hint = "") {
  int value = 0;
  if (absl::SimpleAtoi(text_of(name), &value) && value >= least && value <= most) return value;
  return bad_value(name, absl::StrCat("Give a whole number from ", least, " to ", most, hint, "."));
}

absl::Status require_variables(std::initializer_list<const char*> required, const char* advice) {
  std::vector<std::string> missing;
  std::vector<std::string> present;
  for (const char* name : required) {
    (is_set(name) ? present : missing).push_back(is_set(name) ? absl::StrCat(name, "=", text_of(name)) : name);
  }
  if (missing.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(absl::StrJoin(missing, " and "), missing.size() == 1 ? " is" : " are",
                                                 " not set, but the environment has ", absl::StrJoin(present, ", "),
                                                 ". ", advice));
}

std::string as_size_is(const Dialect& dialect, const Launch& launch) {
  return absl::StrCat(", as ", dialect.size, " is ", launch.size);
}

absl::Status read_rank_and_size(const Dialect& dialect, Launch& launch) {
  MESHCOMM_RETURN_IF_ERROR(require_variables({dialect.rank, dialect.size}, kTorchrun.advice));
  MESHCOMM_ASSIGN_OR_RETURN(launch.size, read_number(dialect.size, 1, kMaxWorldSize));
  MESHCOMM_ASSIGN_OR_RETURN(launch.rank, read_number(dialect.rank, 0, launch.size - 1, as_size_is(dialect, launch)));
  // Batch scripts often export WORLD_SIZE, and leave the rank to the launcher.
  if (int size = 0; is_set("WORLD_SIZE") && (!absl::SimpleAtoi(text_of("WORLD_SIZE"), &size) || size != launch.size)) {
    return bad_value("WORLD_SIZE",
                     absl::StrCat("Unset it, or make it agree with ", dialect.size, "=", launch.size, "."));
  }
  return absl::OkStatus();
}

absl::Status read_local_size(const Dialect& dialect, Launch& launch) {
  if (!is_set(dialect.local_size)) return absl::OkStatus();
  MESHCOMM_ASSIGN_OR_RETURN(const int local_size,
                            read_number(dialect.local_size, 1, launch.size, as_size_is(dialect, launch)));
  launch.one_host = local_size == launch.size;
  return absl::OkStatus();
}

// Whichever of the two are set.
absl::Status read_master(Launch& launch) {
  if (is_set("MASTER_PORT")) {
    MESHCOMM_ASSIGN_OR_RETURN(launch.port, read_number("MASTER_PORT", 1, UINT16_MAX));
  }
  if (!is_set("MASTER_ADDR")) return absl::OkStatus();
  launch.host = text_of("MASTER_ADDR");
  if (tidy_host(launch.host)) return absl::OkStatus();
  return bad_value("MASTER_ADDR", "Give a host name or an IP address alone; the port goes in MASTER_PORT.");
}

absl::Status require_master(const Dialect& dialect, Launch& launch) {
  MESHCOMM_RETURN_IF_ERROR(
      require_variables({dialect.rank, dialect.size, "MASTER_ADDR", "MASTER_PORT"}, dialect.advice));
  return read_master(launch);
}

bool needs_no_address(const Launch& launch) {
  return launch.one_host && !launch.job.empty() && !is_set("MASTER_ADDR") && !is_set("MASTER_PORT");
}

absl::Status find_torchrun_meeting(const std::string& token, Launch& launch) {
  MESHCOMM_RETURN_IF_ERROR(require_master(kTorchrun, launch));
  launch.has_store = absl::EqualsIgnoreCase(text_of("TORCHELASTIC_USE_AGENT_STORE"), "True");
  launch.line = LauncherLine(text_of(LauncherLine::kVariable), token);
  return read_local_size(kTorchrun, launch);
}

absl::Status find_open_mpi_meeting(Launch& launch) {
  MESHCOMM_RETURN_IF_ERROR(read_local_size(kOpenMpi, launch));
  // Version 4's namespace has only 16 bits that vary, but its key is random.
  launch.job = text_of("PMIX_NAMESPACE") + text_of("OMPI_MCA_orte_precondition_transports");
  return needs_no_address(launch) ? absl::OkStatus() : require_master(kOpenMpi, launch);
}

// Hydra gives no job id, but each rank inherits a socket from one process, which lives as long as the job.
std::string hydra_proxy() {
  int socket = -1;
  ucred proxy = {};
  socklen_t size = sizeof(proxy);
  if (absl::SimpleAtoi(text_of("PMI_FD"), &socket)) getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &proxy, &size);
  return proxy.pid > 0 ? absl::StrCat("hydra ", proxy.pid, " in ", pid_namespace_id()) : "";
}

absl::Status find_hydra_meeting(Launch& launch) {
  MESHCOMM_RETURN_IF_ERROR(read_local_size(kHydra, launch));
  launch.job = hydra_proxy();
  if (needs_no_address(launch)) return absl::OkStatus();
  launch.job.clear();  // Each host has its own proxy.
  return require_master(kHydra, launch);
}

absl::StatusOr<std::string> first_slurm_host(const Launch& launch) {
  if (launch.one_host) return "localhost";
  MESHCOMM_RETURN_IF_ERROR(require_variables({kSlurm.size, "SLURM_STEP_NODELIST"}, kSlurm.advice));
  if (launch.rank == 0 && read_variable("SLURM_NODEID").value_or("0") != "0") {
    return bad_value("SLURM_NODEID", absl::StrCat("Rank 0 is not on the step's first node. ", kSlurm.advice));
  }
  std::string host = first_of_host_list(text_of("SLURM_STEP_NODELIST"));
  if (!tidy_host(host)) return bad_value("SLURM_STEP_NODELIST", "Expected a list such as node[01-04,07],other.");
  return host;
}

absl::StatusOr<int> slurm_port(const Launch& launch) {
  if (!is_set("SLURM_STEP_RESV_PORTS")) {
    MESHCOMM_RETURN_IF_ERROR(require_variables({kSlurm.size, "SLURM_JOB_ID"}, kSlurm.advice));
    return 20000 + hash_text(launch.job) % 9000;  // Below torchrun's port, and those that the kernel hands out.
  }
  const std::string ports = text_of("SLURM_STEP_RESV_PORTS");
  int port = 0;
  if (absl::SimpleAtoi(ports.substr(0, ports.find_first_of("-,")), &port) && port > 0 && port <= UINT16_MAX)
    return port;
  return bad_value("SLURM_STEP_RESV_PORTS", "Expected ports such as 12000-12003.");
}

absl::Status find_slurm_meeting(Launch& launch) {
  if (is_set(kSlurm.local_size)) {
    const std::optional<TaskCounts> counts = add_up_task_counts(text_of(kSlurm.local_size));
    if (!counts || counts->tasks != launch.size) {
      return bad_value(kSlurm.local_size, absl::StrCat("Expected counts such as 2(x3),1 that add up to ", launch.size,
                                                       as_size_is(kSlurm, launch), "."));
    }
    launch.one_host = counts->nodes == 1;
  }
  if (is_set("SLURM_JOB_ID")) launch.job = "slurm " + text_of("SLURM_JOB_ID") + "." + text_of("SLURM_STEP_ID");
  if (needs_no_address(launch)) return absl::OkStatus();
  MESHCOMM_RETURN_IF_ERROR(read_master(launch));
  if (launch.host.empty()) {
    MESHCOMM_ASSIGN_OR_RETURN(launch.host, first_slurm_host(launch));
  }
  if (launch.port == 0) {
    MESHCOMM_ASSIGN_OR_RETURN(launch.port, slurm_port(launch));
  }
  return absl::OkStatus();
}

// Launchers nest, and the outer one's variables stay set, so the likeliest to be innermost comes first.
const Dialect* innermost_dialect() {
  const auto is_spoken = [](const Dialect& dialect) { return is_set(dialect.rank) || is_set(dialect.size); };
  if (is_set(kTorchrun.rank)) return &kTorchrun;
  if (is_spoken(kOpenMpi)) return &kOpenMpi;
  // `srun --mpi=pmi2` sets PMI_RANK too, but not hydra's local size.
  if (is_spoken(kHydra) && (is_set(kHydra.local_size) || !is_set(kSlurm.size))) return &kHydra;
  if (is_set("PMI_PORT") && !is_set(kHydra.rank)) return &kHydra;
  if (is_set(kSlurm.size)) return &kSlurm;
  return is_set(kTorchrun.size) ? &kTorchrun : nullptr;
}

}  // namespace

absl::StatusOr<Launch> launch_from_env(const std::string& token) {
  const Dialect* const dialect = innermost_dialect();
  Launch launch;
  if (dialect == nullptr) return launch;
  if (dialect == &kHydra && is_set("PMI_PORT") && !is_set(kHydra.size)) {
    return absl::UnimplementedError(
        "this process was started by `mpiexec -pmi-port` (PMI_PORT is set), which does not say how many ranks there "
        "are. Leave that flag out, or give each process RANK=$PMI_ID, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.");
  }
  if (dialect != &kTorchrun && text_of(dialect->size) == "1" && !is_set("WORLD_SIZE")) return launch;
  MESHCOMM_RETURN_IF_ERROR(read_rank_and_size(*dialect, launch));
  if (launch.size == 1) return launch;
  MESHCOMM_RETURN_IF_ERROR(dialect == &kTorchrun  ? find_torchrun_meeting(token, launch)
                           : dialect == &kOpenMpi ? find_open_mpi_meeting(launch)
                           : dialect == &kHydra   ? find_hydra_meeting(launch)
                                                  : find_slurm_meeting(launch));
  return launch;
}

}  // namespace meshcomm::internal
