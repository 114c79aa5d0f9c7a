// Meeting with no agreed port. Rank 0 listens on a free one, and a ticket tells the others where.
//
// torchrun's store outlives a restart, and no variable tells one attempt from the next. So rank 0 overwrites one key,
// and the others read it again for as long as the ticket that they find there leads to nobody who knows its key.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "meshcomm/core/log.h"
#include "meshcomm/rendezvous/launcher.h"
#include "meshcomm/rendezvous/meeting.h"

namespace meshcomm::internal {

inline constexpr char kTicketStoreKey[] = "/meshcomm/ticket";

// As text: "meshcomm PORT KEY NETWORK_ID HOST_NAME ADDRESS,ADDRESS".
struct Ticket {
  int port = 0;
  std::string key;  // Random. It serves as the job's name, so only those who have the ticket can join.
  std::string network_id;
  std::string host_name;
  std::vector<std::string> addresses;

  std::string text() const;
  static std::optional<Ticket> parse(const std::string& text);
};

// `share` returns rank 0's argument on every rank.
using ShareText = std::function<absl::StatusOr<std::string>(std::string)>;
absl::StatusOr<MemberTable> meet_by_sharing(const ShareText& share, const Arrival& self);

absl::StatusOr<MemberTable> meet_through_store(const Launch& launch, const Arrival& self, const Log& log);

}  // namespace meshcomm::internal
