#include "meshcomm/backends/shm/copy_trial.h"

#include "tests/support/catch.h"

namespace meshcomm::internal::shm {
namespace {

constexpr int kTried = CopyTrial::kCallsEachWay, kUsual = CopyTrial::kPeriod - 2 * kTried;

CopyTrial about_to_try() {
  CopyTrial trial;
  for (int call = 0; call < CopyTrial::kFirstCall; ++call) CHECK(!trial.take_turn().copies_twice);
  return trial;
}

// How many of a period's calls are to be copied twice. note(copies_twice) is for those that are timed.
template <class Note>
int second_copies(CopyTrial& trial, Note note) {
  int count = 0;
  for (int call = 0; call < CopyTrial::kPeriod; ++call) {
    const CopyTrial::Turn turn = trial.take_turn();
    if (turn.is_timed) note(turn.copies_twice);
    count += turn.copies_twice ? 1 : 0;
  }
  return count;
}

int second_copies(CopyTrial& trial, float once, float twice) {
  return second_copies(trial, [&](bool copies_twice) { trial.note_time(copies_twice, copies_twice ? twice : once); });
}

TEST_CASE("a series is copied once only while that is quicker") {
  CopyTrial trial = about_to_try();
  CHECK(second_copies(trial, 1, 1.5F) == kTried);
  CHECK(second_copies(trial, 4, 1.5F) == kTried + kUsual);
  CHECK(second_copies(trial, 2, 1.9F) == kTried + kUsual);
  CHECK(second_copies(trial, 2, 2.1F) == kTried);
}

TEST_CASE("one slow call does not decide a trial, even for a member that times every other one") {
  const int slow_call = GENERATE(0, 1);
  CopyTrial trial = about_to_try();
  int offered = 0, timed = 0;
  CHECK(second_copies(trial, [&](bool copies_twice) {
          if (offered++ % 2 == 0) return;
          trial.note_time(copies_twice, timed++ == slow_call ? 100 : copies_twice ? 2 : 1);
        }) == kTried);
}

TEST_CASE("a trial that did not see both ways goes back to one copy") {
  CopyTrial trial = about_to_try();
  CHECK(second_copies(trial, 4, 1) == kTried + kUsual);
  CHECK(second_copies(trial, [&](bool) { trial.note_time(true, 1); }) == kTried);
  CHECK(second_copies(trial, 4, 1) == kTried + kUsual);
  CHECK(second_copies(trial, [](bool) {}) == kTried);
}

}  // namespace
}  // namespace meshcomm::internal::shm
