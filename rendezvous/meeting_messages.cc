#include <algorithm>

#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/cpu_mask.h"
#include "meshcomm/rendezvous/interfaces.h"
#include "meshcomm/rendezvous/launcher.h"
#include "meshcomm/rendezvous/meeting.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

// Of all that ranks share, the layout and steps of shared memory included.
constexpr uint64_t kProtocolVersion = 3;
constexpr absl::Duration kLongestWait = absl::Hours(24 * 365 * 100);

void encode_member(const Member& member, Encoder& fields) {
  std::string core_mask;
  for (const int core : member.cores) {
    core_mask.resize(std::max<size_t>(core_mask.size(), core / 8 + 1));
    core_mask[core / 8] |= 1 << core % 8;
  }
  fields.text(member.host_name).text(member.host_id).text(core_mask).number(member.process_id).number(member.user_id);
  fields.text(member.socket_name).text(member.address).number(member.port);
}

Member decode_member(Decoder& fields) {
  Member member;
  member.host_name = fields.text();
  member.host_id = fields.text();
  const std::string core_mask = fields.text().substr(0, kMostCpus / 8);
  for (size_t core = 0; core < core_mask.size() * 8; ++core) {
    if ((core_mask[core / 8] >> core % 8 & 1) != 0) member.cores.push_back(core);
  }
  member.process_id = fields.number();
  member.user_id = fields.number(UINT32_MAX);
  member.socket_name = fields.text();
  member.address = fields.text();
  member.port = fields.number(UINT16_MAX);
  return member;
}

}  // namespace

absl::Status went_away_error(int rank, const std::string& host_name) {
  return absl::UnavailableError(describe_member(rank, {.host_name = host_name}) +
                                " went away during rendezvous. Its own output should say why.");
}

absl::Status listen_for_other_hosts(const std::string& routed, const Arrival& self, Member& row, MemberTable& table) {
  MESHCOMM_ASSIGN_OR_RETURN(const std::string address, choose_address(self.interfaces, routed));
  const std::optional<Endpoint> endpoint = Endpoint::numeric(address, 0);
  if (endpoint) table.network_listener = listen_at(*endpoint);
  if (!table.network_listener.valid()) {
    const int error = endpoint ? errno : EINVAL;
    return resource_error("listen for control links at " + address, error);
  }
  row.address = address;
  row.port = Endpoint::near_end(table.network_listener).port();
  return absl::OkStatus();
}

Frame encode_arrival(const Arrival& arrival) {
  // Clocks differ between hosts, so the deadline travels as the time left.
  const absl::Duration left = std::clamp(arrival.deadline - absl::Now(), absl::ZeroDuration(), kLongestWait);
  Encoder fields;
  fields.number(kProtocolVersion).text(arrival.job).text(arrival.token).number(arrival.size).number(arrival.rank);
  encode_member(arrival.member, fields.number(absl::ToInt64Microseconds(left)));
  return {FrameKind::arrival, fields.take()};
}

absl::StatusOr<Arrival> decode_arrival(const Frame& frame) {
  Decoder fields(frame.payload);
  if (fields.number() != kProtocolVersion) {
    return absl::FailedPreconditionError("it runs another version of meshcomm. Build all ranks with the same one.");
  }
  Arrival arrival;
  arrival.job = fields.text();
  arrival.token = fields.text();
  arrival.size = fields.number(kMaxWorldSize);
  arrival.rank = fields.number();
  arrival.deadline = absl::Now() + absl::Microseconds(fields.number(INT64_MAX));
  arrival.member = decode_member(fields);
  if (frame.kind == FrameKind::arrival && fields.ok() && arrival.rank < arrival.size) return arrival;
  return absl::InvalidArgumentError("it could not read the request.");
}

std::string encode_table(const MemberTable& table) {
  Encoder fields;
  fields.text(table.secret).number(table.members.size());
  for (const Member& member : table.members) encode_member(member, fields);
  return fields.take();
}

bool decode_table(const std::string& payload, int size, MemberTable& table) {
  Decoder fields(payload);
  table.secret = fields.text();
  if (static_cast<int>(fields.number()) != size) return false;
  table.members.reserve(size);
  for (int rank = 0; rank < size && fields.ok(); ++rank) table.members.push_back(decode_member(fields));
  return fields.ok();
}

}  // namespace meshcomm::internal
