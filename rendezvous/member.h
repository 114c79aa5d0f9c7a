#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace meshcomm::internal {

// One row of the member table, which every rank has after joining.
struct Member {
  std::string host_name;  // For people.
  // Equal for ranks that can share memory: one boot id, network namespace, pid namespace and MESHCOMM_HOST_ID.
  std::string host_id;
  std::vector<int> cores;  // Its CPU mask when it joined.
  int process_id = 0;
  uint32_t user_id = 0;

  // Where it takes control links.
  std::string socket_name;  // An abstract Unix socket, for the ranks of its host.
  std::string address;      // Numeric, for the others. Empty in a world on one host.
  int port = 0;
};

// This process's row, without where it takes links. The argument is MESHCOMM_HOST_ID.
Member describe_this_process(const std::string& host_id_setting);
std::string network_id();  // Equal for processes that share a loopback interface.
uint64_t pid_namespace_id();

// "global rank 3 on HOST"
inline std::string describe_member(int rank, const Member& member) {
  return "global rank " + std::to_string(rank) + " on " + member.host_name;
}

}  // namespace meshcomm::internal
