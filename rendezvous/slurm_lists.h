// The compressed lists in Slurm's variables.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace meshcomm::internal {

// "r2n01" from "r[2-3]n[01-04,07],m1". Empty if that is no such list.
std::string first_of_host_list(const std::string& list);

struct TaskCounts {
  int64_t nodes = 0;
  int64_t tasks = 0;
};
// 4 nodes and 7 tasks from "2(x3),1".
std::optional<TaskCounts> add_up_task_counts(const std::string& list);

}  // namespace meshcomm::internal
