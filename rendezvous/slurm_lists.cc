#include "meshcomm/rendezvous/slurm_lists.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace meshcomm::internal {
namespace {

bool read_count(absl::string_view text, int& count) {
  return absl::SimpleAtoi(text, &count) && count >= 1 && count <= 1 << 16;
}

}  // namespace

std::string first_of_host_list(const std::string& list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const size_t digits_end = list.find_first_not_of("0123456789", at + 1);
    const size_t closing = list.find(']', at);
    if (closing == std::string::npos || digits_end == at + 1) return "";
    host.append(list, at + 1, digits_end - at - 1);
    at = closing;
  }
  return host;
}

std::optional<TaskCounts> add_up_task_counts(const std::string& list) {
  TaskCounts total;
  for (absl::string_view entry : absl::StrSplit(list, ',')) {
    int tasks = 0;
    int nodes = 1;
    if (absl::ConsumeSuffix(&entry, ")")) {
      const size_t opening = entry.find("(x");
      if (opening == absl::string_view::npos || !read_count(entry.substr(opening + 2), nodes)) return std::nullopt;
      entry = entry.substr(0, opening);
    }
    if (!read_count(entry, tasks)) return std::nullopt;
    total.nodes += nodes;
    total.tasks += int64_t{nodes} * tasks;
  }
  return total;
}

}  // namespace meshcomm::internal
