#include "meshcomm/tools/job.h"

#include <sys/signalfd.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/settings.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/cpu_mask.h"
#include "meshcomm/rendezvous/launcher.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/tools/core_binding.h"
#include "meshcomm/tools/nodes.h"
#include "meshcomm/tools/tagged_output.h"

namespace meshcomm::internal {
namespace {

constexpr absl::Duration kLeftoverPoll = absl::Milliseconds(10);  // A rank's descendants send us no SIGCHLD.

// One that this process was told to ignore, as by nohup, stays ignored.
sigset_t signals_to_take() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP}) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  return signals;
}

// What torchrun gives a worker.
std::vector<std::string> torchrun_variables(const JobSpec& spec, const Nodes::Seating& seating, int restarts,
                                            int local_rank) {
  std::vector<std::string> variables = {"MASTER_ADDR=" + spec.master_address,
                                        absl::StrCat("MASTER_PORT=", spec.master_port),
                                        absl::StrCat("LOCAL_RANK=", local_rank),
                                        absl::StrCat("LOCAL_WORLD_SIZE=", spec.size),
                                        absl::StrCat("GROUP_RANK=", spec.node_rank),
                                        absl::StrCat("GROUP_WORLD_SIZE=", spec.node_count),
                                        "ROLE_NAME=default",
                                        "TORCHELASTIC_RUN_ID=" + seating.run_id,
                                        absl::StrCat("TORCHELASTIC_RESTART_COUNT=", restarts),
                                        absl::StrCat("TORCHELASTIC_MAX_RESTARTS=", spec.max_restarts),
                                        "TORCHELASTIC_USE_AGENT_STORE=False"};
  for (const char* scope : {"", "ROLE_"}) {
    variables.push_back(absl::StrCat(scope, "RANK=", seating.first_rank + local_rank));
    variables.push_back(absl::StrCat(scope, "WORLD_SIZE=", seating.world_size));
  }
  if (spec.size > 1 && !read_variable("OMP_NUM_THREADS")) variables.emplace_back("OMP_NUM_THREADS=1");
  return variables;
}

// One start of this node's ranks, until the job has ended on all nodes.
class Attempt {
 public:
  Attempt(const JobSpec& spec, Nodes& nodes, const FileDescriptor& signals)
      : spec_(spec), nodes_(nodes), signals_(signals) {}

  absl::Status start(int restarts, const sigset_t& signal_mask) {
    nodes_.begin_attempt();
    MESHCOMM_ASSIGN_OR_RETURN(sessions_, Sessions::create(signal_mask));
    // The user's own token is kept: the ranks may need it to join another job's world.
    const std::string token = read_variable("MESHCOMM_TOKEN").value_or(nodes_.seating().token);
    MESHCOMM_ASSIGN_OR_RETURN(const std::string socket_name, open_line(token));
    const std::vector<Cpus> cpus =
        spec_.bind_to_cores ? deal_cores(allowed_cpus(), spec_.size) : std::vector<Cpus>(spec_.size);

    for (int local_rank = 0; local_rank < spec_.size; ++local_rank) {
      const int rank = nodes_.seating().first_rank + local_rank;
      Sessions::Program program = {spec_.command, torchrun_variables(spec_, nodes_.seating(), restarts, local_rank),
                                   cpus[local_rank]};
      program.variables.push_back("MESHCOMM_TOKEN=" + token);
      program.variables.push_back(absl::StrCat(LauncherLine::kVariable, "=", socket_name));
      if (spec_.tag_output) {
        MESHCOMM_ASSIGN_OR_RETURN(program.output, output_.add(rank, STDOUT_FILENO));
        MESHCOMM_ASSIGN_OR_RETURN(program.errors, output_.add(rank, STDERR_FILENO));
      }
      MESHCOMM_ASSIGN_OR_RETURN(const pid_t pid, sessions_->start(std::move(program)));
      ranks_.push_back({rank, pid});
    }
    return output_.start();
  }

  JobResult finish() {
    supervise();
    sessions_.reset();
    for (const Rank& rank : ranks_) {
      if (!rank.failed && !(rank.exit && rank.exit->ok())) ++result_.stopped_ranks;
    }
    return result_.signal == 0 ? await_verdict() : result_;
  }

