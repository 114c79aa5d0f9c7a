#include "meshcomm/dtensor/dtensor.h"
#include "tests/dtensor/reference.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

// The global ranks of a group in its order, as an all-gather finds them.
Ints gathered_ranks(const World& world, const ProcessGroup& group) {
  const Tensor all = VALUE(world.empty({group.size()}, DType::int64));
  EXPECT_OK(group.all_gather(tensor_of(world, {world.rank().value()}, {1}), all));
  return values_of(all);
}

TEST_CASE("groups, slices and flattened dims follow the mesh's order") {
  on_ranks(8, [](const World& world) {
    const DeviceMesh mesh =
        VALUE(DeviceMesh::create(world, {{"pp", 2}, {"dp", -1}, {"tp", 2}}, global_ranks({7, 6, 5, 4, 3, 2, 1, 0})));
    const int position = 7 - world.rank().value();
    const int pp = position / 4, dp = position / 2 % 2, tp = position % 2;
    const auto at = [](int p, int d, int t) { return 7 - (4 * p + 2 * d + t); };
    EXPECT_EQ(*mesh.coordinate(), std::vector{pp, dp, tp});
    EXPECT_EQ(gathered_ranks(world, VALUE(mesh.group("dp"))), Ints{at(pp, 0, tp), at(pp, 1, tp)});

    const DeviceMesh turned = VALUE(mesh.slice({"tp", "pp"}));
    const std::vector<int> members = {at(0, dp, 0), at(1, dp, 0), at(0, dp, 1), at(1, dp, 1)};
    EXPECT_EQ(turned.grid(), VALUE(RankGrid::create({{"tp", 2}, {"pp", 2}}, global_ranks(members))));
    EXPECT_EQ(gathered_ranks(world, VALUE(turned.group("pp"))), Ints{at(0, dp, tp), at(1, dp, tp)});
    const DTensor spread = VALUE(DTensor::distribute(tensor_of(world, iota(7), {7}), turned, placed("S(0),S(0)")));
    EXPECT_EQ(values_of(VALUE(spread.full_tensor())), iota(7));

    const DeviceMesh flat = VALUE(mesh.flatten({"pp", "tp"}, "both"));
    EXPECT_EQ(flat.grid().dims()[0], MeshDim{"both", 4});
    EXPECT_EQ(gathered_ranks(world, VALUE(flat.group("both"))),
              Ints{at(0, dp, 0), at(0, dp, 1), at(1, dp, 0), at(1, dp, 1)});
    EXPECT_EQ(gathered_ranks(world, VALUE(flat.group("dp"))), Ints{at(pp, 0, tp), at(pp, 1, tp)});

    const DeviceMesh stage = VALUE(mesh.select("pp", 1));
    EXPECT_EQ(stage.grid(), VALUE(RankGrid::create({{"dp", 2}, {"tp", 2}}, global_ranks({3, 2, 1, 0}))));
    EXPECT_EQ(stage.coordinate().has_value(), pp == 1);
    const DeviceMesh one_rank = VALUE(VALUE(mesh.slice({"tp"})).select("tp", 0));
    const DTensor moved = VALUE(VALUE(DTensor::distribute(tensor_of(world, iota(3), {3}), one_rank, {}))
                                    .redistribute(VALUE(mesh.slice({"tp"})), {Replicate{}}));
    EXPECT_EQ(values_of(VALUE(moved.to_local())), iota(3));
  });
}

TEST_CASE("a rank outside a mesh is refused and blocks nobody") {
  on_ranks(4, [](const World& world) {
    const bool inside = world.rank().value() >= 2;
    // The two halves make different numbers of meshes.
    for (int extra = 0; extra < (inside ? 1 : 3); ++extra) {
      const std::vector<int> half = inside ? std::vector{2, 3} : std::vector{0, 1};
      const DeviceMesh own = VALUE(DeviceMesh::create(world, {{"tp", 2}}, global_ranks(half)));
      EXPECT_EQ(gathered_ranks(world, VALUE(own.group("tp"))), Ints{half[0], half[1]});
    }
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 1}}, global_ranks({3, 2})));
    const DTensor tensor = VALUE(DTensor::distribute(tensor_of(world, iota(4), {4}), mesh, placed("S(0),R")));
    if (inside) return EXPECT_EQ(values_of(VALUE(tensor.full_tensor())), iota(4));
    EXPECT(!mesh.coordinate());
    EXPECT_ERROR(mesh.group("dp"), kFailedPrecondition, "outside the mesh dp=2,tp=1 (global ranks 3,2)");
    EXPECT_ERROR(mesh.slice({"tp"}), kFailedPrecondition, "outside the mesh");
    EXPECT_ERROR(tensor.to_local(), kFailedPrecondition, "outside the mesh");
    EXPECT_ERROR(tensor.full_tensor(), kFailedPrecondition, "outside the mesh");
    EXPECT_OK(tensor.redistribute(placed("R,R")));
    EXPECT_OK(mesh.flatten({"dp", "tp"}, "all"));
  });
}

TEST_CASE("a bad mesh is refused with its cause") {
  on_ranks(2, [](const World& world) {
    EXPECT_ERROR(DeviceMesh::create(world, {{"tp", 4}}), kInvalidArgument, "needs 4 ranks, but there are 2");
    EXPECT_ERROR(DeviceMesh::create(world, {{"tp", 1}}, global_ranks({2})), kInvalidArgument, "a world of 2");
    EXPECT_ERROR(DeviceMesh::create({}, {{"tp", 1}}), kInvalidArgument, "default-constructed");
    EXPECT_ERROR(DeviceMesh().group("tp"), kInvalidArgument, "default-constructed");
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 1}, {"tp", 2}}));
    EXPECT_ERROR(mesh.group("pp"), kInvalidArgument, "no dim \"pp\"");
    EXPECT_ERROR(mesh.slice({}), kInvalidArgument, "at least one");
    EXPECT_ERROR(mesh.slice({"tp", "tp"}), kInvalidArgument, "named twice");
    EXPECT_ERROR(mesh.select("tp", 2), kInvalidArgument, "index 2", "tp=2");
    EXPECT_ERROR(mesh.flatten({"tp"}, "dp"), kInvalidArgument, "named twice");
    const int dp = 1 + world.rank().value();
    EXPECT_ERROR(DeviceMesh::create(world, {{"dp", dp}, {"tp", -1}}), kFailedPrecondition, "dp=1,tp=2", "dp=2,tp=1");
  });
}

}  // namespace
}  // namespace meshcomm::test
