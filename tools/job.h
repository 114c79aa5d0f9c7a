// Runs this node's ranks of a job, and sees the job to its end.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "meshcomm/tools/job_result.h"

namespace meshcomm::internal {

inline constexpr int kMaxJobSize = 4096;  // On one node.

struct JobSpec {
  std::vector<std::string> command;                // The program and its arguments.
  int size = 1;                                    // How many ranks this node starts.
  absl::Duration report_time = absl::Seconds(1);   // From the first failure to SIGTERM.
  absl::Duration term_time = absl::Seconds(3);     // From that SIGTERM to SIGKILL.
  absl::Duration signal_time = absl::Seconds(30);  // From passing on a signal that ends jobs to SIGKILL.

  int node_count = 1;
  int node_rank = 0;
  std::string master_address = "127.0.0.1";
  int master_port = 0;  // 0 for a free one, which only a job on one node can use.

  int max_restarts = 0;
  std::function<void(const JobResult& failed, int restart)> on_restart = {};  // Restarts count from 1.
  bool tag_output = false;
  bool bind_to_cores = false;
};

// Returns when nothing that the ranks started is left, with the result of the last attempt on all nodes. Meanwhile it
// takes this process's signals and passes them on, so the caller must have only one thread. An error means that the
// nodes could not meet, or that the ranks could not be started: see Sessions::start.
absl::StatusOr<JobResult> run_job(const JobSpec& spec);

}  // namespace meshcomm::internal
