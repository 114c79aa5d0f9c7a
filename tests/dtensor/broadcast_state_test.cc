#include <cstring>

#include "meshcomm/collectives/group_access.h"
#include "meshcomm/dtensor/state_dict.h"
#include "tests/dtensor/samples.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

using internal::GroupAccess;

TEST_CASE("broadcast_state gives meta tensors storage and values, with dtypes mixed in one bucket") {
  const int size = GENERATE(1, 3);
  on_ranks(size, [](const World& world) {
    const bool is_root = world.rank().value() == world.size() - 1;
    const auto values = [](const Tensor& tensor, int seed) { return random_bytes(tensor.nbytes(), seed); };
    StateDict state;
    std::vector<Tensor> handles;
    for (const DType dtype : {DType::uint8, DType::bfloat16, DType::float32}) {
      for (const Shape& shape : {Shape{}, Shape{0, 2}, Shape{3}, Shape{5, 7}}) {
        // The root loaded its model on the CPU, whatever the world's device.
        const Tensor tensor = VALUE(Tensor::empty(shape, dtype, is_root ? Device::cpu() : Device::meta()));
        if (is_root) set_bytes(tensor, values(tensor, std::ssize(handles)));
        state["w" + std::to_string(handles.size())] = tensor;
        handles.push_back(tensor);
      }
    }
    StateDict none;
    const auto collectives = [&](StateDict& entries) {
      const int64_t before = GroupAccess::traffic(world).collectives;
      EXPECT_OK(broadcast_state(world.group(), entries, GlobalRank(world.size() - 1)));
      return GroupAccess::traffic(world).collectives - before;
    };
    EXPECT_EQ(collectives(state) - collectives(none), world.size() > 1 ? 1 : 0);
    for (int at = 0; at < std::ssize(handles); ++at) {
      EXPECT_EQ(handles[at].device(), is_root ? Device::cpu() : world.device());
      EXPECT_EQ(bytes_of(handles[at]), values(handles[at], at));
    }
  });
}

TEST_CASE("broadcast_state sends tied weights once and keeps them tied") {
  on_ranks(4, [](const World& world) {
    constexpr int64_t kCount = 40'000;
    const int rank = world.rank().value();
    const auto own = [&] { return rank == 3 ? tensor_of(world, Ints(kCount), {kCount}) : meta_of({kCount}); };
    // The root has two equal views, rank 1 one meta handle, rank 2 two of them, and rank 3 two real tensors.
    const Tensor embedding = rank == 0 ? tensor_of(world, iota(kCount), {kCount}) : own();
    const Tensor head = rank == 0 ? VALUE(embedding.reshape({-1})) : rank == 1 ? embedding : own();
    StateDict state = {{"embedding", embedding}, {"head", head}};
    const int64_t before = GroupAccess::traffic(world).bytes_received;
    EXPECT_OK(broadcast_state(world.group(), state, GroupRank(0)));
    EXPECT(GroupAccess::traffic(world).bytes_received - before < 8 * kCount + 1000);
    EXPECT_EQ(embedding.data() == head.data(), rank != 3);
    for (const Tensor& tensor : {embedding, head}) EXPECT(values_of(tensor) == iota(kCount));
  });
}

TEST_CASE("broadcast_state sends the local parts of DTensors and Pieces, to strided views too") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}));
    const ProcessGroup replicas = VALUE(mesh.group("dp"));
    const bool is_root = replicas.rank() == GroupRank(0);
    const Placements placements = placed("R,S(1,segments=[2,4])");
    const DTensor loaded = VALUE(DTensor::distribute(tensor_of(world, iota(18), {3, 6}), mesh, placements));
    const DTensor weight = is_root ? loaded : VALUE(DTensor::meta(mesh, placements, {3, 6}, DType::int64));
    const Tensor turned = VALUE(tensor_of(world, is_root ? iota(4) : Ints(4), {2, 2}).transpose(0, 1));
    const DeviceMesh elsewhere = VALUE(mesh.select("tp", 1 - world.rank().value() % 2));
    StateDict state = {{"weight", weight},
                       {"heads", Pieces{{8, 2}, DType::int64, {{{4, 0}, turned}}}},
                       {"elsewhere", VALUE(DTensor::meta(elsewhere, {Replicate{}}, {2}, DType::int64))}};
    EXPECT_OK(broadcast_state(replicas, state, GroupRank(0)));
    EXPECT_EQ(values_of(VALUE(weight.full_tensor())), iota(18));
    EXPECT_EQ(values_of(turned), Ints{0, 2, 1, 3});

    StateDict shards = {{"weight", weight}};
    EXPECT_ERROR(broadcast_state(VALUE(mesh.group("tp")), shards, GroupRank(0)), kFailedPrecondition, "\"weight\"",
                 "{[0:3,1:2]+[0:3,4:6]} of int64[3,6]", "{[0:3,0:1]+[0:3,2:4]} of int64[3,6]");
    StateDict terms = {{"sum", VALUE(DTensor::empty(mesh, placed("P,R"), {2}, DType::int64))}};
    EXPECT_ERROR(broadcast_state(replicas, terms, GroupRank(0)), kFailedPrecondition, "term 0", "term 1");
  });
}

