#pragma once

#include <string>
#include <vector>

#include "meshcomm/core/file_descriptor.h"
#include "meshcomm/rendezvous/member.h"

namespace meshcomm::internal {

// What a rank takes away from joining.
struct MemberTable {
  int rank = 0;
  std::vector<Member> members;
  std::string secret;  // Known to the members alone. It opens their control links.
  // Both listen before any other rank has the table, so a refused connection means that this rank has gone.
  FileDescriptor local_listener;
  FileDescriptor network_listener;  // None in a world on one host.
};

}  // namespace meshcomm::internal
