#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>

#include <algorithm>
#include <map>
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
std::string name_in_runs(const std::vector<int>& ranks) {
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
    if (!watch(listener_, kListenerId, EPOLLIN)) return resource_error("wait for the other ranks");
    // A guest is then accepted along with its arrival, so a flood has no moment in which to evict it.
    set_option(listener_, IPPROTO_TCP, TCP_DEFER_ACCEPT, 1);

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
    if (failure_.ok()) send_table();
    over_ = true;
    serve_until([&] { return backed_up_.empty(); });
    MESHCOMM_RETURN_IF_ERROR(failure_);
    return std::move(table_);
  }

 private:
  using Id = uint64_t;  // Connections are numbered as they come.
  static constexpr Id kListenerId = 0;

  struct Guest {
    Id id;
    FrameSocket frames;
    int rank = -1;  // Until it is seated.
    bool dismissed = false;
  };

  bool all_came() const { return std::ssize(came_) == largest_size_; }

  bool watch(const FileDescriptor& socket, Id id, uint32_t events) {
    epoll_event event = {.events = events, .data = {.u64 = id}};
    return poller_.valid() && epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket.get(), &event) == 0;
  }

  // False if the deadline came first. A turn's work is for the sockets that are ready, however many there are in all.
  bool serve_until(absl::FunctionRef<bool()> done) {
    while (!done()) {
      pollfd any = {poller_.get(), POLLIN};
      poll_until({&any, 1}, deadline_);
      epoll_event events[256];
      const int count = epoll_wait(poller_.get(), events, std::size(events), 0);
      for (int index = 0; index < count; ++index) {
        const Id id = events[index].data.u64;
        if (id == kListenerId && listener_.valid()) accept_some();
        if (const auto found = guests_.find(id); found != guests_.end()) serve(found->second);
      }
      if (absl::Now() >= deadline_) return done();
    }
    return true;
  }

  // Not all that wait, so that a flood cannot keep the host from its guests.
  void accept_some() {
    for (size_t count = 0; count < kSpareConnections && !all_came(); ++count) {
      FileDescriptor socket = accept_from(listener_);
      const Id id = ++last_id_;
      if (!socket.valid() || !watch(socket, id, EPOLLIN | EPOLLOUT | EPOLLET)) {
        const int error = errno;
        // accept() runs out of descriptors before it looks whether anyone waits; only the first surely does.
        if (error == EAGAIN || count > 0 || (std::ssize(guests_) >= self_.size && evict_stranger())) return;
        stop_listening();
        deadline_ = absl::Now();
        return fail(resource_error(absl::StrCat("open a connection to each of ", self_.size, " ranks on ",
                                                describe_member(0, self_.member), " (see ulimit -n)"),
                                   error));
      }
      if (is_another_users(socket)) continue;
      strangers_.insert(id);
      serve(guests_.emplace(id, Guest{id, FrameSocket(std::move(socket))}).first->second);
      if (guests_.size() > self_.size + kSpareConnections) evict_stranger();
    }
  }

  bool evict_stranger() {
    if (strangers_.empty()) return false;
    hang_up(*strangers_.begin());
    return true;
  }

  void hang_up(Id id) {
    strangers_.erase(id);
    backed_up_.erase(id);
    guests_.erase(id);
  }

  void stop_listening() { listener_ = FileDescriptor(); }

  // `guest` may be gone afterwards.
  void serve(Guest& guest) {
    flush(guest);
    for (std::optional<Frame> frame; !guest.dismissed && (frame = guest.frames.receive(kStrangerFrameLimit));) {
      if (guest.rank < 0) {
        seat(guest, *frame);
      } else if (frame->kind == FrameKind::listening && yet_to_listen_.erase(guest.rank) != 0) {
        note_address(guest.rank, *frame);
      } else {
        guest.dismissed = true;  // No rank speaks out of turn.
      }
    }
    if (!guest.dismissed && !guest.frames.ended()) return;
    const int rank = guest.rank;
    hang_up(guest.id);
    if (rank >= 0 && !over_) fail(went_away_error(rank, table_.members[rank].host_name));
  }

  void seat(Guest& guest, const Frame& frame) {
    absl::StatusOr<Arrival> arrival = decode_arrival(frame);
    if (arrival.ok() && !same_secret(arrival->job, self_.job)) {
      guest.dismissed = true;
      return tell(guest, {FrameKind::other_job});
    }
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
    strangers_.erase(guest.id);
    table_.members[rank] = std::move(arrival->member);
    deadline_ = std::min(deadline_, arrival->deadline);
    tell(guest, {FrameKind::seated, self_.member.host_name});
  }

  void gather_addresses() {
    const auto is_local = [&](const Member& member) { return member.host_id == self_.member.host_id; };
    if (std::all_of(table_.members.begin(), table_.members.end(), is_local)) return;
    std::string address;
    for (const auto& [id, guest] : guests_) {
      if (guest.rank < 0) continue;
      yet_to_listen_.insert(guest.rank);
      const Endpoint near = Endpoint::near_end(guest.frames.socket());
      if (address.empty() || (!near.is_loopback() && !is_local(table_.members[guest.rank]))) address = near.address();
    }
    const absl::Status listening = listen_for_other_hosts(address, self_, table_.members[0], table_);
    if (!listening.ok()) return fail(with_context(listening, describe_member(0, self_.member)));

    tell_guests(FrameKind::listen, address);
    if (serve_until([&] { return !failure_.ok() || yet_to_listen_.empty(); })) return;
    fail(absl::DeadlineExceededError(name_in_runs({yet_to_listen_.begin(), yet_to_listen_.end()}) +
                                     " stopped answering during rendezvous."));
  }

  void note_address(int rank, const Frame& frame) {
    Member& member = table_.members[rank];
    Decoder fields(frame.payload);
    const absl::Status listening = fields.status();
    member.address = fields.text();
    member.port = fields.number(UINT16_MAX);
    if (!listening.ok()) fail(with_context(listening, describe_member(rank, member)));
  }

  void send_table() {
    std::string payload = encode_table(table_);
    if (payload.size() <= kFrameLimit) return tell_guests(FrameKind::table, std::move(payload));
    fail(absl::ResourceExhaustedError(absl::StrCat("the member table is above ", kFrameLimit >> 20, " MiB.")));
  }

  absl::Status missing_error() const {
    std::vector<int> missing;
    for (int rank = 0; rank < self_.size; ++rank) {
      if (!came_.contains(rank)) missing.push_back(rank);
    }
    return absl::DeadlineExceededError(
        absl::StrCat(name_in_runs(missing), " did not come to the rendezvous at ", place_, " in time: ", came_.size(),
                     " of ", self_.size, " ranks did. ",
                     wrong_tokens_ == 0 ? "" : absl::StrCat(wrong_tokens_, " more came with another MESHCOMM_TOKEN. "),
                     "Check that all were started with this address, or raise MESHCOMM_TIMEOUT."));
  }

  void flush(Guest& guest) {
    if (guest.frames.flush() == FrameSocket::Flush::done) {
      backed_up_.erase(guest.id);
    } else {
      backed_up_.insert(guest.id);
    }
  }

  void tell(Guest& guest, Frame frame) {
    guest.frames.queue(std::move(frame));
    flush(guest);
  }

  void tell_guests(FrameKind kind, std::string payload) {
    const auto shared = std::make_shared<std::string>(std::move(payload));
    for (auto& [id, guest] : guests_) {
      if (guest.rank < 0) continue;
      guest.frames.queue_shared(kind, shared);
      flush(guest);
    }
  }

  void dismiss(Guest& guest, const absl::Status& why) {
    tell(guest, {FrameKind::failure, Encoder().status(why).take()});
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
  const FileDescriptor poller_{epoll_create1(EPOLL_CLOEXEC)};
  Id last_id_ = kListenerId;
  std::map<Id, Guest> guests_;
  std::set<Id> strangers_;       // Not seated.
  std::set<Id> backed_up_;       // With bytes still to be sent to them.
  std::set<int> yet_to_listen_;  // By rank.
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
