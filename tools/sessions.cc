#include "meshcomm/tools/sessions.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/cpu_mask.h"

namespace meshcomm::internal {
namespace {

bool write_number(const FileDescriptor& pipe, int number) { return write(pipe.get(), &number, sizeof(number)) > 0; }

std::optional<int> read_number(const FileDescriptor& pipe) {
  int number = 0;
  return TEMP_FAILURE_RETRY(read(pipe.get(), &number, sizeof(number))) > 0 ? std::optional(number) : std::nullopt;
}

bool is_running(const std::filesystem::path& process) {
  std::string stat;  // "PID (NAME) STATE ...", where NAME may hold anything.
  std::getline(std::ifstream(process / "stat"), stat, '\0');
  const size_t name_end = stat.rfind(')');
  return name_end != std::string::npos && stat.compare(name_end, 3, ") Z") != 0;
}

// Linux cannot signal a session, and wrappers such as `timeout` start process groups of their own inside one.
std::set<pid_t> live_groups(const std::vector<pid_t>& leaders) {
  std::set<pid_t> groups;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", error)) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &pid)) continue;
    if (std::find(leaders.begin(), leaders.end(), getsid(pid)) == leaders.end() || !is_running(entry.path())) continue;
    if (const pid_t group = getpgid(pid); group > 1) groups.insert(group);
  }
  return groups;
}

// Whether any of their processes was alive.
bool signal_sessions(const std::vector<pid_t>& leaders, int signal) {
  std::set<pid_t> groups = live_groups(leaders);
  const bool any_alive = !groups.empty();
  groups.insert(leaders.begin(), leaders.end());
  for (const pid_t group : groups) kill(-group, signal);
  return any_alive;
}

// Repeats, as a process may fork while it is being found; but one stuck in a driver is not waited for long.
void kill_sessions(const std::vector<pid_t>& leaders) {
  const absl::Time limit = absl::Now() + absl::Seconds(10);
  while (signal_sessions(leaders, SIGKILL) && absl::Now() < limit) absl::SleepFor(absl::Milliseconds(5));
}

[[noreturn]] void become_guard(const FileDescriptor& pipe) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  setsid();  // Out of reach of a kill aimed at the launcher's process group.
  prctl(PR_SET_NAME, "meshcomm-guard");
  std::vector<pid_t> leaders;
  while (const std::optional<int> leader = read_number(pipe)) leaders.push_back(*leader);
  kill_sessions(leaders);
  _exit(0);
}

absl::Status execution_error(const std::string& program, int error) {
  const std::string start = "cannot run \"" + program + "\": ";
  std::error_code ignored;
  const bool is_here = std::filesystem::exists(program, ignored);
  const bool is_path = absl::StrContains(program, "/");
  if (error == ENOENT && is_here && is_path) {
    return absl::FailedPreconditionError(start +
                                         "the interpreter that it names does not exist. Check its #! line, "
                                         "and that the line does not end in a carriage return.");
  }
  if (error == ENOENT || error == ENOTDIR) {
    return absl::NotFoundError(start + (is_path ? "there is no such file." : "it is not on PATH.") +
                               (is_here ? " Did you mean ./" + program + "?" : ""));
  }
  if (std::filesystem::is_directory(program, ignored))
    return absl::FailedPreconditionError(start + "it is a directory.");
  return absl::FailedPreconditionError(
      start + (error == EACCES ? "it is not executable" : std::generic_category().message(error)) + ".");
}

}  // namespace

absl::StatusOr<Pipe> make_pipe() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return resource_error("make a pipe");
  return Pipe{FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

absl::StatusOr<std::unique_ptr<Sessions>> Sessions::create(const sigset_t& signal_mask) {
  MESHCOMM_ASSIGN_OR_RETURN(Pipe pipe, make_pipe());
  const pid_t guard = fork();
  if (guard < 0) return resource_error("start a process");
  if (guard == 0) {
    close(pipe.writer.release());
    become_guard(pipe.reader);
  }
  return std::make_unique<Sessions>(std::move(pipe.writer), guard, signal_mask);
}

Sessions::~Sessions() {
  kill_sessions(leaders_);
  kill(guard_, SIGKILL);
  waitpid(guard_, nullptr, 0);
  for (const pid_t leader : leaders_) waitpid(leader, nullptr, WNOHANG);
}

absl::StatusOr<pid_t> Sessions::start(Program program) {
  std::vector<std::string>& command = program.command;
  std::vector<char*> arguments(command.size() + 1);
  std::transform(command.begin(), command.end(), arguments.begin(), [](std::string& word) { return word.data(); });
  MESHCOMM_ASSIGN_OR_RETURN(Pipe failure, make_pipe());  // Closed by a successful exec; else it carries the errno.
  const pid_t pid = fork();
  if (pid < 0) return resource_error("start a process");
  if (pid == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // In case the guard is killed too.
    for (std::string& variable : program.variables) putenv(variable.data());
    if (program.output.valid()) dup2(program.output.get(), STDOUT_FILENO);
    if (program.errors.valid()) dup2(program.errors.get(), STDERR_FILENO);
    sigprocmask(SIG_SETMASK, &signal_mask_, nullptr);
    const bool placed = program.cpus.empty() || allow_cpus(program.cpus);
    if (placed && write_number(guard_pipe_, getpid())) execvp(arguments[0], arguments.data());
    write_number(failure.writer, errno);
    _exit(127);
  }
  leaders_.push_back(pid);
  close(failure.writer.release());
  if (const std::optional<int> error = read_number(failure.reader)) return execution_error(command[0], *error);
  return pid;
}

std::optional<Exit> Sessions::exit_of(pid_t leader) {
  siginfo_t info = {};
  if (waitid(P_PID, leader, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) return std::nullopt;
  return info.si_code == CLD_EXITED ? Exit{.code = info.si_status} : Exit{.signal = info.si_status};
}

void Sessions::signal_all(int signal) const { signal_sessions(leaders_, signal); }

bool Sessions::any_alive() const { return !live_groups(leaders_).empty(); }

}  // namespace meshcomm::internal
