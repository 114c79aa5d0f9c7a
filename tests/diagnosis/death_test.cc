// Ranks that die, on every backend, and what the others can do afterwards.
#include <unistd.h>

#include <csignal>
#include <future>

#include "absl/time/clock.h"
#include "tests/diagnosis/backends.h"

namespace meshcomm::test {
namespace {

TEST_CASE("a rank that is killed in any phase is named by all, rank 0 included", "[hardware]") {
  EVERY_BACKEND(backend);
  const int victim = GENERATE(0, 2);
  const std::string phase = GENERATE("before a group is made", "between calls", "in a call");
  INFO(victim << " " << phase);
  const Gate gate;
  require_ok_but(victim, run_ranks(job_on(backend, 3), [&](const World& world) {
                   gate.meet(world);
                   if (rank_of(world) == victim) {
                     if (phase != "in a call") raise(SIGKILL);
                     std::thread([] {
                       absl::SleepFor(absl::Milliseconds(20));
                       raise(SIGKILL);
                     }).detach();
                   }
                   absl::Status status;
                   if (phase == "before a group is made") status = world.new_group(global_ranks({2, 1, 0})).status();
                   const Op sum = sum_of_ones(world, 20'000);
                   while (status.ok()) status = complete(world.group(), sum);
                   EXPECT_ERROR(status, kUnavailable, culprit(victim), " died");
                 }));
}

TEST_CASE("a death reaches those who wait through others, whether those leave or stay", "[hardware]") {
  EVERY_BACKEND(backend);
  const bool stay = GENERATE(false, true);
  const Gate ready, told;
  require_ok_but(0, run_ranks(job_on(backend, 4), [&](const World& world) {
                   const int rank = rank_of(world);
                   const ProcessGroup before = rank > 0 ? warm_group(world, {rank - 1, rank}) : ProcessGroup();
                   const ProcessGroup after = rank < 3 ? warm_group(world, {rank, rank + 1}) : ProcessGroup();
                   ready.meet(world);
                   if (rank == 0) raise(SIGKILL);
                   const absl::Status status = complete(before, sum_of_ones(world));
                   EXPECT_ERROR(status, kUnavailable, culprit(0));
                   const std::string message(status.message());
                   EXPECT(message.find(" died") > message.rfind(" on " + VALUE(world.host_of(GlobalRank(0)))));
                   told.arrive();
                   if (stay) told.await(3);
                 }));
}

TEST_CASE("survivors that have been told of a death can take their time in a group of their own", "[hardware]") {
  EVERY_BACKEND(backend);
  const Gate ready;
  require_ok_but(0, run_ranks(job_on(backend, 3), [&](const World& world) {
                   const ProcessGroup survivors = rank_of(world) > 0 ? warm_group(world, {1, 2}) : ProcessGroup();
                   ready.meet(world);
                   if (rank_of(world) == 0) raise(SIGKILL);
                   EXPECT_ERROR(world.group().barrier(), kUnavailable, culprit(0));
                   if (rank_of(world) == 1) absl::SleepFor(absl::Milliseconds(600));
                   EXPECT_OK(complete(survivors, sum_of_ones(world)));
                 }));
}

TEST_CASE("the cause is in the log, once, by the time that a call returns it", "[hardware]") {
  EVERY_BACKEND(backend);
  const std::vector<Outcome> outcomes = run_ranks(job_on(backend, 2), [](const World& world) {
    const ProcessGroup other = VALUE(world.new_group(global_ranks({0, 1})));
    if (rank_of(world) == 1) return world.abort(absl::CancelledError("the loss is NaN"));
    other.barrier().IgnoreError();
    raise(SIGKILL);
  });
  for (const Outcome& outcome : outcomes) {
    INFO(outcome.output);
    CHECK(contains(outcome.output, "[error] CANCELLED: " + culprit(1)));
    CHECK(outcome.output.find("the loss is NaN") == outcome.output.rfind("the loss is NaN"));
  }
}

TEST_CASE("abort ends every wait on every rank", "[hardware]") {
  EVERY_BACKEND(backend);
  const Gate ready, told;
  on_ranks(job_on(backend, 4), [&](const World& world) {
    const ProcessGroup other = warm_group(world, {0, 1, 2, 3});
    const int rank = rank_of(world);
    ready.meet(world);
    const std::jthread aborter([&] {
      absl::SleepFor(absl::Milliseconds(100));
      if (rank == 1) world.abort(absl::CancelledError("the loss is NaN"));
    });
    const absl::Status status = rank == 0 ? complete(other, sum_of_ones(world))
                                : rank == 1
                                    ? complete(world.group(), op::Recv{tensor_of(world, {0}, {1}), GlobalRank(0)})
                                : rank == 2 ? world.new_group(global_ranks({2, 3})).status()
                                            : world.group().barrier();
    EXPECT_ERROR(status, kCancelled, culprit(1), "the loss is NaN");
    EXPECT_ERROR(other.barrier(), kCancelled, "the loss is NaN");
    told.meet(world);
    world.close().IgnoreError();
  });
}

TEST_CASE("the survivors of a failed world make a new one", "[hardware]") {
  EVERY_BACKEND(backend);
  const bool keep_the_old = GENERATE(false, true);
  const Gate ready;
  int pipe_ends[2];
  REQUIRE(pipe(pipe_ends) == 0);
  const auto share = [&](int rank, std::string text) {
    if (rank == 0) EXPECT_EQ(write(pipe_ends[1], text.data(), text.size()), std::ssize(text));
    if (rank == 0) return text;
    text.resize(PIPE_BUF);
    text.resize(read(pipe_ends[0], text.data(), text.size()));
    return text;
  };
  const std::vector<Outcome> outcomes = run_ranks(job_on(backend, 3), [&](const World& world) {
    const ProcessGroup group = warm_group(world, {0, 1, 2});
    ready.meet(world);
    if (rank_of(world) == 0) raise(SIGKILL);
    const Tensor kept = tensor_of(world, {5}, {1});
    EXPECT_ERROR(complete(group, sum_of_ones(world)), kUnavailable, culprit(0));
    if (!keep_the_old) world.close().IgnoreError();
    const int rank = rank_of(world) - 1;
    const World next = VALUE(World::connect([&](const std::string& text) { return share(rank, text); },
                                            GlobalRank(rank), 2, {world.device(), absl::Seconds(60)}));
    EXPECT_OK(complete(next.group(), op::AllReduce{kept, kept}));
    EXPECT_EQ(values_of(kept), Ints{10});
    EXPECT_OK(next.close());
  });
  for (const int end : pipe_ends) close(end);
  require_ok_but(0, outcomes);
}

TEST_CASE("a forked child that outlives its killed parent does not hide the death", "[hardware]") {
  EVERY_BACKEND(backend);
  const Gate ready, told;
  require_ok_but(1, run_ranks(job_on(backend, 2), [&](const World& world) {
                   EXPECT_OK(complete(world.group(), sum_of_ones(world)));
                   ready.meet(world);
                   if (rank_of(world) == 1) {
                     if (fork() != 0) raise(SIGKILL);
                     told.await(1);
                     _exit(0);
                   }
                   const absl::Status status =
                       complete(world.group(), sum_of_ones(world), {.timeout = absl::Seconds(20)});
                   told.arrive();
                   EXPECT_ERROR(status, kUnavailable, culprit(1), " died");
                 }));
}

}  // namespace
}  // namespace meshcomm::test
