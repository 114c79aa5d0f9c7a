#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "meshcomm/backends/communicator.h"
#include "meshcomm/collectives/wait_watch.h"

namespace meshcomm::internal {

// How long a member waits to hear of a failure that another may have found.
inline constexpr absl::Duration kNoticeTime = absl::Milliseconds(250);

// A group's first failure, and the enquiries among its members that turn a backend's report into a diagnosis. A cause
// is shown on every member, so it names ranks outright and never says "this rank". Any thread may call any method.
class GroupHealth final : public GroupMonitor {
 public:
  // `end_waits` is called once, when the group fails.
  GroupHealth(WorldContext& world, const Roster& roster, uint64_t channel, const FlightRecorder& recorder,
              std::function<void()> end_waits);

  bool failed() const { return cause_.is_set(); }
  absl::Status status() const override { return cause_.get(); }
  bool has_left(GroupRank peer) override;
  void note_wait(const Wait& wait) override { waits_.note(wait); }
  WaitWatch& waits() { return waits_; }

  absl::Status fail(absl::Status cause) override;
  absl::Status report_lost(GroupRank peer) override;
  absl::Status report_disagreement(GroupRank peer, Chain chain) override;
  absl::Status report_unequal_counts(GroupRank peer, int64_t sent, int64_t expected) override;
  absl::Status report_timeout(absl::Span<const GroupRank> awaited, absl::Duration timeout) override;
  absl::Status report_unequal_counts(GroupRank sender, GroupRank receiver, int64_t sent, int64_t expected);
  // Names the call that is about to be reported, when that may not be the latest: a host runs ahead of its GPU.
  void blame(const std::string& call) { blamed_.offer(absl::UnknownError(call)); }

  // Fails the group with a cause that the other members are being told by someone else.
  bool adopt(const absl::Status& cause);

  // Set once the user has been given the failure, so that close() need not repeat it.
  const std::shared_ptr<std::atomic<bool>>& seen() const { return seen_; }

  // Answers to other members' questions.
  std::string history(Chain chain, GroupRank peer) const;
  // all_reduce(float32[4], sum) on the world group (global ranks 0,1). Of a batch, the operation that is held up.
  std::string current_call(std::optional<GroupRank> peer = {}) const;

 private:
  bool take(const absl::Status& cause, bool tell_members);
  void await_notice();
  std::string name(GroupRank member) const { return world_.control->describe(roster_.member(member)); }

  WorldContext& world_;
  const Roster& roster_;
  const uint64_t channel_;
  const FlightRecorder& recorder_;
  const std::function<void()> end_waits_;
  WaitWatch waits_{world_, roster_, channel_, recorder_};
  FirstCause cause_;
  FirstCause blamed_;  // Only its message.
  const std::shared_ptr<std::atomic<bool>> seen_ = std::make_shared<std::atomic<bool>>(false);
};

// Whether a group's failure comes from a rank that died or left the world.
bool is_loss_of_rank(const absl::Status& cause);

}  // namespace meshcomm::internal
