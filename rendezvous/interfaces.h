// This host's network interfaces. Link-local IPv6 addresses are left out, since their scope means nothing elsewhere.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace meshcomm::internal {

// The numeric addresses by which other machines might reach this one.
std::vector<std::string> interface_addresses();

// The addresses of the first interface in `names` that is up and has any. `names` is MESHCOMM_SOCKET_IFNAME.
absl::StatusOr<std::vector<std::string>> addresses_of(const std::string& names);

// Where a rank takes connections from other hosts: at `routed`, by which it reaches the rendezvous, unless `names`
// asks for another interface. There an address of the same family is preferred.
absl::StatusOr<std::string> choose_address(const std::string& names, const std::string& routed);

}  // namespace meshcomm::internal
