// Which thread runs started work, and that it runs in order and to its end whoever does.
#include <cfenv>
#include <future>
#include <numeric>
#include <random>

#include "meshcomm/collectives/progress_thread.h"
#include "tests/support/catch.h"
#include "tests/support/checks.h"
#include "tests/support/processes.h"

namespace meshcomm::internal {
namespace {

using std::chrono::milliseconds;

absl::Status nothing() { return absl::OkStatus(); }

void wait_at_once(ProgressThread& thread, int times) {
  for (int time = 0; time < times; ++time) EXPECT_OK(thread.push(nothing).wait());
}

// Pushes a task that nobody waits for. The future has the time at which it ran.
std::future<WaitHabit::Clock::time_point> leave_alone(ProgressThread& thread) {
  std::packaged_task<WaitHabit::Clock::time_point()> task(WaitHabit::Clock::now);
  auto ran = task.get_future();
  thread.push([task = std::move(task)]() mutable {
    task();
    return absl::OkStatus();
  });
  return ran;
}

template <class Future>
bool comes(const Future& future) {
  return future.wait_for(std::chrono::seconds(60)) == std::future_status::ready;
}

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
    wait_at_once(thread, prompt_waits);
    REQUIRE(comes(leave_alone(thread)));
  }
}

TEST_CASE("a task runs after one that its waiter was in when the server looked") {
  ProgressThread thread;
  for (int round = 0; round < 5; ++round) {
    wait_at_once(thread, 300);
    const Work first = thread.push([] {
      std::this_thread::sleep_for(10 * WaitHabit::kLongestKept);
      return absl::OkStatus();
    });
    const auto second = leave_alone(thread);
    EXPECT_OK(first.wait());
    REQUIRE(comes(second));
  }
}

TEST_CASE("the server holds back for a caller that waits at once") {
  // Under a sanitizer, a slow processor cannot get from a push to its wait within the usual limit.
  ProgressThread thread({}, WaitHabit(20 * WaitHabit::kAtOnce));
  // A busy machine can break the habit, but not every time. It can only make a task later.
  int held_in_a_row = 0;
  for (int round = 0; round < 1000 && held_in_a_row < 10; ++round) {
    wait_at_once(thread, 100);
    const auto pushed = WaitHabit::Clock::now();
    auto ran = leave_alone(thread);
    REQUIRE(comes(ran));
    held_in_a_row = ran.get() - pushed >= 30 * WaitHabit::kHandOver ? held_in_a_row + 1 : 0;
  }
  CHECK(held_in_a_row == 10);
}

TEST_CASE("a task runs in the floating-point mode of its push, and its waiter keeps its own") {
  // Arithmetic shows the register that also holds the flushing of subnormals, which has no portable switch.
  const auto rounds_up = [] {
    const volatile float one = 1, tiny = 1e-20F;
    const volatile float sum = one + tiny;
    return sum > one;
  };
  const auto queue = std::make_shared<TaskQueue>(nullptr);
  bool rounded_up = false;
  std::fesetround(FE_UPWARD);
  const Work work = queue->push([&] {
    rounded_up = rounds_up();
    return absl::OkStatus();
  });
  std::fesetround(FE_TONEAREST);
  if (GENERATE(false, true)) {
    queue->stop();
    std::thread([&] { queue->serve(); }).join();
  }
  EXPECT_OK(work.wait());
  CHECK(rounded_up);
  CHECK(!rounds_up());
}

TEST_CASE("a forked child runs none of its parent's tasks") {
  const auto queue = std::make_shared<TaskQueue>(nullptr);
  bool ran = false;
  const Work work = queue->push([&] {
    ran = true;
    return absl::OkStatus();
  });
  test::require_all_ok(test::run_processes(1, [&](int) {
    queue->drain();
    EXPECT_ERROR(work.wait(), kFailedPrecondition, "forked child");
    EXPECT(!ran);
  }));
  EXPECT_OK(work.wait());
  CHECK(ran);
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
