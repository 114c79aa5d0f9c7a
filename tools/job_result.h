// How a job ended, on one node or on all.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "meshcomm/tools/sessions.h"

namespace meshcomm::internal {

struct RankFailure {
  int rank;
  pid_t pid;
  Exit exit;
  std::string host_name;  // Empty in a job on one node.
};

struct JobResult {
  std::vector<RankFailure> failures;  // The ranks that failed before they were told to stop.
  // When each rank was first known to have left its world or ended, in nanoseconds of the wall clock.
  std::map<int, int64_t> dropped_at;
  int stopped_ranks = 0;     // Those that were told to stop, and did not go on to exit with 0.
  int signal = 0;            // The one that told this process to stop the job, if any.
  std::string interruption;  // Why the other nodes' results are missing, if they are.

  // Of the failures, that of the rank that dropped out first. There must be one.
  const RankFailure& first_failure() const;
  int exit_code() const;         // The first failure's code, or 128 + its signal; else 128 + `signal`; else 0 or 1.
  std::string describe() const;  // Why exit_code() is not 0.

  // The first three fields, which are what one node tells another.
  std::string encode() const;
  void add_encoded(std::string_view bytes);
};

std::string name_signal(int signal);  // "SIGINT"

}  // namespace meshcomm::internal
