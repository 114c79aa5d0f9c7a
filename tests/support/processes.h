// Real processes for tests, always under a deadline.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace meshcomm::test {

inline constexpr absl::Duration kProcessDeadline = absl::Seconds(120);

struct Outcome {
  int exit_code = 0;   // When `signal` is 0.
  int signal = 0;      // The one that ended it; SIGKILL if it outlived the deadline.
  std::string output;  // Standard output and standard error together.

  bool ok() const { return exit_code == 0 && signal == 0; }
};

// Forks `count` processes and calls `body` in each with its index. One that throws prints why and exits with 1.
// A process that has stopped itself is killed once all the others have ended.
std::vector<Outcome> run_processes(int count, const std::function<void(int)>& body,
                                   absl::Duration deadline = kProcessDeadline);

// Runs a program, with each of `environment` ("NAME=value") added to this process's.
Outcome run_program(const std::vector<std::string>& command, const std::vector<std::string>& environment = {},
                    absl::Duration deadline = kProcessDeadline);

// Fails the test case, with the output of each process that failed, unless all are OK.
void require_all_ok(const std::vector<Outcome>& outcomes);

}  // namespace meshcomm::test
