#include "meshcomm/rendezvous/join.h"

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/linked_plane.h"
#include "meshcomm/rendezvous/ticket.h"
#include "meshcomm/rendezvous/venue.h"

namespace meshcomm::internal {
namespace {

constexpr size_t kTokenLimit = 4096;

// Checks `launch`, has `meet` find the other ranks, and starts the control plane.
Joined join(const Launch& launch, const Settings& settings, absl::Duration timeout,
            absl::FunctionRef<absl::StatusOr<MemberTable>(const Arrival&)> meet) {
  if (launch.size < 1 || launch.size > kMaxWorldSize) {
    return absl::InvalidArgumentError(
        absl::StrCat("a world has from 1 to ", kMaxWorldSize, " ranks, not ", launch.size, "."));
  }
  if (launch.rank < 0 || launch.rank >= launch.size) {
    return absl::InvalidArgumentError(
        absl::StrCat("GlobalRank(", launch.rank, ") is out of range for a world of ", launch.size, "."));
  }
  if (settings.token.size() > kTokenLimit) {
    return absl::InvalidArgumentError(absl::StrCat("MESHCOMM_TOKEN is above the limit of ", kTokenLimit, " bytes."));
  }
  Arrival self = {
      settings.token, launch.rank,        launch.size, absl::Now() + timeout, describe_this_process(settings.host_id),
      launch.job,     settings.interfaces};
  if (launch.size == 1) return make_control_plane({.members = {self.member}}, settings.log, {});

  MESHCOMM_ASSIGN_OR_RETURN(const std::string name, random_secret());
  self.member.socket_name = "meshcomm-" + name;
  FileDescriptor local_listener = listen_at(Endpoint::abstract(self.member.socket_name));
  if (!local_listener.valid()) return resource_error("listen for control links");
  MESHCOMM_ASSIGN_OR_RETURN(MemberTable table, meet(self));
  table.local_listener = std::move(local_listener);
  return make_control_plane(std::move(table), settings.log, launch.line);
}

}  // namespace

Joined join_launch(const Launch& launch, const Settings& settings, absl::Duration timeout) {
  return join(launch, settings, timeout, [&](const Arrival& self) {
    const Log log(GlobalRank(self.rank), settings.log);
    return launch.has_store ? meet_through_store(launch, self, log) : meet_at_venue(launch, self, log);
  });
}

Joined join_from_env(const Settings& settings, absl::Duration timeout) {
  MESHCOMM_ASSIGN_OR_RETURN(const Launch launch, launch_from_env(settings.token));
  return join_launch(launch, settings, timeout);
}

Joined join_at(std::string_view address, GlobalRank rank, int size, const Settings& settings, absl::Duration timeout) {
  const std::string text(absl::StripAsciiWhitespace(std::string(address)));
  const size_t colon = text.rfind(':');
  Launch launch = {.rank = rank.value(), .size = size, .host = text.substr(0, colon)};
  if (colon == std::string::npos || !absl::SimpleAtoi(text.substr(colon + 1), &launch.port) || launch.port < 1 ||
      launch.port > UINT16_MAX || !tidy_host(launch.host)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the address \"", text,
                     "\" is not host:port with a port from 1 to 65535, such as node1:29500 or [::1]:29500."));
  }
  return join_launch(launch, settings, timeout);
}

Joined join_by_sharing(const ShareText& share, GlobalRank rank, int size, const Settings& settings,
                       absl::Duration timeout) {
  if (!share) return absl::InvalidArgumentError("`share` is an empty function.");
  return join({.rank = rank.value(), .size = size}, settings, timeout,
              [&](const Arrival& self) { return meet_by_sharing(share, self); });
}

}  // namespace meshcomm::internal
