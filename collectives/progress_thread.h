#pragma once

#include <mutex>
#include <thread>

#include "meshcomm/collectives/task_queue.h"

namespace meshcomm::internal {

// A TaskQueue with a server, which starts with the first task. Dropping it finishes those that are left.
class ProgressThread {
 public:
  explicit ProgressThread(std::shared_ptr<std::atomic<bool>> failure_seen = {}, WaitHabit habit = WaitHabit())
      : queue_(std::make_shared<TaskQueue>(std::move(failure_seen), habit)) {}
  ProgressThread(const ProgressThread&) = delete;
  ~ProgressThread() {
    if (!thread_.joinable()) return;
    queue_->stop();
    thread_.join();
  }

  Work push(TaskQueue::Task task) {
    std::call_once(started_, [this] { thread_ = std::thread([this] { queue_->serve(); }); });
    return queue_->push(std::move(task));
  }
  bool idle() const { return queue_->idle(); }
  void drain() { queue_->drain(); }
  bool drain_within(std::chrono::nanoseconds limit) { return queue_->drain_within(limit); }

 private:
  const std::shared_ptr<TaskQueue> queue_;  // Its Works share it, since they may outlive this.
  std::once_flag started_;
  std::thread thread_;
};

}  // namespace meshcomm::internal
