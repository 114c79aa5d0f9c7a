#include "meshcomm/collectives/task_queue.h"

#include <algorithm>
#include <cfenv>
#include <utility>

#include "meshcomm/core/work_state.h"

namespace meshcomm::internal {
namespace {
thread_local bool in_task = false;
}

class TaskQueue::Job final : public WorkState {
 public:
  Job(std::shared_ptr<TaskQueue> queue, Task task) : queue(std::move(queue)), task(std::move(task)) {
    fegetmode(&mode);
  }

  bool done() override {
    if (queue->fork_.in_child() || queue->finished_.load(std::memory_order_acquire) >= number) return true;
    // A caller that polls will not run it. Only once, or it would keep the lock from the server.
    if (!was_polled.exchange(true, std::memory_order_relaxed)) {
      const Lock lock(queue->mutex_);
      queue->hurry();
    }
    return false;
  }

  absl::Status wait_on(Stream) override { return wait(); }

  absl::Status wait() override {
    if (queue->fork_.in_child()) return forked_waiter_error();
    queue->finish_through(number);
    if (queue->failure_seen_ && !result.ok()) *queue->failure_seen_ = true;
    return result;
  }

  const std::shared_ptr<TaskQueue> queue;
  Task task;
  femode_t mode;        // Or ranks whose reductions ran on different threads could get different bits.
  uint64_t number = 0;  // Counting from 1.
  absl::Status result;
  std::atomic<bool> was_polled = false;
};

bool TaskQueue::is_in_task() { return in_task; }

Work TaskQueue::push(Task task) {
  auto job = std::make_shared<Job>(shared_from_this(), std::move(task));
  Lock lock(mutex_);
  job->number = pushed_.load(std::memory_order_relaxed) + 1;
  pushed_.store(job->number, std::memory_order_release);
  if (jobs_.empty()) due_ = Clock::time_point::max();
  jobs_.push_back(job);
  const Clock::time_point now = Clock::now();
  if (make_due_by(now + habit_.note_start(now))) {
    lock.unlock();
    for_server_.notify_one();
    lock.lock();
    habit_.note_return(Clock::now());
  }
  return Work(std::move(job));
}

bool TaskQueue::make_due_by(Clock::time_point time) {
  due_ = std::min(due_, time);
  return std::exchange(alarm_, std::min(alarm_, due_)) > due_;
}

void TaskQueue::wake_server_by(Clock::time_point time) {
  if ((can_run_next() || is_stopping_) && make_due_by(time)) for_server_.notify_one();
}

void TaskQueue::run_next(Lock& lock) noexcept {
  const std::shared_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  is_running_ = true;
  lock.unlock();
  const bool was_in_task = std::exchange(in_task, true);
  femode_t own_mode;
  fegetmode(&own_mode);
  fesetmode(&job->mode);
  job->result = job->task();
  fesetmode(&own_mode);
  job->task = nullptr;
  in_task = was_in_task;
  lock.lock();
  is_running_ = false;
  finished_.store(job->number, std::memory_order_release);
  for_waiters_.notify_all();
}

void TaskQueue::finish_through(uint64_t number) {
  Lock lock(mutex_);
  habit_.note_wait(Clock::now(), number == pushed_);
  while (finished_ < number) can_run_next() ? run_next(lock) : for_waiters_.wait(lock);
  if (number < pushed_) habit_.note_return(Clock::now());
  wake_server_by(due_);  // It may have found this thread in a task, and gone to sleep.
}

void TaskQueue::drain() {
  while (!idle() && !fork_.in_child()) finish_through(pushed_);
}

bool TaskQueue::drain_within(std::chrono::nanoseconds limit) {
  Lock lock(mutex_);
  hurry();
  return for_waiters_.wait_for(lock, limit, [this] { return idle(); });
}

void TaskQueue::serve() {
  Lock lock(mutex_);
  while (!is_stopping_ || !idle()) {
    const bool is_due = Clock::now() >= due_;
    if (is_due && can_run_next()) {
      alarm_ = Clock::time_point();  // It needs no waking.
      run_next(lock);
    } else if (is_due) {
      alarm_ = Clock::time_point::max();
      for_server_.wait(lock);
    } else {
      // Even if a waiter has taken the job, since then the next ones need not wake this thread.
      const Clock::time_point alarm = alarm_ = due_;
      for_server_.wait_until(lock, alarm);
    }
  }
}

void TaskQueue::stop() {
  const Lock lock(mutex_);
  is_stopping_ = true;
  hurry();
}

}  // namespace meshcomm::internal
