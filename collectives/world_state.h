#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "meshcomm/collectives/channel.h"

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
  std::shared_ptr<Channel> everyone() { return {shared_from_this(), everyone_}; }
  std::shared_ptr<Channel> transfers() { return {shared_from_this(), transfers_}; }
  absl::StatusOr<std::shared_ptr<Channel>> new_channel(std::vector<GlobalRank> members, std::string name,
                                                       uint64_t fingerprint);

  Traffic traffic();
  void abort(const absl::Status& cause);
  absl::Status close();

 private:
  struct Failure {
    absl::Status cause;
    std::shared_ptr<std::atomic<bool>> seen;
  };

  absl::StatusOr<Channel*> add_channel(std::vector<GlobalRank> members, std::string name);
  void drop(Channel* channel);
  std::vector<std::shared_ptr<Channel>> all_channels();
  void keep_failure(Channel& channel);  // Under mutex_.
  void fail_all(const absl::Status& cause);

  void on_notice(const std::string& bytes);
  std::string on_question(GlobalRank from, const std::string& bytes);

  WorldContext context_;
  Channel* everyone_ = nullptr;
  Channel* transfers_ = nullptr;

  std::mutex mutex_;  // Guards the fields below. Never held while waiting.
  std::map<uint64_t, std::shared_ptr<Channel>> channels_;
  std::map<uint64_t, uint64_t> groups_made_;  // For each set of members. All of them count alike.
  std::vector<Channel*> dropped_;
  absl::Status aborted_;
  std::vector<Failure> failures_;  // Of channels that are gone or closed.
  Traffic traffic_of_dropped_;

  std::once_flag closing_;
};

}  // namespace meshcomm::internal
