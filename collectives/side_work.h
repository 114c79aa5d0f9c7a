// Long work that a group's members do together beside the group's calls, such as a save. It has a thread of its own
// and talks over the control links, so it takes no turn among those calls, and its failure is not the group's.
#pragma once

#include <functional>
#include <future>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "meshcomm/collectives/first_cause.h"
#include "meshcomm/collectives/process_group.h"

namespace meshcomm::internal {

struct WorldContext;

// The side work of one world. Any thread may call any method.
class SideWork {
 public:
  static SideWork& of(const ProcessGroup& group);

  // `task` must hold no handle to a group or world, since dropping the last of those is what waits for it.
  absl::StatusOr<Work> start(const ProcessGroup& group, std::function<absl::Status()> task);
  // Waits for what was started for `group`, and logs a failure that nobody has waited for.
  void await(const ProcessGroup& group);
  // Waits for all, and refuses more. Gives the first failure that nobody has waited for.
  absl::Status finish();

  void abort(const absl::Status& cause) { aborted_.offer(cause); }
  absl::Status aborted() const { return aborted_.get(); }

 private:
  struct Task {
    uint64_t channel;
    std::shared_future<absl::Status> result;
    std::shared_ptr<std::atomic<bool>> failure_seen;
  };

  FirstCause aborted_;
  std::mutex mutex_;         // Guards the fields below. Never held while waiting.
  std::vector<Task> tasks_;  // Those that await() has not seen end.
  std::vector<Task> failures_;
  bool finished_ = false;
};

// One member's end of a conversation with the group's first member. It holds no handle, and works until the world has
// finished its side work.
class SideLink {
 public:
  using Texts = absl::StatusOr<std::vector<std::string>>;

  // All members give one `nonce`, which no other link has.
  SideLink(const ProcessGroup& group, uint64_t nonce, std::optional<absl::Duration> timeout);

  bool is_first() const { return is_first_; }
  std::string name_of(int member) const;  // "global rank 3 on HOST"
  absl::Status aborted() const { return work_.aborted(); }

  // One round, which all members make. The first waits until each has reported, died or run out of time. It passes
  // `decide` their texts or the first error, and each member gets its own text of the result, or that result's error.
  absl::StatusOr<std::string> consult(const absl::StatusOr<std::string>& mine, absl::FunctionRef<Texts(Texts)> decide);

 private:
  void send(int member, const absl::StatusOr<std::string>& text);
  absl::StatusOr<std::string> receive(int member, absl::Time deadline);

  WorldContext& world_;
  const SideWork& work_;
  const std::vector<GlobalRank> members_;
  const bool is_first_;
  const std::string topic_;
  const absl::Duration timeout_;
};

}  // namespace meshcomm::internal
