#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "meshcomm/collectives/wait_habit.h"
#include "meshcomm/core/forks.h"
#include "meshcomm/core/work.h"

namespace meshcomm::internal {

// Tasks that run one at a time and in order, on a server thread or on whichever thread waits for them first. Any thread
// may call any method.
class TaskQueue : public std::enable_shared_from_this<TaskQueue> {
 public:
  using Task = absl::AnyInvocable<absl::Status()>;

  // `failure_seen`, if given, is set when a Work's wait returns an error.
  explicit TaskQueue(std::shared_ptr<std::atomic<bool>> failure_seen, WaitHabit habit = WaitHabit())
      : failure_seen_(std::move(failure_seen)), habit_(habit) {}

  // Whether the caller is inside a task, of any queue.
  static bool is_in_task();

  // The task runs in the caller's floating-point mode, and what it holds is freed before its Work ends.
  Work push(Task task);
  // When true, all that the tasks wrote is visible to the caller.
  bool idle() const { return finished_.load(std::memory_order_acquire) == pushed_.load(std::memory_order_acquire); }
  void drain();
  // Leaves the tasks to the server, since it could not stop in the middle of one.
  bool drain_within(std::chrono::nanoseconds limit);

  // The server's loop. It returns after stop(), once no task is left.
  void serve();
  void stop();

 private:
  using Clock = WaitHabit::Clock;
  using Lock = std::unique_lock<std::mutex>;
  class Job;

  bool can_run_next() const { return !is_running_ && !jobs_.empty(); }
  void run_next(Lock& lock) noexcept;  // Or a task that threw would leave all the later ones waiting.
  void finish_through(uint64_t number);
  // Returns whether the server must be woken for that.
  bool make_due_by(Clock::time_point time);
  void wake_server_by(Clock::time_point time);
  void hurry() { wake_server_by(Clock::time_point()); }

  const std::shared_ptr<std::atomic<bool>> failure_seen_;
  const ForkCheck fork_;                             // A child has no server, and the tasks are its parent's.
  std::atomic<uint64_t> pushed_ = 0, finished_ = 0;  // Changed under the mutex.

  std::mutex mutex_;  // Guards the fields below.
  std::condition_variable for_server_, for_waiters_;
  std::deque<std::shared_ptr<Job>> jobs_;  // Not yet begun.
  bool is_running_ = false, is_stopping_ = false;
  WaitHabit habit_;
  Clock::time_point due_;                               // When the server is to begin the jobs.
  Clock::time_point alarm_ = Clock::time_point::max();  // When it will next look, unless it is woken.
};

}  // namespace meshcomm::internal