 private:
  struct Rank {
    int number;
    pid_t pid;
    std::optional<Exit> exit = {};
    bool failed = false;  // By itself, before it was told to stop.
  };

  // Gives the name of the socket to which ranks report.
  absl::StatusOr<std::string> open_line(const std::string& token) {
    MESHCOMM_ASSIGN_OR_RETURN(std::string name, random_secret());
    name.insert(0, "meshcomm-run-");
    const Endpoint endpoint = Endpoint::abstract(name);
    line_ = LauncherLine(name, token);
    reports_ = open_socket(endpoint, SOCK_DGRAM);
    if (!reports_.valid() || bind(reports_.get(), endpoint.data(), endpoint.size()) != 0) {
      return resource_error("open a socket for the ranks' reports");
    }
    return name;
  }

  void supervise() {
    while (true) {
      take_reports();
      take_signals();
      const bool ranks_ended = std::all_of(ranks_.begin(), ranks_.end(), [](const Rank& rank) { return rank.exit; });
      const absl::Time now = absl::Now();
      if (const Nodes::News& news = nodes_.news(); news.alarm || !news.loss.empty()) {
        term_time_ = std::min(term_time_, now + spec_.report_time);
      }
      if (now >= kill_time_ || (ranks_ended && !sessions_->any_alive())) return;
      if (!stopping_ && (ranks_ended || now >= term_time_)) stop(SIGTERM, spec_.term_time);
      sleep_until(ranks_ended ? now + kLeftoverPoll : stopping_ ? kill_time_ : term_time_);
    }
  }

  JobResult await_verdict() {
    reports_ = FileDescriptor();
    nodes_.report(result_);
    while (true) {
      const Nodes::News& news = nodes_.news();
      if (news.verdict) return *news.verdict;
      take_signals();
      result_.interruption =
          result_.signal == 0 ? news.loss : "got " + name_signal(result_.signal) + " while waiting for other nodes.";
      if (!result_.interruption.empty()) return result_;
      sleep_until(absl::InfiniteFuture());
    }
  }

  void sleep_until(absl::Time deadline) {
    pollfd sources[] = {{signals_.get(), POLLIN}, {reports_.get(), POLLIN}, {nodes_.doorbell(), POLLIN}};
    poll_until(absl::MakeSpan(sources), deadline);
  }

  // Within a node the order of arrival decides, even if the clock is set back.
  void mark_dropped(int rank, int64_t time) {
    last_drop_ = std::max(last_drop_ + 1, time);
    result_.dropped_at.try_emplace(rank, last_drop_);
  }

  bool has_exited(int rank) const {
    const size_t index = rank - nodes_.seating().first_rank;
    return index < ranks_.size() && ranks_[index].exit;
  }

  void take_reports() {
    char datagram[8192];
    for (ssize_t size = 0; (size = recv(reports_.get(), datagram, sizeof(datagram), 0)) >= 0;) {
      const std::optional<LauncherLine::Report> report = line_.parse({datagram, static_cast<size_t>(size)});
      if (!report || report->rank >= nodes_.seating().world_size) continue;
      if (report->standing == Standing::out) mark_dropped(report->rank, report->time);
      if (report->standing == Standing::in) forget_earlier_world(report->rank);
    }
  }

  // Ranks on other nodes do not tell this launcher that they are back, but `rank` could not be without them.
  void forget_earlier_world(int rank) {
    std::map<int, int64_t>& dropped = result_.dropped_at;
    if (!has_exited(rank)) dropped.erase(rank);
    dropped.erase(dropped.begin(), dropped.lower_bound(ranks_.front().number));
    dropped.erase(dropped.upper_bound(ranks_.back().number), dropped.end());
  }

  void take_exit(Rank& rank) {
    if (rank.exit) return;
    const std::optional<Exit> exit = Sessions::exit_of(rank.pid);
    if (!exit) return;
    take_reports();  // All that came before this exit.
    rank.exit = exit;
    mark_dropped(rank.number, LauncherLine::now());
    rank.failed = !stopping_ && !exit->ok();
    if (!rank.failed) return;
    if (result_.failures.empty()) nodes_.raise_alarm();
    result_.failures.push_back({rank.number, rank.pid, *exit, spec_.node_count > 1 ? nodes_.host_name() : ""});
    term_time_ = std::min(term_time_, absl::Now() + spec_.report_time);
  }

