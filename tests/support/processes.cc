#include "tests/support/processes.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <optional>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/core/file_descriptor.h"
#include "tests/support/catch.h"
#include "tests/support/checks.h"

namespace meshcomm::test {
namespace {

struct Child {
  pid_t pid;
  internal::FileDescriptor output;
  bool stopped = false;
  std::optional<int> wait_status = {};
};

[[noreturn]] void become_child(int output, const std::function<void()>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Catch2's handlers would report a child's crash as the end of the whole run.
  for (const int signal : {SIGINT, SIGILL, SIGFPE, SIGSEGV, SIGTERM, SIGABRT}) std::signal(signal, SIG_DFL);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  int exit_code = 0;
  try {
    body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    exit_code = 1;
  }
  std::fflush(nullptr);
  _exit(exit_code);
}

// Whether any child is still running.
bool poll_children(std::vector<Child>& children) {
  bool running = false;
  for (Child& child : children) {
    int status = 0;
    if (!child.wait_status && waitpid(child.pid, &status, WNOHANG | WUNTRACED | WCONTINUED) == child.pid) {
      child.stopped = WIFSTOPPED(status);
      if (WIFEXITED(status) || WIFSIGNALED(status)) child.wait_status = status;
    }
    running |= !child.wait_status && !child.stopped;
  }
  return running;
}

Outcome reap(const Child& child) {
  Outcome outcome;
  int status = child.wait_status.value_or(0);
  if (!child.wait_status) {
    kill(child.pid, SIGKILL);
    waitpid(child.pid, &status, 0);
  }
  outcome.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
  outcome.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  outcome.output.resize(lseek(child.output.get(), 0, SEEK_END));
  EXPECT(pread(child.output.get(), outcome.output.data(), outcome.output.size(), 0) >= 0);
  if (!child.wait_status && !child.stopped) outcome.output += "(still running at the test's deadline)\n";
  return outcome;
}

}  // namespace

std::vector<Outcome> run_processes(int count, const std::function<void(int)>& body, absl::Duration deadline) {
  std::fflush(nullptr);
  std::vector<Child> children;
  for (int index = 0; index < count; ++index) {
    internal::FileDescriptor output(memfd_create("test output", MFD_CLOEXEC));
    const pid_t pid = fork();
    EXPECT(pid >= 0 && output.valid());
    if (pid == 0) become_child(output.get(), [&] { body(index); });
    children.push_back({pid, std::move(output)});
  }
  const absl::Time end = absl::Now() + deadline;
  while (poll_children(children) && absl::Now() < end) absl::SleepFor(absl::Milliseconds(2));

  std::vector<Outcome> outcomes;
  outcomes.reserve(count);
  for (const Child& child : children) outcomes.push_back(reap(child));
  return outcomes;
}

Outcome run_program(const std::vector<std::string>& command, const std::vector<std::string>& environment,
                    absl::Duration deadline) {
  const auto execute = [&](int) {
    for (const std::string& variable : environment) putenv(const_cast<char*>(variable.c_str()));
    std::vector<char*> arguments;
    arguments.reserve(command.size() + 1);
    for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
    arguments.push_back(nullptr);
    execvp(arguments[0], arguments.data());
    throw std::runtime_error("could not run " + command[0]);
  };
  return run_processes(1, execute, deadline)[0];
}

void require_all_ok(const std::vector<Outcome>& outcomes) {
  std::string failures;
  for (size_t index = 0; index < outcomes.size(); ++index) {
    const Outcome& outcome = outcomes[index];
    if (outcome.ok()) continue;
    absl::StrAppend(&failures, "rank ", index, " of ", outcomes.size(), ", exit code ", outcome.exit_code, ", signal ",
                    outcome.signal, ":\n", outcome.output, "\n");
  }
  INFO(failures);
  const bool all_ok = failures.empty();
  REQUIRE(all_ok);
}

}  // namespace meshcomm::test
