#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/side_work.h"

namespace meshcomm::internal {

// What a World handle refers to. It owns the world's channels, and every handle to one of them keeps it alive.
//
// Dropping a group never waits. Its channel stays here until its work has ended and the peers have checked what it
// sent, so that close() can still report a failure.
class WorldState : public std::enable_shared_from_this<WorldState> {
 public:
  static absl::StatusOr<std::shared_ptr<WorldState>> create(std::unique_ptr<ControlPlane> control,
                                                            const Settings& settings, const WorldOptions& options);
  WorldState(std::unique_ptr<ControlPlane> control, const Settings& settings);
  ~WorldState();

  WorldContext& context() { return context_; }
  SideWork& side_work() { return side_work_; }
  const Allocator& allocator() const { return allocator_; }  // Empty unless the program brought one.
  std::shared_ptr<Channel> everyone() { return {shared_from_this(), everyone_}; }
  std::shared_ptr<Channel> transfers() { return {shared_from_this(), transfers_}; }
  absl::StatusOr<std::shared_ptr<Channel>> new_channel(std::vector<GlobalRank> members, std::string name,
                                                       uint64_t fingerprint);

  Traffic traffic();
  void abort(const absl::Status& cause);
  absl::Status close();
  // A call, blocking or started, is about to end with a group's failure. It may wait for the trace to be written.
  void note_failed_call(const absl::Status& failure);

 private:
  struct Failure {
    uint64_t channel;
    absl::Status cause;
    std::shared_ptr<std::atomic<bool>> seen;
  };

  // A call has ended with the loss of a rank. If the program makes no further call, those who wait for this rank are
  // in truth waiting for the lost one, so their knocks are answered with the same cause.
  struct Stranding {
    absl::Status cause;
    uint64_t calls;  // What calls_made() was.
    std::chrono::steady_clock::time_point from;
  };

  absl::StatusOr<Channel*> add_channel(std::vector<GlobalRank> members, std::string name);
  void drop(Channel* channel);
  std::vector<std::shared_ptr<Channel>> all_channels();
  void keep_failure(Channel& channel);  // Under mutex_.
  void fail_all(const absl::Status& cause);
  std::string abort_to_pass_on();  // As a notice; empty if there was none.

  uint64_t calls_made() const;  // Under mutex_. It rises with each operation and each new group.
  void answer_knock(GlobalRank from, uint64_t channel);  // Under mutex_.
  void on_notice(GlobalRank from, const std::string& bytes);
  std::string on_question(GlobalRank from, const std::string& bytes);

  WorldContext context_;
  SideWork side_work_;
  Allocator allocator_;
  Channel* everyone_ = nullptr;
  Channel* transfers_ = nullptr;

  std::mutex mutex_;  // Guards the fields below. Never held while waiting.
  std::map<uint64_t, std::shared_ptr<Channel>> channels_;
  std::map<uint64_t, uint64_t> groups_made_;  // For each set of members. All of them count alike.
  std::vector<Channel*> dropped_;
  absl::Status aborted_;
  std::vector<Failure> failures_;  // Of channels that are gone or closed.
  Traffic traffic_of_dropped_;
  uint64_t other_calls_ = 0;  // Groups made, and the operations of those that are gone.
  std::optional<Stranding> stranding_;

  std::once_flag closing_;
};

// "a forked child cannot `action` its parent's world."
[[gnu::cold]] absl::Status forked_child_error(const char* action);

}  // namespace meshcomm::internal
