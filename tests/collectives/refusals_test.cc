// Calls that one rank can see are wrong. Nothing is sent, so the group still works when all are refused.
#include "tests/support/catch.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

template <typename Root>
concept ValidRoot = requires(ProcessGroup group, Tensor tensor, Root root) {
  group.broadcast(tensor, root);
};
static_assert(ValidRoot<GroupRank> && ValidRoot<GlobalRank> && !ValidRoot<int>);
static_assert(!std::is_constructible_v<GroupRank, GlobalRank> && !std::is_constructible_v<int, GlobalRank>);

void expect_working(const World& world, const ProcessGroup& group) {
  const Tensor count = tensor_of(world, {1}, {1});
  EXPECT_OK(group.all_reduce(count));
  EXPECT_EQ(values_of(count), Ints{group.size()});
}

TEST_CASE("a root of the wrong kind is refused with the members and the likely fix") {
  on_ranks(8, [](const World& world) {
    if (world.rank() < GlobalRank(4)) return;
    const ProcessGroup row = VALUE(world.new_group(global_ranks({4, 5, 6, 7})));
    const Tensor tensor = tensor_of(world, {world.rank().value()}, {1});
    EXPECT_ERROR(row.broadcast(tensor, GroupRank(4)), kInvalidArgument, "broadcast on", "global ranks 4,5,6,7",
                 "root GroupRank(4) is out of range for a group of 4",
                 "Did you mean GlobalRank(4), which is GroupRank(0) here?");
    EXPECT_ERROR(row.broadcast(tensor, GlobalRank(0)), kInvalidArgument, "global ranks 4,5,6,7",
                 "Did you mean GroupRank(0), which is GlobalRank(4) here?");
    EXPECT_ERROR(row.send(tensor, GroupRank(-1)), kInvalidArgument, "peer GroupRank(-1)");
    EXPECT_OK(row.broadcast(tensor, row.rank().value() % 2 == 0 ? Rank(GlobalRank(4)) : Rank(GroupRank(0))));
    EXPECT_EQ(values_of(tensor), Ints{4});
    EXPECT_EQ(VALUE(row.to_group_rank(GlobalRank(6))), GroupRank(2));
    EXPECT_EQ(VALUE(row.to_global_rank(GroupRank(3))), GlobalRank(7));
    EXPECT_ERROR(row.to_global_rank(GlobalRank(3)), kInvalidArgument, "not a member");
  });
}

TEST_CASE("shapes, dtypes and rows that do not fit are refused") {
  on_ranks(2, [](const World& world) {
    const ProcessGroup group = world.group();
    const auto make = [&](Dims shape, DType dtype = DType::float32) { return VALUE(world.empty(shape, dtype)); };
    EXPECT_ERROR(group.all_gather(make({2, 3}), make({5, 3})), kInvalidArgument, "[5,3]", "2 pieces like [2,3]");
    EXPECT_ERROR(group.all_gather(make({2, 3}), make({2, 6})), kInvalidArgument, "along dim 0");
    EXPECT_ERROR(group.all_gather(make({2}), make({4}, DType::int32)), kInvalidArgument, "float32[2]", "int32[4]");
    EXPECT_ERROR(group.reduce_scatter(make({5}), make({2})), kInvalidArgument, "give `rows`");
    EXPECT_ERROR(group.all_to_all(make({3}), make({3})), kInvalidArgument, "does not divide among 2");
    EXPECT_ERROR(group.run(op::AllReduce{make({2, 3}), make({3, 2})}), kInvalidArgument, "[2,3]", "[3,2]");
    EXPECT_ERROR(group.run(op::AllGather{make({2}), make({4}), {4}}), kInvalidArgument, "1 entries");
    EXPECT_ERROR(group.run(op::AllGather{make({2}), make({4}), {2, 3}}), kInvalidArgument, "adds up to 5");
    EXPECT_ERROR(group.run(op::AllGather{make({2}), make({4}), {5, -1}}), kInvalidArgument, "negative");
    EXPECT_ERROR(group.run(op::AllGather{make({2}), make({4}), {1, 3}}), kInvalidArgument, "its piece has shape [2]");
    EXPECT_ERROR(group.run(op::AllToAll{make({4}), make({4}), {1, 3}, {2, 2}}), kInvalidArgument, "for itself");
    EXPECT_ERROR(group.run(op::Gather{make({2}), std::nullopt, group.rank()}), kInvalidArgument, "must give `out`");
    EXPECT_ERROR(group.all_reduce(make({2}, DType::complex64), ReduceOp::max), kInvalidArgument, "no order");
    EXPECT_ERROR(group.all_reduce(make({2}, DType::boolean), ReduceOp::avg), kInvalidArgument, "booleans");
    EXPECT_ERROR(group.all_reduce(make({2}), static_cast<ReduceOp>(9)), kInvalidArgument, "ReduceOp(9)");
    EXPECT_ERROR(group.all_reduce(Tensor()), kInvalidArgument, "default-constructed");
    EXPECT_ERROR(group.all_reduce(VALUE(Tensor::empty({2}, DType::int8, Device::meta()))), kFailedPrecondition,
                 "int8[2] on meta");
    EXPECT_ERROR(group.barrier({.timeout = absl::ZeroDuration()}), kInvalidArgument, "timeout");
    expect_working(world, group);
  });
}

