// The file in which one rank leaves its last calls in one world. docs/troubleshooting.md describes the format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "meshcomm/core/json_text.h"

namespace meshcomm::internal {

struct TracedCall {
  std::string op;  // As name_of gives it.
  int peer = -1;   // A global rank, for a send or recv.
  uint64_t number = 0;
  std::string fingerprint;
  std::string text;
  bool on_cuda = false, failed = false;
  int64_t began = 0, ended = 0;  // In nanoseconds since 1970. `ended` is 0 if the call had not.
};

struct TracedGroup {
  std::string id;  // The same on all members.
  std::string name;
  std::vector<int> members;
  std::vector<TracedCall> calls;  // Oldest first.
};

struct RankTrace {
  std::string world;  // The same on all ranks.
  int rank = 0, size = 0;
  std::string host;
  int64_t written = 0;
  bool closed = false;  // No further call could come.
  std::string failure;
  std::vector<TracedGroup> groups;
};

bool is_trace_file_name(const std::string& name);
// Replaces the rank's earlier file for that world, in one step.
absl::Status write_trace(const RankTrace& trace, const std::filesystem::path& directory);
// DataLoss if the file is damaged, and FailedPrecondition if it is of a later version.
absl::StatusOr<RankTrace> read_trace(const std::filesystem::path& file);

}  // namespace meshcomm::internal
