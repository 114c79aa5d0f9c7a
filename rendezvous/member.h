#pragma once

#include <string>
#include <vector>

namespace meshcomm::internal {

// One row of the member table, which every rank has after joining.
struct Member {
  std::string host_name;  // For people.
  // Equal for ranks that can share memory: one boot id, network namespace, pid namespace and MESHCOMM_HOST_ID.
  std::string host_id;
  std::vector<int> cores;  // Its CPU mask when it joined.
};

}  // namespace meshcomm::internal
