#include "meshcomm/rendezvous/ticket.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/interfaces.h"
#include "meshcomm/rendezvous/torch_store.h"
#include "meshcomm/rendezvous/venue.h"

namespace meshcomm::internal {
namespace {

constexpr char kTicketWord[] = "meshcomm";
constexpr absl::Duration kSilentHostPause = absl::Milliseconds(250);  // Between looks for a newer ticket.

absl::StatusOr<MemberTable> host_by_ticket(FileDescriptor listener, std::vector<std::string> addresses, Arrival self,
                                           absl::FunctionRef<absl::Status(const std::string&)> publish) {
  MESHCOMM_ASSIGN_OR_RETURN(self.job, random_secret());
  const Ticket ticket = {Endpoint::near_end(listener).port(), self.job, network_id(), self.member.host_name,
                         std::move(addresses)};
  MESHCOMM_RETURN_IF_ERROR(publish(ticket.text()));
  return host_meeting(std::move(listener), self, host_and_port(ticket.host_name, ticket.port));
}

MeetingGuest present(const Ticket& ticket, FileDescriptor connection, Arrival self) {
  self.job = ticket.key;
  return {std::move(connection), self, host_and_port(ticket.host_name, ticket.port), ticket.host_name};
}

std::vector<Endpoint> endpoints_at(const std::vector<std::string>& addresses, int port) {
  std::vector<Endpoint> endpoints;
  for (const std::string& address : addresses) {
    if (const std::optional<Endpoint> endpoint = Endpoint::numeric(address, port)) endpoints.push_back(*endpoint);
  }
  return endpoints;
}

// ---- By the caller's function

absl::StatusOr<MemberTable> host_by_sharing(const ShareText& share, const Arrival& self) {
  FileDescriptor listener = listen_everywhere(0);
  if (!listener.valid()) {
    absl::Status failure = resource_error("listen for the other ranks");
    share(std::string(failure.message())).IgnoreError();  // They are waiting in it.
    return failure;
  }
  // A name that fits no interface is reported in the meeting, to all, if they prove to be on several hosts.
  std::vector<std::string> addresses = addresses_of(self.interfaces).value_or(interface_addresses());
  return host_by_ticket(std::move(listener), std::move(addresses), self, [&](const std::string& text) {
    return with_context(share(text).status(), "sharing rank 0's address");
  });
}

absl::StatusOr<MemberTable> attend_by_sharing(const ShareText& share, const Arrival& self) {
  const absl::StatusOr<std::string> text = share("");
  MESHCOMM_RETURN_IF_ERROR(with_context(text.status(), "sharing rank 0's address"));
  const std::optional<Ticket> ticket = Ticket::parse(*text);
  if (!ticket) {
    return absl::InvalidArgumentError(absl::StrCat("`share` must return rank 0's argument on every rank, but gave \"",
                                                   text->substr(0, 200), "\" on global rank ", self.rank, "."));
  }
  std::vector<Endpoint> endpoints = {Endpoint::loopback(ticket->port)};
  if (ticket->network_id != network_id()) {
    // An address that this host has too, such as a container bridge's, would lead back here.
    std::vector<std::string> addresses = ticket->addresses;
    for (const std::string& own : interface_addresses()) std::erase(addresses, own);
    endpoints = endpoints_at(addresses, ticket->port);
  }
  FileDescriptor socket = connect_to_any(endpoints, self.deadline);
  if (socket.valid()) return present(*ticket, std::move(socket), self).attend();
  const int error = endpoints.empty() ? ENETUNREACH : errno;
  if (error == ECONNREFUSED || error == ECONNRESET) return went_away_error(0, ticket->host_name);
  return absl::UnavailableError(absl::StrCat(describe_member(0, {.host_name = ticket->host_name}),
                                             " cannot be reached on port ", ticket->port, " of ",
                                             absl::StrJoin(ticket->addresses, ","), ": ", error_text(error), "."));
}

// ---- By torchrun's store, which is on rank 0's host

struct StoreLink {
  FileDescriptor socket;
  bool is_exact;  // As in Venue.
};

// It listens before torchrun starts any rank, so a refusal is final.
absl::StatusOr<StoreLink> reach_store(const Launch& launch, const Arrival& self, const std::string& place,
                                      const Log& log) {
  const std::string goal = "torchrun's store at " + place;
  Persistence persistence(goal, self.deadline, log);
  while (true) {
    const absl::StatusOr<Venue> venue = find_venue(launch, self.member.host_name);
    FileDescriptor socket = venue.ok() ? connect_to_any(venue->endpoints, self.deadline) : FileDescriptor();
    if (socket.valid()) return StoreLink{std::move(socket), venue->is_exact};
    if (venue.ok() && errno == ECONNREFUSED) {
      return absl::UnavailableError(absl::StrCat("TORCHELASTIC_USE_AGENT_STORE is True, but nothing listens at ", place,
                                                 ". Check that torchrun is still running there, or unset it."));
    }
    const std::string obstacle = venue.ok() ? error_text(errno) : std::string(venue.status().message());
    if (!persistence.try_again(obstacle, true)) {
      return absl::DeadlineExceededError(absl::StrCat("could not reach ", goal, " in time: ", obstacle, "."));
    }
  }
}

// Nothing, and the `obstacle`, if the ticket `text` leads to nobody who knows its key.
std::optional<absl::StatusOr<MemberTable>> try_ticket(const std::string& text, TorchStore& store,
                                                      const std::string& store_address, const Arrival& self,
                                                      std::string& obstacle) {
  std::optional<Ticket> ticket = Ticket::parse(text);
  obstacle = "it has left no address in torchrun's store";
  if (!ticket) return std::nullopt;
  // The store's address may be a proxy's, which passes on no other port.
  std::erase(ticket->addresses, store_address);
  ticket->addresses.insert(ticket->addresses.begin(), store_address);
  FileDescriptor socket = connect_to_any(endpoints_at(ticket->addresses, ticket->port), self.deadline);
  const std::string reason = socket.valid() ? "no rank 0 of this job answers" : error_text(errno);
  obstacle = absl::StrCat("torchrun's store last had it at ", host_and_port(ticket->host_name, ticket->port), " (",
                          reason, ")");
  if (!socket.valid()) return std::nullopt;

  // Hanging up on a rank 0 that is only slow would fail its meeting.
  MeetingGuest guest = present(*ticket, std::move(socket), self);
  while (!guest.await_answer(absl::Now() + kSilentHostPause)) {
    if (absl::Now() >= self.deadline) return guest.attend();
    if (store.get(kTicketStoreKey).value_or(text) != text) return std::nullopt;
  }
  return guest.found_its_job() ? std::optional(guest.attend()) : std::nullopt;
}

}  // namespace

std::string Ticket::text() const {
  return absl::StrCat(kTicketWord, " ", port, " ", key, " ", network_id, " ", host_name, " ",
                      absl::StrJoin(addresses, ","));
}

std::optional<Ticket> Ticket::parse(const std::string& text) {
  const std::vector<std::string> words = absl::StrSplit(absl::StripAsciiWhitespace(text), ' ');
  int port = 0;
  if (words.size() < 5 || words[0] != kTicketWord || !absl::SimpleAtoi(words[1], &port)) return std::nullopt;
  if (port < 1 || port > UINT16_MAX) return std::nullopt;
  Ticket ticket = {port, words[2], words[3], words[4]};
  if (words.size() > 5) ticket.addresses = absl::StrSplit(words.back(), ',', absl::SkipEmpty());
  return ticket;
}

absl::StatusOr<MemberTable> meet_by_sharing(const ShareText& share, const Arrival& self) {
  return self.rank == 0 ? host_by_sharing(share, self) : attend_by_sharing(share, self);
}

absl::StatusOr<MemberTable> meet_through_store(const Launch& launch, const Arrival& self, const Log& log) {
  const std::string place = host_and_port(launch.host, launch.port);
  MESHCOMM_ASSIGN_OR_RETURN(StoreLink link, reach_store(launch, self, place, log));
  const Endpoint near = Endpoint::near_end(link.socket);
  const Endpoint far = Endpoint::far_end(link.socket);
  TorchStore store(std::move(link.socket), place, self.deadline);

  if (self.rank == 0) {
    // Node 0 is often given `localhost` while the others get its real name, since the store listens everywhere.
    const bool is_enough = launch.one_host || (link.is_exact && !near.is_loopback());
    FileDescriptor listener = is_enough ? listen_at(near.with_port(0)) : listen_everywhere(0);
    if (!listener.valid()) return resource_error("listen for the other ranks");
    std::vector<std::string> addresses;
    if (is_enough || !near.is_loopback()) addresses.push_back(near.address());
    return host_by_ticket(std::move(listener), std::move(addresses), self,
                          [&](const std::string& text) { return store.set(kTicketStoreKey, text); });
  }

  Persistence persistence("global rank 0", self.deadline, log);
  std::string obstacle;
  do {
    MESHCOMM_ASSIGN_OR_RETURN(const std::string text, store.get(kTicketStoreKey));
    if (auto outcome = try_ticket(text, store, far.address(), self, obstacle)) return *std::move(outcome);
  } while (persistence.try_again(obstacle));
  return host_missing_error(self, place, obstacle);
}

}  // namespace meshcomm::internal
