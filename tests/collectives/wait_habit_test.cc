#include "meshcomm/collectives/wait_habit.h"

#include "tests/support/catch.h"

namespace meshcomm::internal {
namespace {

using std::chrono::microseconds;
constexpr microseconds kComputing(50);

// A caller with a clock of its own. Times are in microseconds.
struct Caller {
  int64_t start() { return habit.note_start(now) / microseconds(1); }
  void compute() { now += kComputing; }
  void wait(bool is_for_all = true) { habit.note_wait(now, is_for_all); }
  void exchange(int times) {
    for (int time = 0; time < times; ++time) {
      start();
      wait();
      compute();
    }
  }

  WaitHabit habit;
  WaitHabit::Clock::time_point now;
};

TEST_CASE("work is kept for a caller that waits at once, for as long as that has saved and up to a limit") {
  const auto [exchanges, kept] = GENERATE(table<int, int64_t>({{0, 0}, {7, 0}, {8, 80}, {100, 1000}, {5000, 1000}}));
  Caller caller;
  caller.exchange(exchanges);
  CHECK(caller.start() == kept);
}

TEST_CASE("the habit ends when the caller first computes beside its work") {
  Caller caller;
  caller.exchange(100);
  REQUIRE(caller.start() > 0);
  SECTION("and then waits") {
    caller.compute();
    caller.wait();
  }
  SECTION("and then starts more") { caller.compute(); }
  SECTION("having waited only for earlier work") {
    caller.wait(false);
    caller.habit.note_return(caller.now);
    caller.compute();
    caller.wait();
  }
  CHECK(caller.start() == 0);
}

TEST_CASE("the habit outlasts all that leaves no work alone") {
  Caller caller;
  caller.exchange(100);
  caller.start();
  SECTION("a burst") { caller.start(); }
  SECTION("a second wait") {
    caller.wait();
    caller.compute();
  }
  SECTION("a long wait for earlier work") {
    caller.wait(false);
    caller.compute();
    caller.habit.note_return(caller.now);
  }
  SECTION("a lost core") {
    caller.compute();
    caller.habit.note_return(caller.now);
  }
  caller.wait();
  CHECK(caller.start() == 1000);
}

}  // namespace
}  // namespace meshcomm::internal