TEST_CASE("an output that overlaps itself or its input is refused") {
  on_ranks(2, [](const World& world) {
    const ProcessGroup group = world.group();
    const int64_t rank = world.rank().value();
    const Tensor tensor = tensor_of(world, iota(8), {8});
    const auto part = [&](int64_t start, int64_t length) { return VALUE(tensor.narrow(0, start, length)); };
    const Tensor repeated = VALUE(Tensor::view(tensor.data(), {4}, DType::int64, tensor.device(), {0}));
    EXPECT_ERROR(group.all_reduce(repeated), kInvalidArgument, "overlaps itself");
    EXPECT_ERROR(group.run(op::AllReduce{part(0, 4), part(1, 4)}), kInvalidArgument, "overlaps");
    EXPECT_ERROR(group.all_gather(part(4 * (1 - rank), 4), tensor), kInvalidArgument, "own piece");
    EXPECT_ERROR(group.all_to_all(tensor, tensor), kInvalidArgument, "never in place");
    const GroupRank peer(static_cast<int>(1 - rank));
    EXPECT_ERROR(group.start({op::Send{tensor, peer}, op::Recv{part(2, 2), peer}}), kInvalidArgument, "share memory");

    // Neither a repeated input nor the other columns of a matrix is an overlap.
    EXPECT_OK(group.run(op::AllReduce{repeated, part(4, 4)}));
    const Tensor matrix = VALUE(tensor.reshape({4, 2}));
    EXPECT_OK(group.run(op::AllReduce{VALUE(matrix.narrow(1, 0, 1)), VALUE(matrix.narrow(1, 1, 1))}));
    EXPECT_EQ(values_of(tensor), Ints{0, 0, 2, 4, 0, 0, 0, 0});
  });
}

TEST_CASE("a send to oneself needs its recv in the same batch") {
  on_ranks(2, [](const World& world) {
    const ProcessGroup group = world.group();
    const Tensor two = tensor_of(world, {1, 2}, {2});
    EXPECT_ERROR(group.send(two, world.rank()), kInvalidArgument, "itself");
    EXPECT_ERROR(group.start({op::Send{two, world.rank()}, op::Recv{tensor_of(world, {0}, {1}), world.rank()}}),
                 kInvalidArgument, "int64[2]", "int64[1]");
    expect_working(world, group);
  });
}

TEST_CASE("a bad member list is refused") {
  on_ranks(2, [](const World& world) {
    const int rank = world.rank().value();
    EXPECT_ERROR(world.new_group(global_ranks({0, 1, 1})), kInvalidArgument, "GlobalRank(1) is listed twice");
    EXPECT_ERROR(world.new_group(global_ranks({0, 2})), kInvalidArgument, "out of range for a world of 2");
    EXPECT_ERROR(world.new_group(global_ranks({1 - rank})), kInvalidArgument, "the caller");
    EXPECT_ERROR(world.new_group({}), kInvalidArgument, "the caller");
    EXPECT_ERROR(world.host_of(GlobalRank(2)), kInvalidArgument, "GlobalRank(2)");
    expect_working(world, VALUE(world.new_group(global_ranks({0, 1}))));
  });
}

TEST_CASE("default-constructed handles give errors") {
  EXPECT_ERROR(World().new_group({}), kInvalidArgument, "World is default-constructed");
  EXPECT_ERROR(World().empty({1}, DType::int8), kInvalidArgument, "World");
  EXPECT_ERROR(World().close(), kInvalidArgument, "World");
  EXPECT_ERROR(World().group().barrier(), kInvalidArgument, "ProcessGroup");
  EXPECT_ERROR(ProcessGroup().all_gather_bytes("x"), kInvalidArgument, "ProcessGroup");
  EXPECT_ERROR(ProcessGroup().start({}), kInvalidArgument, "ProcessGroup");
  EXPECT_ERROR(Work().wait(), kInvalidArgument, "Work");
  CHECK(ProcessGroup().members().empty());
}

}  // namespace
}  // namespace meshcomm::test