TEST_CASE("broadcast_state cuts a model that is larger than its bucket", "[cpu]") {
  on_ranks(2, [](const World& world) {
    const bool is_root = world.rank().value() == 0;
    constexpr int64_t kRows = 140, kWidth = 250'000;
    const Tensor wide = VALUE(world.empty({kRows, kWidth + 1}, DType::uint8));
    const auto row = [&](const Tensor& tensor, int64_t at) {
      return static_cast<uint8_t*>(tensor.data()) + at * tensor.strides()[0];
    };
    const Tensor large = is_root ? VALUE(wide.narrow(1, 0, kWidth)) : meta_of({kRows, kWidth}, DType::uint8);
    StateDict state = {{"large", large}};
    std::vector<Tensor> small;
    for (int at = 0; at < kRows; ++at) {
      if (is_root) std::memset(row(large, at), at, kWidth);
      small.push_back(is_root ? VALUE(large.narrow(0, at, 1)) : meta_of({1, kWidth}, DType::uint8));
      state[std::to_string(at)] = small.back();
    }
    EXPECT_OK(broadcast_state(world.group(), state, GroupRank(0)));
    for (int at = 0; at < kRows; ++at) {
      const Bytes expected(kWidth, at);
      EXPECT(std::memcmp(row(large, at), expected.data(), kWidth) == 0);
      EXPECT(std::memcmp(small[at].data(), expected.data(), kWidth) == 0);
    }
  });
}

TEST_CASE("broadcast_state names what is wrong on every rank, and changes nothing") {
  on_ranks(3, [](const World& world) {
    const int rank = world.rank().value();
    const Tensor values = tensor_of(world, iota(6), {6});
    const Tensor untouched = rank == 0 ? tensor_of(world, {7}, {1}) : meta_of({1});
    // Only the rank `odd` has these entries in place of "w".
    const auto broadcast = [&](int odd, const StateDict& entries, Rank root = GroupRank(0)) {
      StateDict state = rank == odd ? entries : StateDict{{"w", values}};
      state["fine"] = untouched;
      return broadcast_state(world.group(), state, root);
    };
    EXPECT_ERROR(broadcast(0, {{"w", meta_of({6})}}), kFailedPrecondition, "global rank 0", "\"w\"", "meta tensor");
    EXPECT_ERROR(broadcast(2, {{"w", meta_of({5})}}), kFailedPrecondition, "global rank 2", "\"w\" is int64[5]",
                 "int64[6] at the root");
    EXPECT_ERROR(broadcast(1, {{"w", meta_of({6}, DType::float32)}}), kFailedPrecondition, "\"w\" is float32[6]");
    const DeviceMesh two = VALUE(DeviceMesh::create(world, {{"tp", 2}}, global_ranks({0, 1})));
    StateDict empty_or_absent = {{"e", VALUE(DTensor::empty(two, {Shard{0}}, {0}, DType::int64))}};
    EXPECT_ERROR(broadcast_state(world.group(), empty_or_absent, GroupRank(0)), kFailedPrecondition, "global rank 2",
                 "mesh of other ranks");
    EXPECT_ERROR(broadcast(1, {}), kFailedPrecondition, "global rank 1", "\"w\" is absent");
    EXPECT_ERROR(broadcast(2, {{"w", values}, {"x", values}}), kFailedPrecondition, "\"x\"", "absent at the root");
    EXPECT_ERROR(broadcast(1, {{"w", Tensor()}}), kInvalidArgument, "\"w\"", "default-constructed");
    EXPECT_ERROR(broadcast(1, {{"w", VALUE(Tensor::view(values.data(), {6}, DType::int64, world.device(), {0}))}}),
                 kInvalidArgument, "\"w\"", "overlaps itself");
    EXPECT_ERROR(broadcast(-1, {}, GroupRank(3)), kInvalidArgument, "out of range");
    StateDict halves = {{"a", VALUE(values.narrow(0, 0, 3))}, {"b", VALUE(values.narrow(0, rank == 1 ? 0 : 3, 3))}};
    EXPECT_ERROR(broadcast_state(world.group(), halves, GroupRank(rank / 2)), kFailedPrecondition, "the root is");
    EXPECT_ERROR(broadcast_state(world.group(), halves, GroupRank(0)), kFailedPrecondition, "\"b\" is tied to");
    halves["b"] = VALUE(values.narrow(0, 2, 3));
    EXPECT_ERROR(broadcast_state(world.group(), halves, GroupRank(0)), kInvalidArgument, "share memory");
    EXPECT_EQ(untouched.device().is_meta(), rank != 0);
    EXPECT_OK(broadcast(-1, {}));
    EXPECT_EQ(values_of(untouched), Ints{7});
  });
}

}  // namespace
}  // namespace meshcomm::test
