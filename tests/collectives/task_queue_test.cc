// Which thread runs started work, and that it runs in order and to its end whoever does.
#include <future>
#include <numeric>
#include <random>

#include "meshcomm/collectives/progress_thread.h"
#include "tests/support/catch.h"
#include "tests/support/checks.h"

namespace meshcomm::internal {
namespace {

using std::chrono::milliseconds;

absl::Status nothing() { return absl::OkStatus(); }

TEST_CASE("a waiter runs the tasks up to its own that no server has begun") {
  const auto seen = std::make_shared<std::atomic<bool>>(false);
  const auto queue = std::make_shared<TaskQueue>(seen);
  std::vector<int> ran;
  std::vector<Work> works;
  for (const int task : {0, 1, 2}) {
    works.push_back(queue->push([&ran, task] {
      ran.push_back(TaskQueue::is_in_task() ? task : -1);
      return task == 0 ? absl::AbortedError("first") : absl::OkStatus();
    }));
  }
  CHECK(!works[0].done());
  CHECK(!queue->drain_within(milliseconds(1)));
  EXPECT_OK(works[1].wait());
  CHECK(ran == std::vector{0, 1});
  CHECK(!TaskQueue::is_in_task());
  CHECK((works[0].done() && !works[2].done() && !queue->idle()));

  CHECK(!*seen);
  EXPECT_ERROR(works[0].wait(), kAborted, "first");
  CHECK(*seen);
  queue->drain();
  CHECK((queue->idle() && works[2].done()));
}

TEST_CASE("a task runs though nobody waits for it, however many were waited for at once") {
  ProgressThread thread;
  for (const int prompt_waits : {0, WaitHabit::kFewestWaits, 1000, 1}) {
    for (int wait = 0; wait < prompt_waits; ++wait) EXPECT_OK(thread.push(nothing).wait());
    std::packaged_task<void()> task([] {});
    const std::future<void> ran = task.get_future();
    thread.push([task = std::move(task)]() mutable {
      task();
      return absl::OkStatus();
    });
    REQUIRE(ran.wait_for(std::chrono::seconds(60)) == std::future_status::ready);
  }
}

TEST_CASE("what a task holds is freed before its Work ends, and the Work outlives the thread") {
  const auto held = std::make_shared<int>();
  Work last;
  {
    ProgressThread thread;
    for (int wait = 0; wait < 200; ++wait) {
      EXPECT_OK(thread.push([held] { return absl::OkStatus(); }).wait());
      REQUIRE(held.use_count() == 1);
    }
    last = thread.push([] { return absl::AbortedError("last"); });
  }
  CHECK(last.done());
  EXPECT_ERROR(last.wait(), kAborted, "last");
}

TEST_CASE("tasks run once each, in order and one at a time, under any mix of waiters") {
  constexpr int kTasks = 3000;
  std::mt19937 random(GENERATE(1, 2, 3));
  std::vector<int> ran;
  std::vector<std::future<absl::Status>> other_waiters;
  {
    ProgressThread thread;
    for (int task = 0; task < kTasks; ++task) {
      const Work work = thread.push([&ran, task, yields = random() % 8 == 0] {
        if (yields) std::this_thread::yield();
        ran.push_back(task);
        return absl::OkStatus();
      });
      // Mostly a prompt wait, so that the habit comes and goes.
      const auto choice = random() % 64;
      if (choice < 2) other_waiters.push_back(std::async(std::launch::async, [work] { return work.wait(); }));
      if (choice == 2) std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
      if (choice == 3) thread.drain();
      if (choice == 4) REQUIRE(thread.drain_within(std::chrono::seconds(60)));
      if (choice > 6) EXPECT_OK(work.wait());
      if (choice == 3 || choice == 4 || choice > 6) REQUIRE(std::ssize(ran) == task + 1);
    }
  }
  for (auto& waiter : other_waiters) EXPECT_OK(waiter.get());
  std::vector<int> expected(kTasks);
  std::iota(expected.begin(), expected.end(), 0);
  CHECK(ran == expected);
}

}  // namespace
}  // namespace meshcomm::internal
