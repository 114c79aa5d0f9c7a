// What a rank learns from its launcher's variables.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "meshcomm/rendezvous/launcher_line.h"

namespace meshcomm::internal {

inline constexpr int kMaxWorldSize = 65536;

// This process's place in a job, and where the job's ranks meet. A world of one needs only the first two fields.
struct Launch {
  int rank = 0;
  int size = 1;
  std::string host;  // Rank 0's. Empty if the ranks meet at an abstract Unix socket that is named after `job`.
  int port = 0;
  bool one_host = false;   // The launcher says that all ranks are on this host.
  bool has_store = false;  // What listens at the port is torchrun's store, and not rank 0.
  std::string job;         // Ranks that differ in it do not join each other.
  LauncherLine line;
};

// From the variables of the innermost launcher; a world of one if there is none. An error names the variables.
absl::StatusOr<Launch> launch_from_env(const std::string& token);

}  // namespace meshcomm::internal
