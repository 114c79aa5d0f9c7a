// How ranks meet. Rank 0 is the host and the others are its guests, each on one connection:
//
//   guest: arrival     its job, token, rank, world size, time left, and its row of the member table
//   host:  seated      the host's name, so that a guest can say who went away
//   host:  listen      only when all have come, and are on several hosts
//   guest: listening   the address and port that it has opened for control links, or why it could not
//   host:  table       every row, and the job's secret
//
// In place of any of its frames the host may send a failure, which is what the guest returns. So every rank that came
// gives the same error, at the earliest of their deadlines. A connection from another job, or without the token,
// is turned away and affects nobody else.
//
// The host stops listening before it sends a table, so that a guest that goes straight on to another world at the
// same address cannot walk into the old meeting.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "meshcomm/rendezvous/member_table.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {

struct Arrival {
  std::string token;
  int rank = 0;
  int size = 0;
  absl::Time deadline;
  Member member;
  std::string job = {};         // As in Launch.
  std::string interfaces = {};  // As in Settings. It does not travel.
};

// Both sides leave the table's local listener for the caller to fill in. `place` is the address, as errors show it.
absl::StatusOr<MemberTable> host_meeting(FileDescriptor listener, const Arrival& self, const std::string& place);

class MeetingGuest {
 public:
  // `host_name` is what to call rank 0's host until it has said.
  MeetingGuest(FileDescriptor connection, Arrival self, std::string place, std::string host_name);

  // For a guest that is unsure of the address. False if by `deadline` the other end has neither answered nor hung up.
  bool await_answer(absl::Time deadline);
  bool found_its_job() const;  // By that answer.

  absl::StatusOr<MemberTable> attend();

 private:
  void answer_listen(const std::string& host_address, MemberTable& table);
  absl::Status wrong_listener_error(const std::string& what) const;

  FrameSocket host_;
  Arrival self_;
  std::string place_;
  std::string host_name_;
  std::optional<Frame> answer_;  // Come, and not yet acted on.
  bool is_seated_ = false;
};

// Unavailable: "global rank N on HOST went away during rendezvous."
absl::Status went_away_error(int rank, const std::string& host_name);

// Opens `table`'s network listener on a free port, and notes where in `row`. See choose_address() for `routed`.
absl::Status listen_for_other_hosts(const std::string& routed, const Arrival& self, Member& row, MemberTable& table);

Frame encode_arrival(const Arrival& arrival);
// InvalidArgument for what no rank would send; FailedPrecondition for another version of this protocol.
absl::StatusOr<Arrival> decode_arrival(const Frame& frame);
std::string encode_table(const MemberTable& table);
// Fills in the members and the secret, if `payload` is a table of `size` rows.
bool decode_table(const std::string& payload, int size, MemberTable& table);

}  // namespace meshcomm::internal
