#include "absl/time/clock.h"
#include "meshcomm/dtensor/state_dict.h"
#include "tests/dtensor/samples.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

DeviceMesh mesh_of(const World& world, const char* text) {
  return VALUE(DeviceMesh::create(world, VALUE(parse_mesh(text))));
}

TEST_CASE("distribute on a slice takes its source as either kind of rank") {
  on_ranks(8, [](const World& world) {
    const int rank = world.rank().value();
    const int row = rank / 4;
    const DeviceMesh tp = VALUE(mesh_of(world, "dp=2,tp=4").slice({"tp"}));
    const Tensor weight = rank % 4 == 0 ? VALUE(Tensor::from_vector(iota(8, 100 * row), {8})) : meta_of({8});
    if (row == 1) {
      EXPECT_ERROR(DTensor::distribute(weight, tp, {Shard{0}}, GroupRank(4)), kInvalidArgument, "4,5,6,7",
                   "Did you mean GlobalRank(4), which is GroupRank(0)");
      EXPECT_ERROR(DTensor::distribute(weight, tp, {Shard{0}}, GlobalRank(0)), kInvalidArgument, "4,5,6,7");
    }
    for (const Rank source : {Rank(GroupRank(0)), Rank(GlobalRank(4 * row))}) {
      const Tensor local = VALUE(VALUE(DTensor::distribute(weight, tp, {Shard{0}}, source)).to_local());
      EXPECT_EQ(local.device(), world.device());
      EXPECT_EQ(values_of(local), iota(2, 100 * row + 2 * (rank % 4)));
    }
  });
}

TEST_CASE("what one rank alone gets wrong in distribute fails on all") {
  on_ranks(4, [](const World& world) {
    const int rank = world.rank().value();
    const DeviceMesh whole = mesh_of(world, "dp=2,tp=2");
    const Tensor good = tensor_of(world, iota(6), {6});
    for (const DeviceMesh& mesh : {whole, VALUE(whole.slice({"tp", "dp"}))}) {
      EXPECT_ERROR(DTensor::distribute(rank == 3 ? meta_of({6}) : good, mesh, placed("R,S(0)"), GlobalRank(3)),
                   kFailedPrecondition, "global rank 3", "meta tensor");
      EXPECT_ERROR(DTensor::distribute(rank == 2 ? meta_of({5}) : good, mesh, placed("R,S(0)")), kFailedPrecondition,
                   "global rank 2", "int64[5]", "int64[6]");
      EXPECT_ERROR(DTensor::distribute(good, mesh, placed(rank == 1 ? "R,S(1)" : "R,S(0)")), kInvalidArgument,
                   "global rank 1", "dim 1 is out of range");
      EXPECT_EQ(values_of(VALUE(VALUE(DTensor::distribute(good, mesh, placed("R,S(0)"))).full_tensor())), iota(6));
    }
  });
}

TEST_CASE("from_local refuses widths that are not torch.chunk's, unless sizes gives them") {
  on_ranks(4, [](const World& world) {
    const int rank = world.rank().value();
    const DeviceMesh mesh = mesh_of(world, "tp=4");
    const Tensor local = tensor_of(world, iota(rank + 2, Ints{0, 2, 5, 9}[rank]), {1, rank + 2});
    const absl::StatusOr<DTensor> plain = DTensor::from_local(local, mesh, {Shard{1}}, {1, 14});
    rank == 2 ? EXPECT_OK(plain) : EXPECT_ERROR(plain, kInvalidArgument, "Shard::sizes");
    const DTensor sized = VALUE(DTensor::from_local(local, mesh, {Shard{1, {2, 3, 4, 5}}}, {1, 14}));
    EXPECT_EQ(VALUE(sized.to_local()).data(), local.data());
    EXPECT_EQ(values_of(VALUE(sized.full_tensor())), iota(14));
    EXPECT_EQ(to_string(sized), "int64[1,14] as S(1,sizes=[2,3,4,5]) on tp=4");
  });
}

TEST_CASE("a meta DTensor gets storage when it receives, and cannot be a source") {
  on_ranks(2, [](const World& world) {
    const DeviceMesh mesh = mesh_of(world, "tp=2");
    const DTensor meta = VALUE(DTensor::meta(mesh, {Shard{0}}, {4}, DType::int64));
    const Tensor handle = VALUE(meta.to_local());
    EXPECT_ERROR(meta.full_tensor(), kFailedPrecondition, "meta tensor");
    EXPECT_ERROR(meta.redistribute(placed("S(0,sizes=[1,3])")), kFailedPrecondition, "meta tensor");
    EXPECT_OK(
        meta.copy_from(VALUE(DTensor::distribute(tensor_of(world, iota(4), {4}), mesh, placed("S(0,sizes=[1,3])")))));
    EXPECT_EQ(values_of(handle), iota(2, 2 * world.rank().value()));
    EXPECT_EQ(values_of(VALUE(meta.full_tensor())), iota(4));
  });
}

