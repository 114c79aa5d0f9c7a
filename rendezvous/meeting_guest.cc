#include "absl/strings/str_cat.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/rendezvous/meeting.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

// The host knows this guest's deadline, and says at that time who is missing. This is how long its word may take.
constexpr absl::Duration kVerdictDelay = absl::Seconds(2);

}  // namespace

MeetingGuest::MeetingGuest(FileDescriptor connection, Arrival self, std::string place, std::string host_name)
    : host_(std::move(connection)), self_(std::move(self)), place_(std::move(place)), host_name_(std::move(host_name)) {
  host_.queue(encode_arrival(self_));
}

bool MeetingGuest::await_answer(absl::Time deadline) {
  while (!answer_ && !host_.ended()) {
    const bool sent_all = host_.flush() == FrameSocket::Flush::done;
    answer_ = host_.receive(is_seated_ ? kFrameLimit : kStrangerFrameLimit);
    pollfd ready = {host_.socket().get(), static_cast<short>(sent_all ? POLLIN : POLLIN | POLLOUT)};
    if (!answer_ && !host_.ended() && !poll_until({&ready, 1}, deadline)) return false;
  }
  return true;
}

bool MeetingGuest::found_its_job() const {
  return answer_ && (answer_->kind == FrameKind::seated || answer_->kind == FrameKind::failure);
}

// A guest on rank 0's host takes the address by which other hosts reached rank 0. Its failure goes to the host,
// who tells it to all.
void MeetingGuest::answer_listen(const std::string& host_address, MemberTable& table) {
  const Endpoint near = Endpoint::near_end(host_.socket());
  const bool is_beside_host = near.is_loopback() || near.address() == Endpoint::far_end(host_.socket()).address();
  const absl::Status listening =
      listen_for_other_hosts(is_beside_host ? host_address : near.address(), self_, self_.member, table);
  host_.queue(
      {FrameKind::listening, Encoder().status(listening).text(self_.member.address).number(self_.member.port).take()});
}

absl::Status MeetingGuest::wrong_listener_error(const std::string& what) const {
  return absl::FailedPreconditionError(
      absl::StrCat("what listens at ", place_, " is ", what, ". Choose another port."));
}

absl::StatusOr<MemberTable> MeetingGuest::attend() {
  if (is_another_users(host_.socket())) return wrong_listener_error("another user's");
  MemberTable table = {.rank = self_.rank};
  absl::Status not_meshcomm = wrong_listener_error("not rank 0 of a meshcomm job");
  while (await_answer(self_.deadline + kVerdictDelay) && answer_) {
    const Frame frame = std::move(*answer_);
    answer_.reset();
    if (frame.kind == FrameKind::seated) {
      is_seated_ = true;
      host_name_ = frame.payload;
    } else if (frame.kind == FrameKind::listen && is_seated_) {
      answer_listen(frame.payload, table);
    } else if (frame.kind == FrameKind::table && decode_table(frame.payload, self_.size, table)) {
      return table;
    } else if (frame.kind == FrameKind::other_job) {
      return wrong_listener_error("rank 0 of another job");
    } else {
      const absl::Status failure = Decoder(frame.payload).status();
      return frame.kind == FrameKind::failure && !failure.ok() ? failure : not_meshcomm;
    }
  }
  if (host_.error() == EPROTO) return not_meshcomm;
  if (host_.ended()) return went_away_error(0, host_name_);
  return absl::DeadlineExceededError(absl::StrCat(describe_member(0, {.host_name = host_name_}), " did not answer at ",
                                                  place_, " during rendezvous. It may be stopped",
                                                  is_seated_ ? "." : ", or another program may hold the port."));
}

}  // namespace meshcomm::internal
