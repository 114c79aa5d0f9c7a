#pragma once

#include <sys/types.h>

#include <csignal>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

// How a process ended.
struct Exit {
  int code = 0;  // When `signal` is 0.
  int signal = 0;

  bool ok() const { return code == 0 && signal == 0; }
};

struct Pipe {
  FileDescriptor reader;
  FileDescriptor writer;
};
absl::StatusOr<Pipe> make_pipe();  // Both ends close on exec.

// Programs that cannot outlive this object, or this process, and nor can what they start.
//
// Each leads a session of its own, which is how its descendants are found. A guard process learns of each through a
// pipe, and kills them all when the pipe closes: that covers a SIGKILL of this process. A leader is not reaped until
// the end, so its number cannot pass to a stranger. Use it from the main thread.
class Sessions {
 public:
  // What is left empty is as in this process.
  struct Program {
    std::vector<std::string> command;    // Found as a shell would find it.
    std::vector<std::string> variables;  // "NAME=value", over this process's own.
    std::vector<int> cpus;
    FileDescriptor output = {};
    FileDescriptor errors = {};
  };

  // The programs start with `signal_mask`.
  static absl::StatusOr<std::unique_ptr<Sessions>> create(const sigset_t& signal_mask);
  Sessions(FileDescriptor guard_pipe, pid_t guard, const sigset_t& signal_mask)
      : guard_pipe_(std::move(guard_pipe)), guard_(guard), signal_mask_(signal_mask) {}
  ~Sessions();

  // NotFound if there is no such program, and FailedPrecondition if it cannot be executed.
  absl::StatusOr<pid_t> start(Program program);

  static std::optional<Exit> exit_of(pid_t leader);  // Nothing while it runs.
  void signal_all(int signal) const;
  bool any_alive() const;

 private:
  FileDescriptor guard_pipe_;
  pid_t guard_;
  sigset_t signal_mask_;
  std::vector<pid_t> leaders_;
};

}  // namespace meshcomm::internal
