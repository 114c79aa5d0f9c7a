// How ranks meet. Rank 0 is the host and the others are its guests, each on one TCP connection:
//
//   guest: arrival     its token, rank, world size, time left, and its row of the member table
//   host:  seated      the host's name, so that a guest can say who went away
//   host:  listen      only when all have come, and are on several hosts
//   guest: listening   the address and port that it has opened for control links
//   host:  table       every row, and the job's secret
//
// In place of any of its frames the host may send a failure, which is what the guest returns. So every rank that came
// gives the same error, at the earliest of their deadlines. A connection without the token affects nobody else.
//
// The host stops listening before it sends a table, so that a guest that goes straight on to another world at the
// same address cannot walk into the old meeting.
#pragma once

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
};

// Both leave the table's local listener for the caller to fill in. `place` is the address, as errors show it.
absl::StatusOr<MemberTable> host_meeting(FileDescriptor listener, const Arrival& self, const std::string& place);
// `host_name` is what to call rank 0's host until it has said.
absl::StatusOr<MemberTable> attend_meeting(FileDescriptor connection, const Arrival& self, const std::string& place,
                                           const std::string& host_name);

// Unavailable: "global rank N on HOST went away during rendezvous."
absl::Status went_away_error(int rank, const std::string& host_name);

// Opens `table`'s network listener on a free port of `address`, and notes both in `self`.
absl::Status listen_for_other_hosts(const std::string& address, Member& self, MemberTable& table);

Frame encode_arrival(const Arrival& arrival);
// InvalidArgument for what no rank would send; FailedPrecondition for another version of this protocol.
absl::StatusOr<Arrival> decode_arrival(const Frame& frame);
std::string encode_table(const MemberTable& table);
// Fills in the members and the secret, if `payload` is a table of `size` rows.
bool decode_table(const std::string& payload, int size, MemberTable& table);

}  // namespace meshcomm::internal
