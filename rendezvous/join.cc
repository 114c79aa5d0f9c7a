// Finds or opens the meeting place. What happens there is in meeting.h.
#include "meshcomm/rendezvous/join.h"

#include <sys/stat.h>
#include <sys/utsname.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/cpu_mask.h"
#include "meshcomm/rendezvous/linked_plane.h"
#include "meshcomm/rendezvous/meeting.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

constexpr size_t kTokenLimit = 4096;
constexpr absl::Duration kConnectPatience = absl::Seconds(5);  // With one address, before the next is tried.

// ---- This process

uint64_t namespace_id(const char* path) {
  struct stat status = {};
  stat(path, &status);
  return status.st_ino;
}

// Equal for processes that share a loopback interface.
std::string network_id() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return absl::StrCat(boot_id, "/", namespace_id("/proc/thread-self/ns/net"));
}

Member describe_self(const Settings& settings) {
  utsname system = {};
  uname(&system);
  Member self = {.host_name = system.nodename, .process_id = getpid(), .user_id = geteuid()};
  self.host_id = absl::StrCat(
      absl::Hex(hash_text(absl::StrCat(network_id(), "/", namespace_id("/proc/self/ns/pid"), "/", settings.host_id))));
  self.cores = allowed_cpus();
  return self;
}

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
  Arrival self = {settings.token, launch.rank, launch.size, absl::Now() + timeout, describe_self(settings)};
  if (launch.size == 1) return make_control_plane({.members = {self.member}}, settings.log_level, {});

  MESHCOMM_ASSIGN_OR_RETURN(const std::string name, random_secret());
  self.member.socket_name = "meshcomm-" + name;
  FileDescriptor local_listener = listen_at(Endpoint::abstract(self.member.socket_name));
  if (!local_listener.valid()) return resource_error("listen for control links");
  MESHCOMM_ASSIGN_OR_RETURN(MemberTable table, meet(self));
  table.local_listener = std::move(local_listener);
  return make_control_plane(std::move(table), settings.log_level, launch.line);
}

// ---- At an agreed address

// Where the ranks of a launch meet, as this host sees it.
struct Venue {
  std::vector<Endpoint> endpoints;
  bool is_exact;  // Every rank means these very addresses, so rank 0 need listen nowhere else.
};

bool names_this_host(const std::string& name, const std::string& host_name) {
  return absl::StartsWithIgnoreCase(name + ".", host_name + ".") ||
         absl::StartsWithIgnoreCase(host_name + ".", name + ".");
}

absl::StatusOr<Venue> find_venue(const Launch& launch, const std::string& host_name) {
  const Venue loopback = {{Endpoint::loopback(launch.port)}, true};
  const std::optional<Endpoint> numeric = Endpoint::numeric(launch.host, launch.port);
  if (numeric && (numeric->is_loopback() || !launch.one_host)) return Venue{{*numeric}, true};
  if (launch.one_host || absl::EqualsIgnoreCase(launch.host, "localhost")) return loopback;
  absl::StatusOr<std::vector<Endpoint>> resolved = Endpoint::resolve(launch.host, launch.port);
  // Other hosts may resolve a name differently: Debian gives a host's own name a loopback address.
  if (resolved.ok()) return Venue{*std::move(resolved), false};
  if (names_this_host(launch.host, host_name)) return loopback;
  return resolved.status();
}

FileDescriptor connect_to_any(const std::vector<Endpoint>& endpoints, absl::Time deadline) {
  for (const Endpoint& endpoint : endpoints) {
    const absl::Duration patience = std::clamp(deadline - absl::Now(), absl::Milliseconds(100), kConnectPatience);
    FileDescriptor socket = connect_to(endpoint, absl::Now() + patience);
    if (socket.valid()) return socket;
  }
  return {};
}

// If what holds the port is another rank 0 of this job, both should hear of it.
absl::Status explain_taken_port(const absl::StatusOr<Venue>& venue, Arrival self, const std::string& place) {
  self.deadline = absl::Now();
  if (FileDescriptor socket = venue.ok() ? connect_to_any(venue->endpoints, self.deadline) : FileDescriptor();
      socket.valid()) {
    absl::Status answer = attend_meeting(std::move(socket), self, place, place).status();
    if (absl::IsFailedPrecondition(answer)) return answer;
  }
  return absl::FailedPreconditionError(absl::StrCat(describe_member(0, self.member), " cannot listen at ", place,
                                                    ": another job or program holds the port. Choose another."));
}

absl::StatusOr<MemberTable> host_at(const Launch& launch, const Arrival& self, const std::string& place) {
  const absl::StatusOr<Venue> venue = find_venue(launch, self.member.host_name);
  FileDescriptor listener =
      venue.ok() && venue->is_exact ? listen_at(venue->endpoints.front()) : listen_everywhere(launch.port);
  if (listener.valid()) return host_meeting(std::move(listener), self, place);
  const int error = errno;
  if (error == EADDRINUSE) return explain_taken_port(venue, self, place);
  return absl::FailedPreconditionError(absl::StrCat(describe_member(0, self.member), " cannot listen at ", place, ": ",
                                                    error_text(error), ". It must be an address of rank 0's host."));
}

