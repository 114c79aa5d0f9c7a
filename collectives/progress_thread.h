#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace meshcomm::internal {

// Runs tasks in order on a thread that starts with the first of them. Dropping it finishes those that are left.
class ProgressThread {
 public:
  ~ProgressThread();

  // Whether the caller is one, of any group.
  static bool is_current();

  void push(std::function<void()> task);
  // When true, all that the tasks wrote is visible to the caller.
  bool idle() const { return unfinished_.load(std::memory_order_acquire) == 0; }
  void drain();
  bool drain_within(std::chrono::nanoseconds limit);

 private:
  void loop();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;  // Guarded by mutex_.
  bool stopping_ = false;                    // Guarded by mutex_.
  std::atomic<int> unfinished_ = 0;          // Changed under mutex_.
  std::thread thread_;
};

}  // namespace meshcomm::internal
