// Handles, threads and memory.
#include <future>
#include <thread>

#include "absl/time/clock.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

TEST_CASE("a group and a tensor outlive the handle of their world") {
  require_all_ok(run_processes(1, [](int) {
    ProcessGroup group;
    Tensor tensor;
    {
      const World world = VALUE(World::from_env());
      EXPECT_EQ(world.size(), 1);
      group = world.group();
      tensor = VALUE(world.empty({2}, DType::int64));
    }
    set_bytes(tensor, Bytes(16));
    EXPECT_OK(group.all_reduce(tensor));
    group = {};
    EXPECT_EQ(values_of(tensor), Ints{0, 0});
  }));
}

TEST_CASE("tensors stay alive while work on them is in flight") {
  on_ranks(2, [](const World& world) {
    const ProcessGroup group = VALUE(world.new_group(global_ranks({0, 1})));
    const Tensor sum = tensor_of(world, Ints(50'000), {50'000});
    if (world.rank() == GlobalRank(1)) EXPECT_OK(world.group().barrier());
    EXPECT_OK(group.start({op::AllReduce{tensor_of(world, Ints(50'000, 3), {50'000}), sum}}));
    const Tensor likely_reuse = tensor_of(world, Ints(50'000, -1), {50'000});
    if (world.rank() == GlobalRank(0)) EXPECT_OK(world.group().barrier());
    EXPECT_OK(world.close());
    EXPECT_EQ(values_of(sum), Ints(50'000, 6));
    EXPECT_ERROR(group.barrier(), kFailedPrecondition, "closed");
    EXPECT_ERROR(world.new_group(global_ranks({0, 1})), kFailedPrecondition, "closed");
  });
}

TEST_CASE("a tensor in flight may hold the last handle of its world") {
  require_all_ok(run_ranks({2}, [](const World& world) {
    int64_t value = 1;
    Work work;
    {
      const auto owner = std::make_shared<World>(std::move(const_cast<World&>(world)));
      if (owner->rank() == GlobalRank(1)) absl::SleepFor(absl::Milliseconds(50));
      const Tensor tensor = VALUE(Tensor::view(&value, {}, DType::int64, Device::cpu(), {}, owner));
      work = VALUE(owner->group().start({op::AllReduce{tensor, tensor}}));
    }
    EXPECT_OK(work.wait());
    EXPECT_EQ(value, 2);
  }));
}

TEST_CASE("a root may drop its group before the others have read") {
  on_ranks(3, [](const World& world) {
    const bool is_root = world.rank() == GlobalRank(0);
    const Tensor tensor = tensor_of(world, {is_root ? 7 : 0}, {1});
    ProcessGroup group = VALUE(world.new_group(global_ranks({0, 1, 2})));
    if (!is_root) EXPECT_OK(world.group().barrier());
    EXPECT_OK(group.broadcast(tensor, GroupRank(0)));
    group = {};
    if (is_root) EXPECT_OK(world.group().barrier());
    EXPECT_EQ(values_of(tensor), Ints{7});
  });
}

TEST_CASE("a forked child that allocates and drops its handles does the job no harm", "[one host]") {
  on_ranks(2, [](const World& world) {
    ProcessGroup group = VALUE(world.new_group(global_ranks({0, 1})));
    const Tensor kept = VALUE(world.empty({1}, DType::uint8));
    set_bytes(kept, {1});
    const Outcome child = run_processes(1, [&](int) {
      set_bytes(VALUE(world.empty({1}, DType::uint8)), {9});
      EXPECT_ERROR(world.close(), kFailedPrecondition, "forked child");
      group = {};
      const_cast<World&>(world) = {};
    })[0];
    EXPECT_EQ(child.output, "");
    EXPECT(child.ok());
    EXPECT_EQ(bytes_of(VALUE(world.empty({1}, DType::uint8))), Bytes{0});
    if (world.rank() == GlobalRank(1)) absl::SleepFor(absl::Milliseconds(50));
    EXPECT_OK(group.all_reduce(kept));
    EXPECT_EQ(bytes_of(kept), Bytes{2});
  });
}

TEST_CASE("leaving without close is clean and silent") {
  const std::vector<Outcome> outcomes = run_ranks(
      {3}, [](const World& world) { EXPECT_OK(world.group().broadcast(tensor_of(world, {1}, {1}), GroupRank(0))); });
  require_all_ok(outcomes);
  for (const Outcome& outcome : outcomes) CHECK(outcome.output.empty());
}

TEST_CASE("ranks may be threads, and each may use several groups at once") {
  on_threads({3}, [](const World& world) {
    const int rank = world.rank().value();
    const auto use = [&](const ProcessGroup& group) {
      for (const int64_t count : {1, 1000, 300'000, 1, 1000}) {
        for (const Tensor& tensor :
             {VALUE(world.empty({count}, DType::int64)), VALUE(Tensor::empty({count}, DType::int64))}) {
          EXPECT_OK(tensor.copy_from(tensor_of(world, Ints(count, rank), {count})));
          EXPECT_OK(group.all_reduce(tensor));
          if (rank < 2) EXPECT_OK(rank == 0 ? group.send(tensor, GlobalRank(1)) : group.recv(tensor, GlobalRank(0)));
          EXPECT_OK(group.broadcast(tensor, GlobalRank(1)));
          EXPECT_EQ(values_of(tensor), Ints(count, 3));
        }
      }
    };
    auto beside = std::async(std::launch::async, use, VALUE(world.new_group(global_ranks({2, 1, 0}))));
    use(world.group());
    beside.get();
  });
}

}  // namespace
}  // namespace meshcomm::test