TEST_CASE("ranks that disagree about a DTensor all get an error") {
  const int kind = GENERATE(0, 1, 2, 3, 4);
  // On a GPU, only a strict check makes the call itself fail.
  const Job job{.size = 2, .before_joining = [](int) { setenv("MESHCOMM_CHECK", "strict", 1); }};
  require_all_ok(run_ranks(job, [&](const World& world) {
    const bool first = world.rank().value() == 0;
    const DeviceMesh mesh = mesh_of(world, "tp=2");
    const Tensor local = tensor_of(world, iota(4), {2, 2});
    const DTensor rows = VALUE(DTensor::from_local(local, mesh, {Shard{0}}, {4, 2}));
    if (kind == 0) {  // The buffers are alike, and only the layouts differ.
      const DTensor columns = VALUE(DTensor::from_local(local, mesh, {Shard{1}}, {2, 4}));
      EXPECT_ERROR((first ? rows : columns).full_tensor(), kFailedPrecondition, "DTensor::full_tensor");
    } else if (kind == 1) {
      const DTensor hollow = VALUE(DTensor::from_local(meta_of({2, 2}), mesh, {Shard{0}}, {4, 2}));
      EXPECT_ERROR((first ? hollow : rows).full_tensor(), kFailedPrecondition, "meta tensor", "global rank 0");
    } else if (kind == 2) {  // One rank goes on to the next call, which is like the one that it was refused.
      if (first) EXPECT_ERROR(rows.redistribute({Shard{5}}), kInvalidArgument, "dim 5");
      EXPECT_ERROR(rows.redistribute({Replicate{}}), kFailedPrecondition, "DTensor::redistribute");
    } else if (kind == 3) {
      const DTensor whole = VALUE(DTensor::empty(mesh, {Replicate{}}, {4, 2}, DType::int64));
      if (first) EXPECT_ERROR(whole.copy_from(DTensor()), kInvalidArgument, "default-constructed");
      EXPECT_ERROR(whole.copy_from(rows), kFailedPrecondition, "DTensor::copy_from");
    } else if (first) {
      EXPECT_ERROR(rows.full_tensor(), kUnavailable, "global rank 1");
    }
  }));
}

TEST_CASE("a call that every rank is refused leaves the mesh working") {
  on_ranks(2, [](const World& world) {
    const DeviceMesh mesh = mesh_of(world, "tp=2");
    const DTensor tensor = VALUE(DTensor::distribute(tensor_of(world, iota(4), {4}), mesh, {Shard{0}}));
    const Tensor repeated =
        VALUE(Tensor::view(VALUE(tensor.to_local()).data(), {4}, DType::int64, world.device(), {0}));
    EXPECT_ERROR(tensor.redistribute(placed("R,R")), kInvalidArgument, "one placement for each");
    EXPECT_ERROR(tensor.redistribute(placed("P(avg)")), kInvalidArgument, "P(avg) of int64");
    EXPECT_ERROR(VALUE(DTensor::empty(mesh, {Shard{0}}, {5}, DType::int64)).copy_from(tensor), kInvalidArgument,
                 "int64[4]", "int64[5]");
    EXPECT_ERROR(VALUE(DTensor::from_local(repeated, mesh, {Replicate{}}, {4})).copy_from(tensor), kInvalidArgument,
                 "overlaps itself");
    EXPECT_ERROR(DTensor().full_tensor(), kInvalidArgument, "default-constructed");
    EXPECT_ERROR(tensor.copy_from({}), kInvalidArgument, "default-constructed");
    EXPECT_EQ(values_of(VALUE(tensor.full_tensor())), iota(4));
  });
}

TEST_CASE("a call that is refused for a different reason on each rank leaves the meshes working") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh mesh = mesh_of(world, "tp=4");
    const DTensor tensor = VALUE(DTensor::distribute(tensor_of(world, iota(4), {4}), mesh, {Shard{0}}));
    const DTensor hollow = VALUE(DTensor::meta(mesh, {Shard{0}}, {4}, DType::int64));
    const Tensor repeated =
        VALUE(Tensor::view(VALUE(tensor.to_local()).data(), {4}, DType::int64, world.device(), {0}));
    for (const DeviceMesh& other : {mesh, mesh_of(world, "a=2,b=2")}) {
      const Placements replicated(other.grid().dims().size());
      const DTensor whole = VALUE(DTensor::empty(other, replicated, {4}, DType::int64));
      for (int turn = 0; turn < 4; ++turn) {
        switch ((world.rank().value() + turn) % 4) {
          case 0:
            EXPECT_ERROR(whole.copy_from(hollow), kFailedPrecondition, "meta tensor");
            break;
          case 1:
            EXPECT_ERROR(VALUE(DTensor::from_local(repeated, other, replicated, {4})).copy_from(tensor),
                         kInvalidArgument, "overlaps itself");
            break;
          case 2:
            EXPECT_ERROR(tensor.redistribute(other, placed("R,R,R")), kInvalidArgument, "one placement for each");
            break;
          default:
            EXPECT_ERROR(VALUE(DTensor::empty(other, replicated, {5}, DType::int64)).copy_from(tensor),
                         kInvalidArgument, "must be equal");
        }
        EXPECT_OK(whole.copy_from(tensor));
        EXPECT_EQ(values_of(VALUE(whole.to_local())), iota(4));
      }
    }
  });
}

