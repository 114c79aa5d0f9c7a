// Ranks that are alive and do not arrive, on every backend.
#include <csignal>

#include "absl/time/clock.h"
#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/group_access.h"
#include "tests/diagnosis/backends.h"

namespace meshcomm::test {
namespace {

constexpr absl::Duration kShort = absl::Seconds(1);

// Only rank 0 has the short deadline, so the others are still waiting when it looks. It then ends their waits.
absl::Status stall(const World& world, const ProcessGroup& group, const std::vector<Op>& ops,
                   const std::string& label) {
  if (rank_of(world) == 0) absl::SleepFor(absl::Milliseconds(50));
  const absl::Duration timeout = rank_of(world) == 0 ? kShort : absl::Minutes(1);
  const absl::Status status = complete_batch(group, ops, {.timeout = timeout, .label = label});
  if (rank_of(world) == 0) world.abort(status);
  world.close().IgnoreError();
  return status;
}

TEST_CASE("a stall is followed to the rank that is in no call, and warned of once", "[hardware]") {
  EVERY_BACKEND(backend);
  const Gate over;
  const std::vector<Outcome> outcomes = run_ranks(job_on(backend, 3), [&](const World& world) {
    const int rank = rank_of(world);
    const ProcessGroup first = rank < 2 ? warm_group(world, {0, 1}) : ProcessGroup();
    const ProcessGroup second = rank > 0 ? warm_group(world, {1, 2}) : ProcessGroup();
    EXPECT_OK(world.group().barrier());
    if (rank == 2) return over.await(2);
    const absl::Status status = stall(world, rank == 0 ? first : second, {sum_of_ones(world)}, rank == 0 ? "a" : "b");
    over.arrive();
    EXPECT_ERROR(status, kDeadlineExceeded,
                 "label \"a\") on a group (global ranks 0,1): ", "waited 1s for\n  " + culprit(1),
                 "label \"b\") on a group (global ranks 1,2)\nand through them for\n  " + culprit(2),
                 "which is not in any call\nIf a rank is only slow");
  });
  require_all_ok(outcomes);
  const std::string& log = outcomes[0].output;
  INFO(log);
  CHECK(log.find("[warning]") < log.find("waited 500ms for\n  " + culprit(1)));
  CHECK(log.find("It goes on waiting") < log.find("[error]"));
  CHECK(log.find("[warning]") == log.rfind("[warning]"));
}

TEST_CASE("close waits once for a stalled rank, however many groups have sent to it") {
  EVERY_BACKEND(backend);
  const Gate ready, closed;
  require_all_ok(run_ranks(job_on(backend, 2, absl::Seconds(3)), [&](const World& world) {
    const ProcessGroup groups[] = {warm_group(world, {0, 1}), warm_group(world, {1, 0})};
    const ProcessGroup settled = warm_group(world, {0, 1});
    const Tensor tensor = tensor_of(world, {1}, {1});
    for (const ProcessGroup& group : groups) EXPECT_OK(complete(group, op::Broadcast{tensor, GlobalRank(0)}));
    ready.meet(world);
    if (rank_of(world) == 1) return closed.await(1);
    for (const ProcessGroup& group : groups) EXPECT_OK(group.broadcast(tensor, GlobalRank(0)));
    const absl::Status status = world.close();
    closed.arrive();
    EXPECT_ERROR(status, kDeadlineExceeded, "  " + culprit(1));
    // A second wait would have given its group a cause of its own.
    for (const ProcessGroup& group : groups) EXPECT_EQ(group.status(), status);
    if (backend == Backend::shared_memory) EXPECT_OK(settled.status());
  }));
}

TEST_CASE("close waits no more once started work has timed out, or another member has") {
  const bool has_started_work = GENERATE(false, true);
  const Gate ready, closed;
  require_all_ok(run_ranks(job_on(Backend::shared_memory, 3, absl::Seconds(3)), [&](const World& world) {
    const ProcessGroup groups[] = {warm_group(world, {0, 1, 2}), warm_group(world, {2, 1, 0})};
    const Tensor tensor = tensor_of(world, {1}, {1});
    ready.meet(world);
    if (rank_of(world) != 0) {
      if (rank_of(world) == 2 && !has_started_work) {
        absl::SleepFor(kShort);  // So that rank 0 is in close() by then.
        const absl::Status cause = absl::DeadlineExceededError("rank 2 gave up");
        const int first_closed = channel_of(groups[0]).id() < channel_of(groups[1]).id() ? 0 : 1;
        internal::GroupAccess::fail(groups[first_closed], cause).IgnoreError();
      }
      return closed.await(1);
    }
    EXPECT_OK(groups[1].send(tensor, GlobalRank(1)));
    EXPECT_OK(has_started_work ? groups[0].start({op::Recv{tensor, GlobalRank(1)}}).status()
                               : groups[0].send(tensor, GlobalRank(1)));
    const absl::Status status = world.close();
    closed.arrive();
    EXPECT_ERROR(status, kDeadlineExceeded, has_started_work ? "recv(" : "rank 2 gave up");
    for (const ProcessGroup& group : groups) {
      EXPECT(absl::IsDeadlineExceeded(group.status()));
      EXPECT(group.status() == status || !contains(group.status().ToString(), "waited 3s"));
    }
  }));
}

TEST_CASE("a cycle of waits across groups is shown as a deadlock", "[hardware]") {
  EVERY_BACKEND(backend);
  on_ranks(job_on(backend, 3), [](const World& world) {
    const int rank = rank_of(world);
    std::vector<ProcessGroup> to_next(3);
    for (int first = 0; first < 3; ++first) {
      if (rank != (first + 2) % 3) to_next[first] = warm_group(world, {first, (first + 1) % 3});
    }
    EXPECT_OK(world.group().barrier());
    EXPECT_ERROR(stall(world, to_next[rank], {sum_of_ones(world)}, "from " + std::to_string(rank)), kDeadlineExceeded,
                 "This is a deadlock:\n  " + culprit(0), "waits for global rank 1 in all_reduce(",
                 "\"from 0\") on a group (global ranks 0,1)\n  " + culprit(1), "waits for global rank 2 in",
                 "waits for global rank 0 in",
                 "\"from 2\") on a group (global ranks 2,0)\nUse groups in the same order");
  });
}

TEST_CASE("two ranks that both recv first, or both send much first, are named as a deadlock", "[hardware]") {
  EVERY_BACKEND(backend);
  const bool send_first = GENERATE(false, true);
  on_ranks(job_on(backend, 2), [&](const World& world) {
    const GlobalRank peer(1 - rank_of(world));
    const Tensor tensor = VALUE(world.empty({1 << 20}, DType::int64));
    const Op first = send_first ? Op(op::Send{tensor, peer}) : Op(op::Recv{tensor, peer});
    const std::string call = send_first ? " in send(" : " in recv(";
    EXPECT_ERROR(stall(world, world.group(), {first}, ""), kDeadlineExceeded,
                 "This is a deadlock:", "waits for global rank 0" + call, "waits for global rank 1" + call,
                 "in one batch");
  });
}

TEST_CASE("an error in a batch names the operation that is held up", "[hardware]") {
  EVERY_BACKEND(backend);
  const Gate over;
  on_ranks(job_on(backend, 3), [&](const World& world) {
    const auto one = [&] { return tensor_of(world, {1}, {1}); };
    const int rank = rank_of(world);
    EXPECT_OK(complete(world.group(), op::AllToAll{tensor_of(world, iota(3), {3}), tensor_of(world, iota(3), {3})}));
    if (rank == 2) return over.await(1), world.close().IgnoreError();
    const std::vector<Op> ops =
        rank == 0
            ? std::vector<Op>{op::Recv{one(), GlobalRank(1), "first"}, op::Recv{one(), GlobalRank(2), "never sent"},
                              op::Send{one(), GlobalRank(1), "last"}}
            : std::vector<Op>{op::Send{one(), GlobalRank(0), "first"}, op::Recv{one(), GlobalRank(0), "last"}};
    if (rank == 1) return complete_batch(world.group(), ops).IgnoreError(), over.await(1), world.close().IgnoreError();
    const absl::Status status = stall(world, world.group(), ops, "");
    over.arrive();
    EXPECT_ERROR(status, kDeadlineExceeded,
                 "label \"never sent\") on the world group (global ranks 0,1,2): ", culprit(2));
    EXPECT(!contains(status.ToString(), "deadlock"));
  });
}

TEST_CASE("an error in a batch of collectives names the first that a peer did not make") {
  on_ranks(2, [](const World& world) {
    absl::Status status;
    if (rank_of(world) == 1) {
      EXPECT_OK(world.group().run(sum_of_ones(world, 1)));
      status = world.close();
      if (status.ok()) return;  // It was gone before the news came.
    } else {
      status = complete_batch(world.group(), {sum_of_ones(world, 1), sum_of_ones(world, 2), sum_of_ones(world, 3)});
    }
    EXPECT_ERROR(status, kUnavailable, "all_reduce(int64[2]");
  });
}

// The real NCCL has a thread that spins while a call is in flight, so there only the caller's counts.
absl::Duration cpu_time() {
  timespec time{};
  EXPECT_EQ(clock_gettime(uses_real_gpus() ? CLOCK_THREAD_CPUTIME_ID : CLOCK_PROCESS_CPUTIME_ID, &time), 0);
  return absl::DurationFromTimespec(time);
}

TEST_CASE("a stopped rank is named at the deadline, and those who wait use almost no CPU", "[hardware]") {
  EVERY_BACKEND(backend);
  const Gate ready;
  require_ok_but(2, run_ranks(job_on(backend, 3), [&](const World& world) {
                   const ProcessGroup group = warm_group(world, {0, 1, 2});
                   const Op sum = sum_of_ones(world);
                   ready.meet(world);
                   if (rank_of(world) == 2) raise(SIGSTOP);
                   const absl::Duration before = cpu_time();
                   const absl::Time began = absl::Now();
                   EXPECT_ERROR(complete(group, sum, {.timeout = kShort}), kDeadlineExceeded, "  " + culprit(2),
                                "may be stopped");
                   EXPECT(cpu_time() - before < (absl::Now() - began) / 4);
                   _exit(0);  // A leaver would give the stopped rank time to take its goodbye.
                 }));
}

}  // namespace
}  // namespace meshcomm::test
