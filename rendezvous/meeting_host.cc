#include <algorithm>
#include <list>
#include <set>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/meeting.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {
namespace {

// How long a failed meeting stays open, so that ranks a little behind hear why instead of finding nobody.
constexpr absl::Duration kLinger = absl::Seconds(2);

// "global rank 3", or "global ranks 1, 3-6".
std::string list_ranks(const std::vector<int>& ranks) {
  constexpr size_t kMostRuns = 100;
  std::vector<std::string> runs;
  size_t first = 0;
  for (size_t last = 0; last < ranks.size() && runs.size() < kMostRuns; ++last) {
    if (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) continue;
    runs.push_back(first == last ? absl::StrCat(ranks[first])
                                 : absl::StrCat(ranks[first], last == first + 1 ? ", " : "-", ranks[last]));
    first = last + 1;
  }
  if (first < ranks.size()) runs.push_back(absl::StrCat("and ", ranks.size() - first, " more"));
  return absl::StrCat(ranks.size() == 1 ? "global rank " : "global ranks ", absl::StrJoin(runs, ", "));
}

class Host {
 public:
  Host(FileDescriptor listener, const Arrival& self, std::string place)
      : self_(self), place_(std::move(place)), listener_(std::move(listener)), deadline_(self.deadline) {
    table_.members.resize(self.size);
    table_.members[0] = self.member;
  }

  absl::StatusOr<MemberTable> run() {
    MESHCOMM_ASSIGN_OR_RETURN(table_.secret, random_secret());
    if (!serve_until([&] { return !failure_.ok() || all_came(); })) {
      stop_listening();
      fail(missing_error());
    } else if (!failure_.ok()) {
      deadline_ = std::min(deadline_, absl::Now() + kLinger);
      serve_until([&] { return all_came(); });
    }
    stop_listening();
    deadline_ = std::max(deadline_, absl::Now() + kLinger);  // A rank that came at the last moment is not late.
    if (failure_.ok()) gather_addresses();
    if (failure_.ok()) tell_guests(FrameKind::table, encode_table(table_));
    over_ = true;
    serve_until(
        [&] { return ranks_where([](const Guest& guest) { return guest.frames.unsent_bytes() != 0; }).empty(); });
    MESHCOMM_RETURN_IF_ERROR(failure_);
    return std::move(table_);
  }

 private:
  struct Guest {
    FrameSocket frames;
    int rank = -1;  // Until it is seated.
    bool dismissed = false;
  };

  bool all_came() const { return std::ssize(came_) == largest_size_; }

  std::vector<int> ranks_where(absl::FunctionRef<bool(const Guest&)> holds) const {
    std::vector<int> ranks;
    for (const Guest& guest : guests_) {
      if (guest.rank >= 0 && holds(guest)) ranks.push_back(guest.rank);
    }
    std::sort(ranks.begin(), ranks.end());
    return ranks;
  }

  // False if the deadline came first.
  bool serve_until(absl::FunctionRef<bool()> done) {
    while (!done()) {
      std::vector<pollfd> sockets = {{listener_.get(), POLLIN}};
      for (const Guest& guest : guests_) {
        const short events = guest.frames.unsent_bytes() == 0 ? POLLIN : POLLIN | POLLOUT;
        sockets.push_back({guest.frames.socket().get(), events});
      }
      poll_until(absl::MakeSpan(sockets), deadline_);
      size_t index = 0;
      for (Guest& guest : guests_) {
        if (sockets[++index].revents != 0) serve(guest);
      }
      guests_.remove_if([](const Guest& guest) { return guest.dismissed; });
      if (sockets[0].revents != 0) accept_some();
      if (absl::Now() >= deadline_) return done();
    }
    return true;
  }

  // Not all that wait, so that a flood cannot keep the host from its guests.
  void accept_some() {
    for (size_t count = 0; count < kSpareConnections && !all_came(); ++count) {
      FileDescriptor socket = accept_from(listener_);
      if (!socket.valid()) {
        const int error = errno;
        // accept() runs out of descriptors before it looks whether anyone waits; only the first surely does.
        if (error == EAGAIN || count > 0 || (std::ssize(guests_) >= self_.size && evict_stranger())) return;
        stop_listening();
        deadline_ = absl::Now();
        return fail(resource_error(absl::StrCat("open a connection to each of ", self_.size, " ranks on ",
                                                describe_member(0, self_.member), " (see ulimit -n)"),
                                   error));
      }
      serve(guests_.emplace_back(Guest{FrameSocket(std::move(socket))}));
      if (guests_.back().dismissed) guests_.pop_back();
      if (guests_.size() > self_.size + kSpareConnections) evict_stranger();
    }
  }

  bool evict_stranger() {
    const auto oldest = std::find_if(guests_.begin(), guests_.end(), [](const Guest& guest) { return guest.rank < 0; });
    if (oldest == guests_.end()) return false;
    guests_.erase(oldest);
    return true;
  }

  void stop_listening() { listener_ = FileDescriptor(); }

