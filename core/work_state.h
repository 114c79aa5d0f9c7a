#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "meshcomm/core/forks.h"
#include "meshcomm/core/work.h"

namespace meshcomm::internal {

class WorkState {
 public:
  virtual ~WorkState() = default;
  virtual bool done() = 0;
  virtual absl::Status wait() = 0;
  virtual absl::Status wait_on(Stream stream) = 0;
};

absl::Status forked_waiter_error();

// For what succeeded before its Work was needed. It allocates nothing.
Work finished_work();

// Work that a host thread does, under a deadline of its own, and then finishes.
class HostWork final : public WorkState {
 public:
  // `failure_seen` is set when a wait returns an error.
  explicit HostWork(std::shared_ptr<std::atomic<bool>> failure_seen) : failure_seen_(std::move(failure_seen)) {}

  void finish(absl::Status result);

  bool done() override;
  absl::Status wait() override;
  absl::Status wait_on(Stream) override { return wait(); }

 private:
  const std::shared_ptr<std::atomic<bool>> failure_seen_;
  const ForkCheck fork_;  // A child does not have the thread that would finish it.
  std::mutex mutex_;
  std::condition_variable finished_;
  std::optional<absl::Status> result_;  // Guarded by mutex_.
};

}  // namespace meshcomm::internal