TEST_CASE("a meta source on another mesh is named on every rank, whichever comes first") {
  const bool source_is_late = GENERATE(false, true);
  require_all_ok(run_ranks({4}, [&](const World& world) {
    const DeviceMesh first = VALUE(DeviceMesh::create(world, {{"fsdp", 2}}, global_ranks({0, 1})));
    const DeviceMesh second = VALUE(DeviceMesh::create(world, {{"tp", 2}}, global_ranks({2, 3})));
    const DTensor target = VALUE(DTensor::meta(second, {Shard{1}}, {4, 4}, DType::int64));
    if (first.coordinate().has_value() == source_is_late) absl::SleepFor(absl::Milliseconds(50));
    absl::Status status = target.copy_from(VALUE(DTensor::meta(first, {Shard{0}}, {4, 4}, DType::int64)));
    status.Update(world.close());  // On a GPU, the call itself may only have been queued.
    EXPECT_ERROR(status, kFailedPrecondition, "DTensor::copy_from", "the source is a meta tensor on global rank");
  }));
}

TEST_CASE("a gradient norm by is_primary counts a replicated tensor once") {
  on_ranks(2, [](const World& world) {
    const DeviceMesh mesh = mesh_of(world, "tp=2");
    int64_t squares = 0;
    for (const DTensor& gradient : {VALUE(DTensor::distribute(tensor_of(world, {3, 4}, {2}), mesh, {Shard{0}})),
                                    VALUE(DTensor::distribute(tensor_of(world, {12}, {1}), mesh, {Replicate{}}))}) {
      if (!gradient.layout().is_primary(world.rank())) continue;
      for (const int64_t value : values_of(VALUE(gradient.to_local()))) squares += value * value;
    }
    const Tensor total = tensor_of(world, {squares}, {});
    EXPECT_OK(world.group().all_reduce(total));
    EXPECT_EQ(values_of(total), Ints{13 * 13});
  });
}

TEST_CASE("broadcast_from_owner gives every stage the whole weight") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh mesh = mesh_of(world, "pp=2,tp=2");
    const ProcessGroup pipeline = VALUE(mesh.group("pp"));
    const int stage = pipeline.rank().value();
    const Tensor plain = tensor_of(world, iota(15), {3, 5});
    const auto from_stage = [&](int owner, const AnyTensor& tensor) {
      return broadcast_from_owner(pipeline, stage == owner ? std::optional(tensor) : std::nullopt);
    };
    EXPECT_EQ(VALUE(full_tensor(plain)).data(), plain.data());
    for (int owner = 0; owner < 2; ++owner) {
      const DTensor weight = VALUE(DTensor::distribute(plain, VALUE(mesh.select("pp", owner)), {Shard{1}}));
      for (const Tensor& whole : {VALUE(from_stage(owner, weight)), VALUE(broadcast_from_owner(pipeline, weight)),
                                  VALUE(from_stage(owner, plain))}) {
        EXPECT_EQ(whole.shape(), Shape{3, 5});
        EXPECT_EQ(values_of(whole), iota(15));
      }
    }
    EXPECT_EQ(values_of(VALUE(from_stage(1, VALUE(tensor_of(world, iota(4), {2, 2}).transpose(0, 1))))),
              Ints{0, 2, 1, 3});
    EXPECT_EQ(VALUE(from_stage(1, tensor_of(world, {}, {0, 3}))).shape(), Shape{0, 3});

    EXPECT_ERROR(from_stage(2, plain), kNotFound, "no member");
    EXPECT_ERROR(from_stage(1, meta_of({2})), kFailedPrecondition, "meta tensor", "global rank");
    EXPECT_ERROR(from_stage(0, Pieces{{2}, DType::int64, {}}), kInvalidArgument, "Pieces");
    EXPECT_ERROR(broadcast_from_owner(pipeline, tensor_of(world, iota(stage), {stage})), kFailedPrecondition,
                 "int64[0]", "int64[1]");
    EXPECT_EQ(values_of(VALUE(broadcast_from_owner(pipeline, tensor_of(world, {stage + 7}, {})))), Ints{7});
  });
}

}  // namespace
}  // namespace meshcomm::test
