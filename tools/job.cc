#include "meshcomm/tools/job.h"

#include <sys/signalfd.h>

#include <algorithm>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/settings.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/launcher.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

constexpr absl::Duration kLeftoverPoll = absl::Milliseconds(10);  // A rank's descendants send us no SIGCHLD.

std::string name_signal(int signal) {
  const char* const name = sigabbrev_np(signal);
  return name == nullptr ? absl::StrCat("signal ", signal) : absl::StrCat("SIG", name);
}

std::string describe_exit(const Exit& exit) {
  return exit.signal == 0 ? absl::StrCat("exited with code ", exit.code) : "was killed by " + name_signal(exit.signal);
}

std::string count_ranks(size_t count) { return absl::StrCat(count, count == 1 ? " rank" : " ranks"); }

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

// What torchrun gives a worker, for one node and no restarts.
std::vector<std::string> torchrun_variables(int rank, int size, int port, const std::string& run_id) {
  std::vector<std::string> variables = {"MASTER_ADDR=127.0.0.1",
                                        absl::StrCat("MASTER_PORT=", port),
                                        "GROUP_RANK=0",
                                        "GROUP_WORLD_SIZE=1",
                                        "ROLE_NAME=default",
                                        "TORCHELASTIC_RUN_ID=" + run_id,
                                        "TORCHELASTIC_RESTART_COUNT=0",
                                        "TORCHELASTIC_MAX_RESTARTS=0",
                                        "TORCHELASTIC_USE_AGENT_STORE=False"};
  for (const char* scope : {"", "LOCAL_", "ROLE_"}) {
    variables.push_back(absl::StrCat(scope, "RANK=", rank));
    variables.push_back(absl::StrCat(scope, "WORLD_SIZE=", size));
  }
  if (size > 1 && !read_variable("OMP_NUM_THREADS")) variables.emplace_back("OMP_NUM_THREADS=1");
  return variables;
}

class Supervisor {
 public:
  Supervisor(const JobSpec& spec, std::unique_ptr<Sessions> sessions, FileDescriptor signals)
      : spec_(spec), signals_(std::move(signals)), sessions_(std::move(sessions)) {}

  absl::Status start() {
    port_ = hold_port(Endpoint::loopback(0));
    if (!port_.valid()) return resource_error("reserve a port on 127.0.0.1");
    MESHCOMM_ASSIGN_OR_RETURN(const std::string run_id, random_secret());
    MESHCOMM_ASSIGN_OR_RETURN(const std::string fresh_token, random_secret());
    // The user's own token is kept: the ranks may need it to join another job's world.
    const std::string token = read_variable("MESHCOMM_TOKEN").value_or(fresh_token);

    const std::string socket_name = "meshcomm-run-" + run_id;
    const Endpoint endpoint = Endpoint::abstract(socket_name);
    line_ = LauncherLine(socket_name, token);
    reports_ = open_socket(endpoint, SOCK_DGRAM);
    if (!reports_.valid() || bind(reports_.get(), endpoint.data(), endpoint.size()) != 0) {
      return resource_error("open a socket for the ranks' reports");
    }

    for (int rank = 0; rank < spec_.size; ++rank) {
      std::vector<std::string> variables =
          torchrun_variables(rank, spec_.size, Endpoint::near_end(port_).port(), run_id);
      variables.push_back("MESHCOMM_TOKEN=" + token);
      variables.push_back(absl::StrCat(LauncherLine::kVariable, "=", socket_name));
      MESHCOMM_ASSIGN_OR_RETURN(const pid_t pid, sessions_->start(spec_.command, std::move(variables)));
      ranks_.push_back({pid});
    }
    return absl::OkStatus();
  }

  JobResult supervise() {
    while (true) {
      take_reports();
      take_signals();
      const bool ranks_ended = std::all_of(ranks_.begin(), ranks_.end(), [](const Rank& rank) { return rank.exit; });
      const absl::Time now = absl::Now();
      if (now >= kill_time_ || (ranks_ended && !sessions_->any_alive())) return result();
      if (!stopping_ && (ranks_ended || now >= term_time_)) stop(SIGTERM, spec_.term_time);

      pollfd sources[] = {{signals_.get(), POLLIN}, {reports_.get(), POLLIN}};
      poll_until(absl::MakeSpan(sources), ranks_ended ? now + kLeftoverPoll : stopping_ ? kill_time_ : term_time_);
    }
  }

 private:
  struct Rank {
    pid_t pid;
    std::optional<Exit> exit = {};
    bool failed = false;     // By itself, before the job was told to stop.
    int64_t dropped_at = 0;  // Its place among those that have left their world or ended; 0 until then.
  };

  void mark_dropped(Rank& rank) {
    if (rank.dropped_at == 0) rank.dropped_at = ++drop_count_;
  }

  void take_reports() {
    char datagram[8192];
    for (ssize_t size = 0; (size = recv(reports_.get(), datagram, sizeof(datagram), 0)) >= 0;) {
      const std::optional<LauncherLine::Report> report = line_.parse({datagram, static_cast<size_t>(size)});
      if (!report || report->rank >= spec_.size) continue;
      Rank& rank = ranks_[report->rank];
      if (report->standing == Standing::out) mark_dropped(rank);
      if (report->standing == Standing::in && !rank.exit) rank.dropped_at = 0;
    }
  }

