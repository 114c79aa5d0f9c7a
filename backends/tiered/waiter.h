#pragma once

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "meshcomm/backends/tiered/network.h"

namespace meshcomm::internal::tiered {

// One member's way of waiting in a group that spans hosts, and of finding out why a wait cannot end.
//
// A member often waits for one that only passes data on, so the one to blame may be another. Three things find it:
//  - A slow waiter asks those that it waits for what they called. Any disagreement shows on some such edge.
//  - Every member has had a control link to the hub since the set-up. In a slow collective the hub looks for members
//    that went away without entering it, and they look whether the hub did.
//  - At the deadline every member is asked, and those that have not entered the collective are named.
// So a sound group makes no links but those that its data needs.
//
// Only the thread that runs the call may use it.
class Waiter {
 public:
  Waiter(GroupRank rank, int size, GroupRank hub, Network& network, Links& links, GroupMonitor& monitor);

  absl::Span<const GroupRank> watched() const { return watched_; }  // The hub; or, for the hub, all the others.

  void begin_call(const CallContext& call);
  absl::Duration time_left() const;

  // Until the network's round is over.
  absl::Status await_round();

  // For a wait in shared memory, which does its own sleeping: the two things to do before each sleep, and its reports.
  // `awaited` and `held_up` are its own, to which the network's are added.
  void note_wait(std::vector<GroupRank> awaited, absl::Span<const uint64_t> held_up);
  absl::Status look_for_trouble();
  absl::Status report_lost(GroupRank peer);
  absl::Status report_disagreement(GroupRank peer, Chain chain);
  absl::Status report_timeout(std::vector<GroupRank> awaited);

 private:
  absl::Duration waited() const;
  bool is_gone(GroupRank peer) const { return monitor_.has_left(peer) || network_.standing(peer).retired; }
  std::optional<GroupRank> find_deserter() const;
  // Asks all members, again and again, until each is gone or `is_content` with its answer, or `limit` has passed.
  absl::Status call_the_roll(absl::Duration limit, absl::FunctionRef<bool(Progress)> is_content);
  absl::Status let_others_finish_earlier_calls();

  Network& network_;
  Links& links_;
  GroupMonitor& monitor_;
  std::vector<GroupRank> others_, watched_;
  absl::Duration began_, timeout_;
  absl::Duration next_questions_;  // This and the next are counted from began_.
  std::optional<absl::Duration> broken_at_;
};

// The monitor of a shared-memory communicator among some of the members, who have ranks of their own there.
class LocalMonitor final : public GroupMonitor {
 public:
  // On Lane::collectives, even its sends and recvs are parts of the group's collectives.
  LocalMonitor(std::vector<GroupRank> members, Lane lane, Waiter& waiter, GroupMonitor& group)
      : members_(std::move(members)), lane_(lane), waiter_(waiter), group_(group) {}

  absl::Status status() const override { return waiter_.look_for_trouble(); }
  bool has_left(GroupRank peer) override { return group_.has_left(in_group(peer)); }
  void note_wait(const Wait& wait) override { waiter_.note_wait(in_group(wait.awaited), wait.held_up); }

  absl::Status fail(absl::Status cause) override { return group_.fail(std::move(cause)); }
  absl::Status report_lost(GroupRank peer) override { return waiter_.report_lost(in_group(peer)); }
  absl::Status report_disagreement(GroupRank peer, Chain chain) override;
  absl::Status report_unequal_counts(GroupRank peer, int64_t sent, int64_t expected) override;
  absl::Status report_timeout(absl::Span<const GroupRank> awaited, absl::Duration timeout) override;

 private:
  GroupRank in_group(GroupRank peer) const { return members_[peer.value()]; }
  std::vector<GroupRank> in_group(absl::Span<const GroupRank> peers) const;

  const std::vector<GroupRank> members_;
  const Lane lane_;
  Waiter& waiter_;
  GroupMonitor& group_;
};

}  // namespace meshcomm::internal::tiered
