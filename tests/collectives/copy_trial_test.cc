#include "meshcomm/backends/shm/copy_trial.h"

#include "absl/cleanup/cleanup.h"
#include "meshcomm/backends/shm/copy_choice.h"
#include "tests/collectives/plain_monitor.h"
#include "tests/support/catch.h"
#include "tests/support/checks.h"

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

TEST_CASE("whether a member minds the distance does not depend on where its own buffer is, or on the distance") {
  const absl::Cleanup restore = [traits = memory_traits] { memory_traits = traits; };
  memory_traits.gains_from_dirtied_lines = true;
  const auto segment = VALUE(SharedMemory::map(VALUE(create_segment(2))));
  const auto arena = VALUE(SharedMemory::map(VALUE(SharedMemory::create("test", 1 << 20))));
  PlainMonitor monitor;
  const Endpoint endpoint({GroupRank(1), segment, std::make_shared<Arena>(arena), {arena, arena}}, monitor);
  CopyChoice choice(endpoint, kSlotBytes);
  std::byte plain{};
  const FlatOp op{.kind = OpKind::gather, .in = GENERATE(false, true) ? arena->data() : &plain};
  for (const bool is_far : {false, true}) {
    CHECK(!choice.choose({.op = &op, .largest = stays_with_reader_up_to_bytes()}, is_far).minds_distance);
    CHECK(choice.choose({.op = &op, .largest = 4 * stays_with_reader_up_to_bytes()}, is_far).minds_distance);
  }
}

}  // namespace
}  // namespace meshcomm::internal::shm
