#include "meshcomm/rendezvous/venue.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/core/hash.h"

namespace meshcomm::internal {
namespace {

constexpr absl::Duration kConnectPatience = absl::Seconds(5);  // With one address, before the next is tried.

bool names_this_host(const std::string& name, const std::string& host_name) {
  return absl::StartsWithIgnoreCase(name + ".", host_name + ".") ||
         absl::StartsWithIgnoreCase(host_name + ".", name + ".");
}

std::string socket_name_of(const Launch& launch) {
  return absl::StrCat("meshcomm-job-", geteuid(), "-", absl::Hex(hash_text(launch.job)));
}

// If what holds the port is another rank 0 of this job, both should hear of it.
absl::Status explain_taken_port(const absl::StatusOr<Venue>& venue, Arrival self, const std::string& place) {
  self.deadline = absl::Now();
  if (FileDescriptor socket = venue.ok() ? connect_to_any(venue->endpoints, self.deadline) : FileDescriptor();
      socket.valid()) {
    absl::Status answer = MeetingGuest(std::move(socket), self, place, place).attend().status();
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
  const std::string& host_name = launch.one_host ? self.member.host_name : launch.host;
  Persistence persistence("global rank 0 at " + place, self.deadline, log);
  while (true) {
    const absl::StatusOr<Venue> venue = find_venue(launch, self.member.host_name);
    FileDescriptor socket = venue.ok() ? connect_to_any(venue->endpoints, self.deadline) : FileDescriptor();
    if (socket.valid()) return MeetingGuest(std::move(socket), self, place, host_name).attend();
    if (venue.ok() && errno == ECONNRESET) return went_away_error(0, host_name);  // It was listening just now.
    const std::string obstacle = venue.ok() ? error_text(errno) : std::string(venue.status().message());
    if (!persistence.try_again(obstacle, !venue.ok())) return host_missing_error(self, place, obstacle);
  }
}

}  // namespace

absl::StatusOr<Venue> find_venue(const Launch& launch, const std::string& own_host_name) {
  if (launch.host.empty()) return Venue{{Endpoint::abstract(socket_name_of(launch))}, true};
  Venue loopback = {{Endpoint::loopback(launch.port)}, true};
  const std::optional<Endpoint> numeric = Endpoint::numeric(launch.host, launch.port);
  if (numeric && (numeric->is_loopback() || !launch.one_host)) return Venue{{*numeric}, true};
  if (launch.one_host || absl::EqualsIgnoreCase(launch.host, "localhost")) return loopback;
  absl::StatusOr<std::vector<Endpoint>> resolved = Endpoint::resolve(launch.host, launch.port);
  // Other hosts may resolve a name differently: Debian gives a host's own name a loopback address.
  if (resolved.ok()) return Venue{*std::move(resolved), false};
  if (names_this_host(launch.host, own_host_name)) return Venue{loopback.endpoints, false};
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

Persistence::Persistence(std::string goal, absl::Time deadline, Log log)
    : goal_(std::move(goal)), start_(absl::Now()), deadline_(deadline), log_(std::move(log)) {}

bool Persistence::try_again(const std::string& obstacle, bool is_suspicious) {
  const absl::Time now = absl::Now();
  if (now >= deadline_) return false;
  if ((is_suspicious || now - start_ > absl::Seconds(30)) && !std::exchange(warned_, true)) {
    log_.write(LogLevel::warning, absl::StrCat("still trying to reach ", goal_, ": ", obstacle, "."));
  }
  const absl::Duration pause = std::clamp((now - start_) / 8, absl::Microseconds(250), absl::Milliseconds(250));
  absl::SleepFor(std::min(pause, deadline_ - now));
  return true;
}

absl::Status host_missing_error(const Arrival& self, const std::string& place, const std::string& obstacle) {
  return absl::DeadlineExceededError(
      absl::StrCat("global rank 0 did not come to the rendezvous at ", place, " in time: ", obstacle,
                   ". Check that it is running there, and that no other process took global rank ", self.rank, "."));
}

absl::StatusOr<MemberTable> meet_at_venue(const Launch& launch, const Arrival& self, const Log& log) {
  const std::string place =
      launch.host.empty() ? "the Unix socket @" + socket_name_of(launch) : host_and_port(launch.host, launch.port);
  return self.rank == 0 ? host_at(launch, self, place) : attend_at(launch, self, place, log);
}

}  // namespace meshcomm::internal
