// Mailboxes, questions and the status of peers, on top of the switchboard's frames.
#include "meshcomm/rendezvous/linked_plane.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/switchboard.h"

namespace meshcomm::internal {
namespace {

absl::Status closed_error() { return absl::FailedPreconditionError("the world is closed."); }

class LinkedPlane final : public ControlPlane {
 public:
  LinkedPlane(int rank, std::vector<Member> members, std::unique_ptr<Switchboard> switchboard, LauncherLine launcher)
      : rank_(rank),
        members_(std::move(members)),
        switchboard_(std::move(switchboard)),
        launcher_(std::move(launcher)),
        peers_(members_.size()) {
    launcher_.tell(Standing::in, rank_);
  }
  ~LinkedPlane() override { leave(absl::OkStatus(), ""); }

  GlobalRank rank() const override { return GlobalRank(rank_); }
  absl::Span<const Member> members() const override { return members_; }

  void start(Handlers handlers) override {
    handlers_ = std::move(handlers);
    if (!switchboard_) return;
    switchboard_->start({[this](int peer, Frame frame) { on_frame(peer, std::move(frame)); },
                         [this](int peer, const Switchboard::Departure& news) { on_departure(peer, news); }});
  }

  void send(GlobalRank to, const std::string& topic, Message message) override {
    route(to.value(), {FrameKind::message, std::move(message.payload), topic, std::move(message.descriptor)});
  }

  absl::StatusOr<Message> receive(GlobalRank from, const std::string& topic, absl::Time deadline,
                                  absl::FunctionRef<absl::Status()> interrupted) override {
    watch(from.value());
    std::unique_lock lock(mutex_);
    PeerState& peer = peers_[from.value()];
    const auto settled = [&] { return left_ || peer.mail.contains(topic) || !peer.status.ok(); };
    while (!settled()) {
      const uint64_t seen = interrupts_;
      lock.unlock();
      const absl::Status interruption = interrupted();
      lock.lock();
      if (settled()) break;
      MESHCOMM_RETURN_IF_ERROR(interruption);
      if (!wait_until(lock, deadline, [&] { return settled() || interrupts_ != seen; })) return late_error(from);
    }
    if (left_) return closed_error();
    const auto oldest = peer.mail.lower_bound(topic);
    if (oldest == peer.mail.end() || oldest->first != topic) return peer.status;
    Frame frame = std::move(peer.mail.extract(oldest).mapped());
    MESHCOMM_RETURN_IF_ERROR(check_whole(from, frame));
    return Message{std::move(frame.payload), std::move(frame.descriptor)};
  }

  void interrupt() override {
    change([&] { ++interrupts_; });
  }

  void notify(GlobalRank to, std::string notice) override { route(to.value(), {FrameKind::notice, std::move(notice)}); }

  std::vector<absl::StatusOr<std::string>> ask(absl::Span<const GlobalRank> peers, const std::string& question,
                                               absl::Time deadline) override {
    // The number of the inquiry is the topic of its questions and answers.
    std::unique_lock lock(mutex_);
    const std::string number = std::to_string(inquiry_count_++);
    const std::map<int, Frame>& answers = inquiries_[number];
    lock.unlock();
    for (const GlobalRank peer : peers) route(peer.value(), {FrameKind::question, question, number});
    lock.lock();

    std::vector<absl::StatusOr<std::string>> results;
    results.reserve(peers.size());
    for (const GlobalRank peer : peers) {
      const absl::Status& status = peers_[peer.value()].status;
      wait_until(lock, deadline, [&] { return left_ || answers.contains(peer.value()) || !status.ok(); });
      if (const auto answer = answers.find(peer.value()); answer == answers.end()) {
        results.emplace_back(left_ ? closed_error() : status.ok() ? late_error(peer) : status);
      } else if (const absl::Status whole = check_whole(peer, answer->second); !whole.ok()) {
        results.emplace_back(whole);
      } else {
        results.emplace_back(answer->second.payload);
      }
    }
    inquiries_.erase(number);
    return results;
  }

  absl::Status peer_status(GlobalRank peer) override {
    watch(peer.value());
    std::scoped_lock lock(mutex_);
    return peers_[peer.value()].status;
  }

  void note_failure() override { launcher_.tell(Standing::out, rank_); }

  void leave(const absl::Status& cause, const std::string& last_notice) override {
    std::scoped_lock one_leaver(leave_mutex_);
    bool had_left = false;
    change([&] { had_left = std::exchange(left_, true); });
    if (had_left || !switchboard_) return;
    launcher_.tell(Standing::out, rank_);
    switchboard_->leave(cause, last_notice);
  }

