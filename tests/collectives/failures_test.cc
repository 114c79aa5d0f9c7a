// Ranks that disagree, die or stall. None may hang, or return wrong data with an OK status.
#include <csignal>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "tests/support/catch.h"
#include "tests/support/gate.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

Tensor zeros(int64_t count) { return VALUE(Tensor::from_vector(Ints(count), {count})); }
bool is_rank(const World& world, int rank) { return world.rank() == GlobalRank(rank); }

// A rank that only sent hears of it in the barrier.
template <class Call>
void expect_disagreement(const World& world, const Call& call, std::string_view first, std::string_view second) {
  const Context context{std::string(first)};
  const ProcessGroup group = VALUE(world.new_group(global_ranks({0, 1, 2})));
  absl::Status status = call(group);
  status.Update(group.barrier());
  EXPECT_ERROR(status, kFailedPrecondition, "ranks disagree", first, second, "global rank 1 on ");
  EXPECT_EQ(group.barrier(), status);
  EXPECT_EQ(group.status(), status);
}

TEST_CASE("ranks that disagree are shown both calls") {
  const int64_t count = GENERATE(4, 100'000);
  on_ranks(3, [&](const World& world) {
    using Group = const ProcessGroup&;
    const bool odd = is_rank(world, 1);
    const Tensor tensor = zeros(count);
    expect_disagreement(
        world, [&](Group group) { return odd ? group.barrier() : group.all_reduce(tensor); }, "barrier()",
        "all_reduce(");
    expect_disagreement(
        world, [&](Group group) { return group.broadcast(tensor, GroupRank(odd ? 1 : 0)); }, "root GlobalRank(0)",
        "root GlobalRank(1)");
    expect_disagreement(
        world, [&](Group group) { return group.broadcast(tensor, GroupRank(odd ? 0 : 1)); }, "root GlobalRank(0)",
        "root GlobalRank(1)");
    expect_disagreement(
        world,
        [&](Group group) { return group.all_reduce(odd ? VALUE(Tensor::empty({count}, DType::float64)) : tensor); },
        "int64[", "float64[");
    expect_disagreement(
        world,
        [&](Group group) {
          return group.all_reduce(odd ? VALUE(tensor.reshape({2, -1})) : tensor);
        },
        "int64[2,", "int64" + to_string(tensor.shape()));
    expect_disagreement(
        world, [&](Group group) { return group.all_reduce(tensor, odd ? ReduceOp::max : ReduceOp::sum); }, "max",
        "sum");
    expect_disagreement(
        world,
        [&](Group group) { return group.all_reduce(tensor, ReduceOp::sum, {.label = odd ? "bucket 1" : "b\n2"}); },
        "label \"bucket 1\"", "label \"b\\n2\"");
    expect_disagreement(
        world,
        [&](Group group) {
          if (odd) EXPECT_ERROR(group.all_reduce(Tensor()), kInvalidArgument, "");
          return group.all_reduce(tensor);
        },
        "after 1 refused call", "all_reduce(");
    expect_disagreement(
        world,
        [&](Group group) {
          const op::Rows rows = odd ? op::Rows{2, count, 1} : op::Rows{1, count, 2};
          return group.run(op::AllGather{zeros(rows[group.rank().value()]), zeros(count + 3), rows});
        },
        "uneven", "all_gather(");
  });
}

TEST_CASE("an all_to_all whose counts do not match names both sides") {
  on_ranks(2, [](const World& world) {
    const op::Rows in_rows = is_rank(world, 0) ? op::Rows{1, 3} : op::Rows{1, 1};
    EXPECT_ERROR(world.group().run(op::AllToAll{zeros(in_rows[0] + in_rows[1]), zeros(2), in_rows, {1, 1}}),
                 kFailedPrecondition, "has 3 elements for global rank 1", "expects 1");
  });
}

TEST_CASE("a recv of another size than its send fails on both sides") {
  const int64_t sent = GENERATE(4, 100'000);
  const int64_t expected = GENERATE(3, 200'000);
  on_ranks(2, [&](const World& world) {
    absl::Status status = is_rank(world, 0) ? world.group().send(zeros(sent), GlobalRank(1))
                                            : world.group().recv(zeros(expected), GlobalRank(0));
    status.Update(world.close());
    EXPECT_ERROR(status, kFailedPrecondition, "message 1", "send(int64[" + std::to_string(sent),
                 "recv(int64[" + std::to_string(expected));
  });
}

TEST_CASE("close reports what was sent and never checked") {
  on_ranks(2, [](const World& world) {
    absl::Status status = world.group().broadcast(zeros(1), world.rank());
    status.Update(world.close());
    EXPECT_ERROR(status, kFailedPrecondition, "root GlobalRank(0)", "root GlobalRank(1)");
  });
  on_ranks(2, [](const World& world) {
    if (is_rank(world, 1)) return;
    EXPECT_OK(world.group().send(zeros(1), GlobalRank(1)));
    EXPECT_ERROR(world.close(), kUnavailable, "sent and not yet received", "global rank 1 on ");
  });
}

TEST_CASE("a rank that leaves a sound group is not failed by what its leaving causes") {
  on_ranks(2, [](const World& world) {
    const ProcessGroup other = VALUE(world.new_group(global_ranks({0, 1})));
    if (is_rank(world, 1)) {
      EXPECT_OK(other.send(zeros(1), GlobalRank(0)));  // Holds close() until rank 0 has failed.
      EXPECT_OK(world.close());
      return;
    }
    EXPECT_ERROR(world.group().recv(zeros(1), GlobalRank(1)), kUnavailable, "global rank 1 on ", "left without");
    EXPECT_OK(other.recv(zeros(1), GlobalRank(1)));
  });
}

TEST_CASE("members that list a new group differently are told") {
  Job job{3};
  if (GENERATE(false, true))
    job.before_joining = [](int rank) { setenv("MESHCOMM_HOST_ID", rank == 0 ? "a" : "b", 1); };
  on_ranks(job, [](const World& world) {
    EXPECT_ERROR(world.new_group(is_rank(world, 2) ? global_ranks({2, 1, 0}) : global_ranks({0, 1, 2})),
                 kFailedPrecondition, "global ranks 0,1,2", "global ranks 2,1,0");
    EXPECT_OK(world.group().barrier());
  });
}

TEST_CASE("a killed rank is named by all, even those who wait through others") {
  const int victim = GENERATE(0, 2);
  const Gate ready;
  std::vector<Outcome> outcomes = run_ranks({4}, [&](const World& world) {
    const int rank = world.rank().value();
    const int witness = (victim + 1) % 4;
    const int last = (victim + 3) % 4;
    ProcessGroup apart;
    if (rank == witness || rank == last) apart = VALUE(world.new_group(global_ranks({witness, last})));
    ready.meet(world);
    if (rank == victim) raise(SIGKILL);
    EXPECT_ERROR(rank == last ? apart.barrier() : world.group().all_reduce(zeros(100'000)), kUnavailable,
                 "global rank " + std::to_string(victim) + " on ");
  });
  CHECK(outcomes[victim].signal == SIGKILL);
  outcomes.erase(outcomes.begin() + victim);
  require_all_ok(outcomes);
}

TEST_CASE("a rank that drops a group is named by those who wait in it") {
  on_ranks(2, [](const World& world) {
    ProcessGroup pair = VALUE(world.new_group(global_ranks({0, 1})));
    if (is_rank(world, 0)) EXPECT_ERROR(pair.barrier(), kUnavailable, "global rank 1 on ", "dropped the group");
    pair = {};
    EXPECT_OK(world.group().barrier());
  });
}

TEST_CASE("a group that is dropped with work in flight is left when the work ends") {
  on_ranks(2, [](const World& world) {
    ProcessGroup pair = VALUE(world.new_group(global_ranks({0, 1})));
    if (is_rank(world, 1)) EXPECT_OK(std::exchange(pair, {}).start({op::Barrier{}}));
    EXPECT_OK(world.group().barrier());
    if (is_rank(world, 0)) {
      EXPECT_OK(pair.barrier());
      EXPECT_ERROR(pair.barrier(), kUnavailable, "dropped the group");
    }
    EXPECT_OK(world.group().barrier());
    world.close().IgnoreError();  // The news may or may not have reached rank 1.
  });
}

TEST_CASE("a call's timeout holds behind started work") {
  const Gate started;
  on_ranks(2, [&](const World& world) {
    const GlobalRank peer(1 - world.rank().value());
    const Work work = VALUE(world.group().start({op::Recv{zeros(1), peer}}));
    started.meet(world);
    if (is_rank(world, 0))
      EXPECT_ERROR(world.group().barrier({.timeout = absl::Milliseconds(200)}), kDeadlineExceeded, "issue order");
    EXPECT_ERROR(work.wait(), kDeadlineExceeded, "held up its next call for 200ms");
  });
}

TEST_CASE("a second thread in a group is refused, and its call cannot pair with a later one") {
  on_ranks(2, [](const World& world) {
    const ProcessGroup pair = VALUE(world.new_group(global_ranks({0, 1})));
    if (is_rank(world, 0)) {
      std::jthread receiver([&] {
        while (absl::IsFailedPrecondition(pair.recv(zeros(1), GlobalRank(1)))) std::this_thread::yield();
      });
      // A send to nobody is refused either way, and leaves no trace.
      while (absl::IsInvalidArgument(pair.send(zeros(1), GroupRank(9)))) std::this_thread::yield();
      EXPECT_ERROR(pair.barrier(), kFailedPrecondition, "another thread");
      EXPECT_OK(world.group().barrier());
    } else {
      EXPECT_OK(world.group().barrier());
      EXPECT_OK(pair.send(zeros(1), GlobalRank(0)));
    }
    EXPECT_ERROR(pair.barrier(), kFailedPrecondition, "after 1 refused call");
  });
}

TEST_CASE("at the deadline, the error says who is missing and what it is doing") {
  on_ranks(3, [](const World& world) {
    const ProcessGroup other = VALUE(world.new_group(global_ranks({2, 1, 0})));
    EXPECT_OK(world.group().barrier());
    if (is_rank(world, 2)) {
      EXPECT_OK(other.barrier({.label = "elsewhere"}));
      return EXPECT_ERROR(world.group().barrier(), kDeadlineExceeded, "global rank 2 on ");
    }
    EXPECT_ERROR(world.group().all_reduce(zeros(1), ReduceOp::sum, {.timeout = absl::Seconds(1)}), kDeadlineExceeded,
                 "waited 1s for\n  global rank 2 on ", "is in barrier(label \"elsewhere\")");
    EXPECT_OK(other.barrier({.label = "elsewhere"}));
  });
}

TEST_CASE("abort ends every wait on every rank") {
  const Gate ready;
  on_ranks(3, [&](const World& world) {
    const ProcessGroup other = VALUE(world.new_group(global_ranks({0, 1, 2})));
    ready.meet(world);
    std::jthread aborter([&] {
      absl::SleepFor(absl::Milliseconds(300));
      if (is_rank(world, 1)) world.abort(absl::CancelledError("the loss is NaN"));
    });
    const GlobalRank silent((world.rank().value() + 1) % 3);
    EXPECT_ERROR((is_rank(world, 0) ? other : world.group()).recv(zeros(1), silent), kCancelled, "global rank 1 on ",
                 "the loss is NaN");
    aborter.join();
    EXPECT_ERROR(world.group().barrier(), kCancelled, "the loss is NaN");
  });
}

TEST_CASE("a block that a failed call exposed is never handed out again", "[one host]") {
  on_ranks(2, [](const World& world) {
    const auto address_of_new = [&] { return VALUE(world.empty({1 << 16}, DType::int64)).data(); };
    void* const reused = address_of_new();
    {
      const Tensor exposed = VALUE(world.empty({1 << 16}, DType::int64));
      EXPECT_EQ(exposed.data(), reused);
      EXPECT_ERROR(world.group().all_reduce(exposed, is_rank(world, 0) ? ReduceOp::min : ReduceOp::max),
                   kFailedPrecondition, "disagree");
    }
    EXPECT(address_of_new() != reused);
  });
}

TEST_CASE("across hosts, metadata travels and calls are compared", "[one host]") {
  const Gate ready;
  Job job{4};
  job.before_joining = [](int rank) { setenv("MESHCOMM_HOST_ID", rank % 2 == 0 ? "even" : "odd", 1); };
  on_ranks(job, [&](const World& world) {
    const int rank = world.rank().value();
    EXPECT_EQ(world.local_size(), 2);
    EXPECT_EQ(world.local_rank(), rank / 2);
    EXPECT_EQ(VALUE(world.group().all_gather_bytes(std::string(rank, 'x'))),
              std::vector<std::string>{"", "x", "xx", "xxx"});
    EXPECT_OK(VALUE(world.new_group(global_ranks({rank % 2, rank % 2 + 2}))).all_reduce(zeros(1)));
    EXPECT_OK(world.group().barrier());
    ready.meet(world);
    EXPECT_ERROR(world.group().barrier({.label = rank == 3 ? "b" : "a"}), kFailedPrecondition, "\"a\"", "\"b\"");
  });
}

}  // namespace
}  // namespace meshcomm::test