  void take_signals() {
    signalfd_siginfo info;
    while (read(signals_.get(), &info, sizeof(info)) > 0) {
      const int signal = info.ssi_signo;
      if (signal == SIGCHLD) {
        if (sessions_) take_exits(info.ssi_pid);
      } else if (signal == SIGUSR1 || signal == SIGUSR2) {
        signal_ranks(signal);
      } else if (signal == SIGTSTP) {
        signal_ranks(SIGSTOP);  // SIGTSTP does nothing to a session that has no terminal.
        raise(SIGSTOP);
        signal_ranks(SIGCONT);
      } else if (signal == SIGINT && result_.signal == SIGINT && absl::Now() > received_at_ + absl::Milliseconds(100)) {
        kill_time_ = absl::Now();  // A second Ctrl-C, and not one signal that a wrapper has sent twice.
      } else {
        result_.signal = signal;
        received_at_ = absl::Now();
        stop(signal, spec_.signal_time);
      }
    }
  }

  // Exits that come together give one signal, which names the earliest.
  void take_exits(pid_t earliest) {
    for (Rank& rank : ranks_) {
      if (rank.pid == earliest) take_exit(rank);
    }
    for (Rank& rank : ranks_) take_exit(rank);
  }

  void signal_ranks(int signal) {
    if (sessions_) sessions_->signal_all(signal);
  }

  void stop(int signal, absl::Duration time_to_kill) {
    stopping_ = true;
    kill_time_ = std::min(kill_time_, absl::Now() + time_to_kill);
    signal_ranks(signal);
    signal_ranks(SIGCONT);  // A stopped process acts on no signal but SIGKILL.
  }

  const JobSpec& spec_;
  Nodes& nodes_;
  const FileDescriptor& signals_;
  FileDescriptor reports_;
  LauncherLine line_;
  TaggedOutput output_;
  std::unique_ptr<Sessions> sessions_;  // Its end kills what is left.
  std::vector<Rank> ranks_;
  JobResult result_;  // This node's.
  int64_t last_drop_ = 0;
  bool stopping_ = false;
  absl::Time received_at_;
  absl::Time term_time_ = absl::InfiniteFuture();
  absl::Time kill_time_ = absl::InfiniteFuture();
};

absl::StatusOr<JobResult> run_attempts(const JobSpec& spec, Nodes& nodes) {
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exits would leave no trace.
  const sigset_t taken = signals_to_take();
  sigset_t original;
  pthread_sigmask(SIG_BLOCK, &taken, &original);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &original, nullptr); };
  const FileDescriptor signals(signalfd(-1, &taken, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!signals.valid()) return resource_error("watch for signals");

  const auto run_once = [&](int restarts) -> absl::StatusOr<JobResult> {
    Attempt attempt(spec, nodes, signals);
    MESHCOMM_RETURN_IF_ERROR(attempt.start(restarts, original));
    return attempt.finish();
  };
  for (int restarts = 0;; ++restarts) {
    MESHCOMM_ASSIGN_OR_RETURN(JobResult result, run_once(restarts));
    const bool can_restart = restarts < spec.max_restarts && result.signal == 0 && result.interruption.empty();
    if (result.failures.empty() || !can_restart) return result;
    if (spec.on_restart) spec.on_restart(result, restarts + 1);
  }
}

}  // namespace

absl::StatusOr<JobResult> run_job(const JobSpec& spec) {
  JobSpec with_port = spec;
  FileDescriptor held_port;
  if (spec.master_port == 0) {
    const std::optional<Endpoint> given = Endpoint::numeric(spec.master_address, 0);
    const Endpoint loopback = given && given->is_loopback() ? *given : Endpoint::loopback(0);
    held_port = hold_port(loopback);
    if (!held_port.valid()) return resource_error("reserve a port on " + loopback.address());
    with_port.master_port = Endpoint::near_end(held_port).port();
  }
  MESHCOMM_ASSIGN_OR_RETURN(const std::unique_ptr<Nodes> nodes, Nodes::meet(with_port));
  absl::StatusOr<JobResult> result = run_attempts(with_port, *nodes);
  if (!result.ok()) nodes->leave(std::string(result.status().message()));
  if (result.ok() && result->signal != 0) nodes->leave("it got " + name_signal(result->signal) + ".");
  return result;
}

}  // namespace meshcomm::internal
