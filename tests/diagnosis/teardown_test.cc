// Destruction in any order, exit(), fork() and threads, on every backend.
#include <algorithm>
#include <any>
#include <future>
#include <random>

#include "absl/time/clock.h"
#include "tests/diagnosis/backends.h"

// Ranks here exit while threads run, or in a child that never frees its parent's world. LeakSanitizer would object.
extern "C" int __lsan_is_turned_off() { return 1; }

namespace meshcomm::test {
namespace {

void require_silent_success(const std::vector<Outcome>& outcomes) {
  require_all_ok(outcomes);
  for (const Outcome& outcome : outcomes) CHECK(outcome.output == "");
}

TEST_CASE("handles may be dropped in any order, and in another on each rank", "[hardware]") {
  EVERY_BACKEND(backend);
  const int seed = GENERATE(1, 2, 3);
  require_silent_success(run_ranks(job_on(backend, 4), [&](const World& world) {
    const Tensor sum = tensor_of(world, Ints(20'000), {20'000});
    std::mt19937 random(10 * seed + rank_of(world));
    std::vector<std::any> handles;
    {
      const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}));
      const ProcessGroup dp = VALUE(mesh.group("dp"));
      const Tensor input = tensor_of(world, Ints(20'000, 3), {20'000});
      const DTensor weight = VALUE(DTensor::distribute(tensor_of(world, iota(8), {8}), mesh, {Shard{0}, Shard{0}}));
      handles = {mesh,
                 VALUE(mesh.slice({"tp"})),
                 dp,
                 input,
                 weight,
                 VALUE(dp.start({op::AllReduce{input, sum}})),
                 VALUE(world.group().start({sum_of_ones(world)})),
                 world.group()};
      handles.emplace_back(std::move(const_cast<World&>(world)));
    }
    std::shuffle(handles.begin(), handles.end(), random);
    while (!handles.empty()) handles.pop_back();
    EXPECT_EQ(values_of(sum), Ints(20'000, 6));
  }));
}

TEST_CASE("exit() closes a static world, and finishes its work", "[hardware]") {
  EVERY_BACKEND(backend);
  require_silent_success(run_ranks(job_on(backend, 2), [](const World& world) {
    const Tensor tensor = tensor_of(world, Ints(20'000, 1), {20'000});
    if (rank_of(world) == 1) {
      static const World kept = world;
      EXPECT_OK(world.group().start({op::AllReduce{tensor, tensor}}));
      const_cast<World&>(world) = {};
      std::exit(0);
    }
    absl::SleepFor(absl::Milliseconds(50));
    EXPECT_OK(complete(world.group(), op::AllReduce{tensor, tensor}));
    EXPECT_EQ(values_of(tensor), Ints(20'000, 2));
    EXPECT_OK(world.close());
  }));
}

TEST_CASE("exit() while other threads are in calls ends the process, and the peers name it", "[hardware]") {
  EVERY_BACKEND(backend);
  require_all_ok(run_ranks(job_on(backend, 2), [](const World& world) {
    const ProcessGroup other = warm_group(world, {0, 1});
    EXPECT_OK(world.group().barrier());
    if (rank_of(world) == 1) {
      EXPECT_OK(other.start({op::Barrier{}}));
      std::thread([] {
        absl::SleepFor(absl::Milliseconds(50));
        std::exit(0);
      }).detach();
    }
    EXPECT_ERROR(complete(world.group(), op::Recv{tensor_of(world, {0}, {1}), GlobalRank(1 - rank_of(world))}),
                 kUnavailable, culprit(1));
  }));
}

TEST_CASE("a forked child is refused its parent's world, and exits without harm to the job", "[hardware]") {
  EVERY_BACKEND(backend);
  on_ranks(job_on(backend, 2), [](const World& world) {
    ProcessGroup group = warm_group(world, {0, 1});
    const Work work = VALUE(world.group().start({op::Barrier{}}));
    const Outcome child = run_processes(1, [&](int) {
      EXPECT_ERROR(group.barrier(), kFailedPrecondition, "forked child");
      EXPECT_ERROR(group.start({op::Barrier{}}), kFailedPrecondition, "forked child");
      EXPECT_ERROR(world.new_group(global_ranks({0, 1})), kFailedPrecondition, "forked child");
      EXPECT_ERROR(work.wait(), kFailedPrecondition, "forked child");
      world.abort(absl::CancelledError("only the child has failed"));
      group = {};
      static const World kept = std::move(const_cast<World&>(world));
      std::exit(0);
    })[0];
    EXPECT_EQ(child.output, "");
    EXPECT(child.ok());
    EXPECT_OK(work.wait());
    EXPECT_OK(complete(group, sum_of_ones(world, 20'000)));
  });
}

TEST_CASE("different groups can be used from different threads at once", "[hardware]") {
  EVERY_BACKEND(backend);
  on_ranks(job_on(backend, 3), [](const World& world) {
    // Only CPU tensors, since all ranks must give a GPU its work in one order.
    const auto use = [&](const ProcessGroup& group, int64_t value) {
      for (const int64_t count : {1, 300, 20'000, 1, 300, 20'000}) {
        const Tensor tensor = VALUE(Tensor::from_vector(Ints(count, value), {count}));
        EXPECT_OK(group.all_reduce(tensor));
        EXPECT_EQ(values_of(tensor), Ints(count, 3 * value));
      }
    };
    auto first = std::async(std::launch::async, use, VALUE(world.new_group(global_ranks({2, 1, 0}))), 1);
    auto second = std::async(std::launch::async, use, VALUE(world.new_group(global_ranks({0, 1, 2}))), 2);
    for (int round = 0; round < 6; ++round) EXPECT_OK(complete(world.group(), sum_of_ones(world)));
    first.get();
    second.get();
  });
}

}  // namespace
}  // namespace meshcomm::test