  void take_exit(Rank& rank) {
    if (rank.exit) return;
    rank.exit = Sessions::exit_of(rank.pid);
    if (!rank.exit) return;
    take_reports();  // All that came before this exit.
    mark_dropped(rank);
    rank.failed = !stopping_ && !rank.exit->ok();
    if (rank.failed) term_time_ = std::min(term_time_, absl::Now() + spec_.report_time);
  }

  void take_signals() {
    signalfd_siginfo info;
    while (read(signals_.get(), &info, sizeof(info)) > 0) {
      const int signal = info.ssi_signo;
      if (signal == SIGCHLD) {
        // Exits that come together give one signal, which names the earliest.
        for (Rank& rank : ranks_) {
          if (rank.pid == static_cast<pid_t>(info.ssi_pid)) take_exit(rank);
        }
        for (Rank& rank : ranks_) take_exit(rank);
      } else if (signal == SIGUSR1 || signal == SIGUSR2) {
        sessions_->signal_all(signal);
      } else if (signal == SIGTSTP) {
        sessions_->signal_all(SIGSTOP);  // SIGTSTP does nothing to a session that has no terminal.
        raise(SIGSTOP);
        sessions_->signal_all(SIGCONT);
      } else if (signal == SIGINT && received_signal_ == SIGINT &&
                 absl::Now() > received_at_ + absl::Milliseconds(100)) {
        kill_time_ = absl::Now();  // A second Ctrl-C, and not one signal that a wrapper has sent twice.
      } else {
        received_signal_ = signal;
        received_at_ = absl::Now();
        stop(signal, spec_.signal_time);
      }
    }
  }

  void stop(int signal, absl::Duration time_to_kill) {
    stopping_ = true;
    kill_time_ = std::min(kill_time_, absl::Now() + time_to_kill);
    sessions_->signal_all(signal);
    sessions_->signal_all(SIGCONT);  // A stopped process acts on no signal but SIGKILL.
  }

  JobResult result() const {
    JobResult result = {.signal = received_signal_};
    for (int index = 0; index < spec_.size; ++index) {
      const Rank& rank = ranks_[index];
      const Exit exit = rank.exit.value_or(Exit{.signal = SIGKILL});
      if (rank.failed) result.failures.push_back({index, rank.pid, exit});
      if (!rank.failed && !exit.ok()) ++result.stopped_ranks;
    }
    std::sort(result.failures.begin(), result.failures.end(), [&](const RankFailure& left, const RankFailure& right) {
      return ranks_[left.rank].dropped_at < ranks_[right.rank].dropped_at;
    });
    return result;
  }

  const JobSpec& spec_;
  FileDescriptor signals_;
  FileDescriptor port_;
  FileDescriptor reports_;
  LauncherLine line_;
  std::unique_ptr<Sessions> sessions_;  // Its end kills what is left, while the port is still held.
  std::vector<Rank> ranks_;
  int64_t drop_count_ = 0;
  bool stopping_ = false;
  int received_signal_ = 0;
  absl::Time received_at_;
  absl::Time term_time_ = absl::InfiniteFuture();
  absl::Time kill_time_ = absl::InfiniteFuture();
};

}  // namespace

int JobResult::exit_code() const {
  if (failures.empty()) return stopped_ranks == 0 ? 0 : 128 + signal;
  const Exit& exit = failures.front().exit;
  return exit.signal == 0 ? exit.code : 128 + exit.signal;
}

std::string JobResult::describe() const {
  if (failures.empty())
    return absl::StrCat("got ", name_signal(signal), ", and stopped ", count_ranks(stopped_ranks), ".");
  const RankFailure& first = failures.front();
  std::string text =
      absl::StrCat("rank ", first.rank, " (pid ", first.pid, ") failed first: it ", describe_exit(first.exit), ".");
  if (failures.size() > 1) absl::StrAppend(&text, " ", count_ranks(failures.size() - 1), " failed after it.");
  if (stopped_ranks > 0) absl::StrAppend(&text, " Stopped ", count_ranks(stopped_ranks), ".");
  return text;
}

absl::StatusOr<JobResult> run_job(const JobSpec& spec) {
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exits would leave no trace.
  const sigset_t taken = signals_to_take();
  sigset_t original;
  sigprocmask(SIG_BLOCK, &taken, &original);
  const absl::Cleanup restore = [&] { sigprocmask(SIG_SETMASK, &original, nullptr); };
  FileDescriptor signals(signalfd(-1, &taken, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!signals.valid()) return resource_error("watch for signals");

  MESHCOMM_ASSIGN_OR_RETURN(std::unique_ptr<Sessions> sessions, Sessions::create(original));
  Supervisor supervisor(spec, std::move(sessions), std::move(signals));
  MESHCOMM_RETURN_IF_ERROR(supervisor.start());
  return supervisor.supervise();
}

}  // namespace meshcomm::internal
