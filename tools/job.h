// Runs the ranks of one job on this host, and sees it to its end.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "meshcomm/tools/sessions.h"

namespace meshcomm::internal {

inline constexpr int kMaxJobSize = 4096;

struct JobSpec {
  std::vector<std::string> command;  // The program and its arguments.
  int size = 1;
  absl::Duration report_time = absl::Seconds(1);   // From the first failure to SIGTERM.
  absl::Duration term_time = absl::Seconds(3);     // From that SIGTERM to SIGKILL.
  absl::Duration signal_time = absl::Seconds(30);  // From passing on a signal that ends jobs to SIGKILL.
};

struct RankFailure {
  int rank;
  pid_t pid;
  Exit exit;
};

struct JobResult {
  // The ranks that failed before the job was told to stop, in the order in which they dropped out of their world.
  std::vector<RankFailure> failures;
  int stopped_ranks = 0;  // Those that were still running then, and did not go on to exit with 0.
  int signal = 0;         // The one that told this process to stop the job, if any.

  int exit_code() const;         // The first failure's code, or 128 + its signal; else 128 + `signal`; else 0.
  std::string describe() const;  // Why exit_code() is not 0.
};

// Returns when nothing that the ranks started is left. Meanwhile it takes this process's signals and passes them on,
// so the caller must have only one thread. An error means that the ranks could not be started: see Sessions::start.
absl::StatusOr<JobResult> run_job(const JobSpec& spec);

}  // namespace meshcomm::internal
