#include "meshcomm/rendezvous/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

struct InterfaceAddress {
  std::string interface;
  std::string address;
  bool is_loopback;
};

std::vector<InterfaceAddress> usable_addresses() {
  std::vector<InterfaceAddress> found;
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return found;
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    const int family = entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    std::string text =
        Endpoint(entry->ifa_addr, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6)).address();
    if (absl::StrContains(text, "%")) continue;
    found.push_back({entry->ifa_name, std::move(text), (entry->ifa_flags & IFF_LOOPBACK) != 0});
  }
  freeifaddrs(interfaces);
  return found;
}

bool is_ipv6(const std::string& address) { return absl::StrContains(address, ":"); }

}  // namespace

std::vector<std::string> interface_addresses() {
  std::vector<std::string> addresses;
  for (const InterfaceAddress& entry : usable_addresses()) {
    if (!entry.is_loopback) addresses.push_back(entry.address);
  }
  return addresses;
}

absl::StatusOr<std::vector<std::string>> addresses_of(const std::string& names) {
  const std::vector<InterfaceAddress> usable = usable_addresses();
  for (const absl::string_view name : absl::StrSplit(names, absl::ByAnyChar(", "), absl::SkipEmpty())) {
    std::vector<std::string> addresses;
    for (const InterfaceAddress& entry : usable) {
      if (entry.interface == name) addresses.push_back(entry.address);
    }
    if (!addresses.empty()) return addresses;
  }
  std::set<std::string> choices;
  for (const InterfaceAddress& entry : usable) choices.insert(entry.interface);
  return absl::InvalidArgumentError(
      absl::StrCat("MESHCOMM_SOCKET_IFNAME is \"", names,
                   "\", and no such interface is up with an address. Use one of: ", absl::StrJoin(choices, ", "), "."));
}

absl::StatusOr<std::string> choose_address(const std::string& names, const std::string& routed) {
  if (names.empty()) return routed;
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> addresses, addresses_of(names));
  const auto distance = [&](const std::string& address) {
    return std::pair(address != routed, is_ipv6(address) != is_ipv6(routed));
  };
  return *std::min_element(addresses.begin(), addresses.end(),
                           [&](const auto& left, const auto& right) { return distance(left) < distance(right); });
}

}  // namespace meshcomm::internal
