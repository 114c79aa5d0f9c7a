#include "absl/strings/str_cat.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/meeting.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

// The host knows this guest's deadline, and says at that time who is missing. This is how long its word may take.
constexpr absl::Duration kVerdictDelay = absl::Seconds(2);

// Sends what is queued, and waits for a frame. Nothing comes if the socket ends or the deadline passes.
std::optional<Frame> next_frame(FrameSocket& host, size_t limit, absl::Time deadline) {
  while (true) {
    const bool sent_all = host.flush() == FrameSocket::Flush::done;
    std::optional<Frame> frame = host.receive(limit);
    pollfd ready = {host.socket().get(), static_cast<short>(sent_all ? POLLIN : POLLIN | POLLOUT)};
    if (frame || host.ended() || !poll_until({&ready, 1}, deadline)) return frame;
  }
}

// Listens on the interface that reaches rank 0. A guest that came by loopback takes the address by which other hosts
// reached rank 0 instead.
absl::Status answer_listen(FrameSocket& host, const std::string& host_address, MemberTable& table) {
  const Endpoint near = Endpoint::near_end(host.socket());
  Member self;
  MESHCOMM_RETURN_IF_ERROR(listen_for_other_hosts(near.is_loopback() ? host_address : near.address(), self, table));
  host.queue({FrameKind::listening, Encoder().text(self.address).number(self.port).take()});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<MemberTable> attend_meeting(FileDescriptor connection, const Arrival& self, const std::string& place,
                                           const std::string& host_name) {
  FrameSocket host(std::move(connection));
  host.queue(encode_arrival(self));
  MemberTable table = {.rank = self.rank};
  std::optional<std::string> seated_by;
  const auto not_meshcomm = [&] {
    return absl::FailedPreconditionError(
        absl::StrCat("what listens at ", place, " is not rank 0 of a meshcomm job. Choose another port."));
  };

  while (std::optional<Frame> frame =
             next_frame(host, seated_by ? kFrameLimit : kStrangerFrameLimit, self.deadline + kVerdictDelay)) {
    if (frame->kind == FrameKind::seated) {
      seated_by = frame->payload;
    } else if (frame->kind == FrameKind::listen && seated_by) {
      MESHCOMM_RETURN_IF_ERROR(answer_listen(host, frame->payload, table));
    } else if (frame->kind == FrameKind::table && decode_table(frame->payload, self.size, table)) {
      return table;
    } else {
      const absl::Status failure = Decoder(frame->payload).status();
      return frame->kind == FrameKind::failure && !failure.ok() ? failure : not_meshcomm();
    }
  }
  if (host.error() == EPROTO) return not_meshcomm();
  if (host.ended()) return went_away_error(0, seated_by.value_or(host_name));
  return absl::DeadlineExceededError(absl::StrCat(describe_member(0, {.host_name = seated_by.value_or(host_name)}),
                                                  " did not answer at ", place, " during rendezvous. It may be stopped",
                                                  seated_by ? "." : ", or another program may hold the port."));
}

}  // namespace meshcomm::internal