// Rank 0 may start late, and under a scheduler so may its name, so both are tried until the deadline.
absl::StatusOr<MemberTable> attend_at(const Launch& launch, const Arrival& self, const std::string& place,
                                      const Log& log) {
  const absl::Time start = absl::Now();
  bool warned = false;
  while (true) {
    const absl::StatusOr<Venue> venue = find_venue(launch, self.member.host_name);
    FileDescriptor socket = venue.ok() ? connect_to_any(venue->endpoints, self.deadline) : FileDescriptor();
    if (socket.valid()) return attend_meeting(std::move(socket), self, place, launch.host);
    if (venue.ok() && errno == ECONNRESET) return went_away_error(0, launch.host);  // It was listening just now.
    const std::string reason = venue.ok() ? error_text(errno) : std::string(venue.status().message());
    const absl::Time now = absl::Now();
    if (now >= self.deadline) {
      return absl::DeadlineExceededError(absl::StrCat(
          "global rank 0 did not come to the rendezvous at ", place, " in time: ", reason,
          ". Check that it is running there, and that no other process took global rank ", self.rank, "."));
    }
    if ((!venue.ok() || now - start > absl::Seconds(30)) && !std::exchange(warned, true)) {
      log.write(LogLevel::warning, absl::StrCat("still trying to reach global rank 0 at ", place, ": ", reason, "."));
    }
    const absl::Duration pause = std::clamp((now - start) / 8, absl::Microseconds(250), absl::Milliseconds(250));
    absl::SleepFor(std::min(pause, self.deadline - now));
  }
}

// ---- By a ticket
//
// A ticket is what rank 0 shares: "meshcomm PORT KEY NETWORK_ID HOST_NAME ADDRESS,ADDRESS". Its key is part of the
// token, so only those who were given the ticket can join.

using Share = std::function<absl::StatusOr<std::string>(std::string)>;
constexpr char kTicketWord[] = "meshcomm";

absl::StatusOr<MemberTable> host_by_ticket(const Share& share, Arrival self) {
  MESHCOMM_ASSIGN_OR_RETURN(const std::string key, random_secret());
  FileDescriptor listener = listen_everywhere(0);
  if (!listener.valid()) {
    const absl::Status failure = resource_error("listen for the other ranks");
    share(std::string(failure.message())).IgnoreError();  // They are waiting in it.
    return failure;
  }
  const int port = Endpoint::near_end(listener).port();
  const std::string& host_name = self.member.host_name;
  const std::string ticket = absl::StrCat(kTicketWord, " ", port, " ", key, " ", network_id(), " ", host_name, " ",
                                          absl::StrJoin(interface_addresses(), ","));
  MESHCOMM_RETURN_IF_ERROR(with_context(share(ticket).status(), "sharing rank 0's address"));
  self.token += key;
  return host_meeting(std::move(listener), self, host_and_port(host_name, port));
}

absl::StatusOr<MemberTable> attend_by_ticket(const Share& share, Arrival self) {
  const absl::StatusOr<std::string> ticket = share("");
  MESHCOMM_RETURN_IF_ERROR(with_context(ticket.status(), "sharing rank 0's address"));
  const std::vector<std::string> words = absl::StrSplit(absl::StripAsciiWhitespace(*ticket), ' ');
  int port = 0;
  if (words.size() < 5 || words[0] != kTicketWord || !absl::SimpleAtoi(words[1], &port)) {
    return absl::InvalidArgumentError(absl::StrCat("`share` must return rank 0's argument on every rank, but gave \"",
                                                   ticket->substr(0, 200), "\" on global rank ", self.rank, "."));
  }
  self.token += words[2];
  const std::string& host_name = words[4];

  std::vector<Endpoint> endpoints = {Endpoint::loopback(port)};
  if (words[3] != network_id()) {
    // An address that this host has too, such as a container bridge's, would lead back here.
    const std::vector<std::string> own = interface_addresses();
    endpoints.clear();
    for (const std::string& address : std::vector<std::string>(absl::StrSplit(words.back(), ','))) {
      const std::optional<Endpoint> endpoint = Endpoint::numeric(address, port);
      if (endpoint && std::find(own.begin(), own.end(), address) == own.end()) endpoints.push_back(*endpoint);
    }
  }
  FileDescriptor socket = connect_to_any(endpoints, self.deadline);
  if (socket.valid()) return attend_meeting(std::move(socket), self, host_and_port(host_name, port), host_name);
  const int error = endpoints.empty() ? ENETUNREACH : errno;
  if (error == ECONNREFUSED || error == ECONNRESET) return went_away_error(0, host_name);
  return absl::UnavailableError(absl::StrCat(describe_member(0, {.host_name = host_name}),
                                             " cannot be reached on port ", port, " of ", words.back(), ": ",
                                             error_text(error), "."));
}

}  // namespace

Joined join_launch(const Launch& launch, const Settings& settings, absl::Duration timeout) {
  return join(launch, settings, timeout, [&](const Arrival& self) {
    const std::string place = host_and_port(launch.host, launch.port);
    return self.rank == 0 ? host_at(launch, self, place)
                          : attend_at(launch, self, place, Log(GlobalRank(self.rank), settings.log_level));
  });
}

Joined join_from_env(const Settings& settings, absl::Duration timeout) {
  MESHCOMM_ASSIGN_OR_RETURN(Launch launch, launch_from_env(settings.token));
  if (launch.size > 1 && !tidy_host(launch.host)) {
    return absl::InvalidArgumentError(
        absl::StrCat("MASTER_ADDR is \"", launch.host,
                     "\". Give a host name or an IP address alone; the port goes in MASTER_PORT."));
  }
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

Joined join_by_sharing(const Share& share, GlobalRank rank, int size, const Settings& settings,
                       absl::Duration timeout) {
  if (!share) return absl::InvalidArgumentError("`share` is an empty function.");
  return join({.rank = rank.value(), .size = size}, settings, timeout, [&](const Arrival& self) {
    return self.rank == 0 ? host_by_ticket(share, self) : attend_by_ticket(share, self);
  });
}

}  // namespace meshcomm::internal