 private:
  struct PeerState {
    absl::Status status;
    std::multimap<std::string, Frame> mail;  // By topic, oldest first.
    bool watched = false;
  };

  void change(absl::FunctionRef<void()> edit) {
    {
      std::scoped_lock lock(mutex_);
      edit();
    }
    changed_.notify_all();
  }

  bool wait_until(std::unique_lock<std::mutex>& lock, absl::Time deadline, absl::FunctionRef<bool()> ready) {
    while (!ready()) {
      const absl::Duration left = deadline - absl::Now();
      if (left <= absl::ZeroDuration()) return false;
      changed_.wait_for(lock, absl::ToChronoNanoseconds(std::min(left, absl::Hours(1))));
    }
    return true;
  }

  void watch(int peer) {
    std::unique_lock lock(mutex_);
    if (peer == rank_ || std::exchange(peers_[peer].watched, true)) return;
    lock.unlock();
    switchboard_->watch(peer);
  }

  void route(int to, Frame frame) {
    if (to == rank_) return on_frame(to, std::move(frame));
    switchboard_->send(to, std::move(frame));
  }

  void on_frame(int from, Frame frame) {
    const std::string topic = frame.topic;
    if (frame.kind == FrameKind::message) {
      change([&] { peers_[from].mail.emplace(topic, std::move(frame)); });
    } else if (frame.kind == FrameKind::answer) {
      change([&] {
        const auto inquiry = inquiries_.find(topic);
        if (inquiry != inquiries_.end()) inquiry->second.emplace(from, std::move(frame));
      });
    } else if (frame.kind == FrameKind::question) {
      Frame answer = {.kind = FrameKind::answer, .topic = topic, .oversize = frame.oversize};
      if (handlers_.on_question && !frame.oversize)
        answer.payload = handlers_.on_question(GlobalRank(from), frame.payload);
      route(from, std::move(answer));
    } else if (frame.kind == FrameKind::notice && handlers_.on_notice && !frame.oversize) {
      handlers_.on_notice(GlobalRank(from), frame.payload);
    }
  }

  void on_departure(int peer, const Switchboard::Departure& departure) {
    // A dying process closes its sockets before its parent hears of it, so this rank's exit could overtake it.
    if (!departure.said_goodbye && !std::exchange(reported_death_, true)) launcher_.tell(Standing::out, peer);
    change([&] { peers_[peer].status = departure.status; });
    if (handlers_.on_departure) handlers_.on_departure(GlobalRank(peer));
  }

  absl::Status late_error(GlobalRank peer) const {
    return absl::DeadlineExceededError(describe(peer) + " did not answer in time.");
  }

  absl::Status check_whole(GlobalRank from, const Frame& frame) const {
    if (frame.oversize) {
      return absl::ResourceExhaustedError(absl::StrCat("a control message exchanged with ", describe(from),
                                                       " is above the limit of ", kFrameLimit >> 20, " MiB."));
    }
    if (frame.descriptor_lost) {
      return absl::ResourceExhaustedError(absl::StrCat("could not take a descriptor from ", describe(from),
                                                       ". Raise the limit on open files (ulimit -n)."));
    }
    return absl::OkStatus();
  }

  const int rank_;
  const std::vector<Member> members_;
  const std::unique_ptr<Switchboard> switchboard_;  // None in a world of one.
  const LauncherLine launcher_;
  Handlers handlers_;
  bool reported_death_ = false;  // The control thread's own.
  std::mutex leave_mutex_;       // A second leave() returns only when the first has.

  std::mutex mutex_;  // Guards all below. Never held while the switchboard or a handler is called.
  std::condition_variable changed_;
  std::vector<PeerState> peers_;
  std::map<std::string, std::map<int, Frame>> inquiries_;  // The answers so far to each ask() under way.
  uint64_t inquiry_count_ = 0;
  uint64_t interrupts_ = 0;
  bool left_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ControlPlane>> make_control_plane(MemberTable table, const LogSettings& log,
                                                                 LauncherLine launcher) {
  const int rank = table.rank;
  std::vector<Member> members = table.members;
  std::unique_ptr<Switchboard> switchboard;
  if (members.size() > 1) {
    MESHCOMM_ASSIGN_OR_RETURN(switchboard, Switchboard::create(std::move(table), Log(GlobalRank(rank), log)));
  }
  return std::make_unique<LinkedPlane>(rank, std::move(members), std::move(switchboard), std::move(launcher));
}

}  // namespace meshcomm::internal