  void serve(Guest& guest) {
    guest.frames.flush();
    if (const std::optional<Frame> frame = guest.frames.receive(kStrangerFrameLimit)) {
      if (guest.rank < 0) return seat(guest, *frame);
      Decoder fields(frame->payload);
      table_.members[guest.rank].address = fields.text();
      table_.members[guest.rank].port = fields.number(UINT16_MAX);
    } else if (guest.frames.ended()) {
      guest.dismissed = true;
      if (guest.rank >= 0 && !over_) fail(went_away_error(guest.rank, table_.members[guest.rank].host_name));
    }
  }

  void seat(Guest& guest, const Frame& frame) {
    absl::StatusOr<Arrival> arrival = decode_arrival(frame);
    if (arrival.ok() && !same_secret(arrival->token, self_.token)) {
      ++wrong_tokens_;
      arrival = absl::PermissionDeniedError(
          "MESHCOMM_TOKEN is not the same on both. Give all ranks of a job one value, and each job its own port.");
    }
    if (!arrival.ok()) {
      return dismiss(guest, with_context(arrival.status(), "global rank 0 at " + place_ + " refused this process"));
    }

    const int rank = arrival->rank;
    const bool is_new = came_.insert(rank).second;
    largest_size_ = std::max(largest_size_, arrival->size);
    if (arrival->size != self_.size) {
      fail(absl::FailedPreconditionError(
          absl::StrCat("ranks disagree about the world's size: ", describe_member(0, self_.member), " says ",
                       self_.size, ", and ", describe_member(rank, arrival->member), " says ", arrival->size, ".")));
    } else if (!is_new) {
      const Member& first = table_.members[rank];
      fail(absl::FailedPreconditionError(absl::StrCat("two processes claim global rank ", rank, ": pid ",
                                                      first.process_id, " on ", first.host_name, " and pid ",
                                                      arrival->member.process_id, " on ", arrival->member.host_name,
                                                      ". Give each process its own rank, and each job its own port.")));
    }
    if (!failure_.ok()) return dismiss(guest, failure_);

    guest.rank = rank;
    table_.members[rank] = std::move(arrival->member);
    deadline_ = std::min(deadline_, arrival->deadline);
    tell(guest, FrameKind::seated, self_.member.host_name);
  }

  void gather_addresses() {
    const auto is_local = [&](const Member& member) { return member.host_id == self_.member.host_id; };
    if (std::all_of(table_.members.begin(), table_.members.end(), is_local)) return;
    std::string address;
    for (const Guest& guest : guests_) {
      const Endpoint near = Endpoint::near_end(guest.frames.socket());
      if (guest.rank >= 0 && (address.empty() || !near.is_loopback())) address = near.address();
    }
    const absl::Status listening = listen_for_other_hosts(address, table_.members[0], table_);
    if (!listening.ok()) return fail(with_context(listening, describe_member(0, self_.member)));

    tell_guests(FrameKind::listen, address);
    const auto is_silent = [&](const Guest& guest) { return table_.members[guest.rank].port == 0; };
    if (serve_until([&] { return !failure_.ok() || ranks_where(is_silent).empty(); })) return;
    fail(absl::DeadlineExceededError(list_ranks(ranks_where(is_silent)) + " stopped answering during rendezvous."));
  }

  absl::Status missing_error() const {
    std::vector<int> missing;
    for (int rank = 0; rank < self_.size; ++rank) {
      if (!came_.contains(rank)) missing.push_back(rank);
    }
    return absl::DeadlineExceededError(
        absl::StrCat(list_ranks(missing), " did not come to the rendezvous at ", place_, " in time: ", came_.size(),
                     " of ", self_.size, " ranks did. ",
                     wrong_tokens_ == 0 ? "" : absl::StrCat(wrong_tokens_, " more came with another MESHCOMM_TOKEN. "),
                     "Check that all were started with this address, or raise MESHCOMM_TIMEOUT."));
  }

  static void tell(Guest& guest, FrameKind kind, std::string payload) {
    guest.frames.queue({kind, std::move(payload)});
    guest.frames.flush();
  }

  void tell_guests(FrameKind kind, const std::string& payload) {
    for (Guest& guest : guests_) {
      if (guest.rank >= 0) tell(guest, kind, payload);
    }
  }

  static void dismiss(Guest& guest, const absl::Status& why) {
    tell(guest, FrameKind::failure, Encoder().status(why).take());
    guest.dismissed = true;
  }

  // Keeps the first failure, and tells it to all who are seated.
  void fail(absl::Status why) {
    if (!failure_.ok()) return;
    failure_ = std::move(why);
    tell_guests(FrameKind::failure, Encoder().status(failure_).take());
  }

  const Arrival& self_;
  const std::string place_;
  FileDescriptor listener_;
  absl::Time deadline_;
  std::list<Guest> guests_;  // Oldest first.
  std::set<int> came_ = {0};
  int largest_size_ = self_.size;  // That any rank has claimed.
  int wrong_tokens_ = 0;
  MemberTable table_;
  absl::Status failure_;
  bool over_ = false;  // Guests have their answer, and may hang up.
};

}  // namespace

absl::StatusOr<MemberTable> host_meeting(FileDescriptor listener, const Arrival& self, const std::string& place) {
  return Host(std::move(listener), self, place).run();
}

}  // namespace meshcomm::internal
