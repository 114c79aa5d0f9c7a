

#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/reduction.h"
#include "meshcomm/dtensor/plan.h"
#include "tests/dtensor/allocations.h"
#include "tests/dtensor/samples.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

using internal::GroupAccess;

DTensor spread(const World& world, const DeviceMesh& mesh, const char* placements, Dims shape) {
  return VALUE(DTensor::distribute(tensor_of(world, iota(product(shape)), shape), mesh, placed(placements)));
}

// The same ranks, with the dims reordered and some of them merged.
DeviceMesh regridded(const DeviceMesh& mesh, Random& shared) {
  std::vector<std::string> names;
  for (const MeshDim& dim : mesh.grid().dims()) names.push_back(dim.name);
  std::shuffle(names.begin(), names.end(), shared);
  const DeviceMesh turned = VALUE(mesh.slice(names));
  std::shuffle(names.begin(), names.end(), shared);
  names.resize(pick(shared, 0, static_cast<int>(names.size())));
  return names.empty() ? turned : VALUE(turned.flatten(names, "merged"));
}

void check_move(const World& world, const Sample& source, const DeviceMesh& mesh, const Layout& to, Random& own) {
  const Layout& from = source.tensor.layout();
  const Context context(to_string(from) + " to " + to_string(to));
  const internal::Traffic before = GroupAccess::traffic(world);
  DTensor result;
  if (pick(own, 0, 1) == 0) {
    result = VALUE(source.tensor.redistribute(mesh, to.placements()));
  } else {
    result = blank_dtensor(mesh, to, own);
    EXPECT_OK(result.copy_from(source.tensor));
  }
  const int64_t received = GroupAccess::traffic(world).bytes_received - before.bytes_received;
  EXPECT_EQ(received, VALUE(Plan::create(from, to, DType::float64, world.rank())).bytes_received());
  if (!has_partial(from) && !has_partial(to)) EXPECT_EQ(received, 8 * count_lacking(from, to, world.rank()));
  expect_values(result, source.whole);
}

TEST_CASE("random layouts reach each other between random meshes, with the fewest bytes") {
  const int size = GENERATE(1, 4, 6, 8);
  on_ranks(size, [](const World& world) {
    Random shared(world.size());
    Random own(100 + world.rank().value());
    for (int round = 0; round < rounds_on(world, 50); ++round) {
      const DeviceMesh first = random_mesh(world, shared);
      const DeviceMesh second = round % 2 == 0 ? random_mesh(world, shared) : regridded(first, shared);
      for (int turn = 0; turn < 30; ++turn) {
        const Shape shape = random_shape(shared);
        const DeviceMesh& origin = turn % 3 == 1 ? second : first;
        const Layout from = random_layout(shared, origin.grid(), shape, random_ops(shared));
        const DeviceMesh& mesh = turn % 3 == 0 ? second : first;
        const Layout to = random_layout(shared, mesh.grid(), shape, random_ops(shared));
        const Sample source = sample_of(origin, from, own);
        check_move(world, source, mesh, to, own);
        if (turn % 3 != 0) continue;
        const GlobalRank owner = mesh.grid().ranks()[shared() % mesh.grid().ranks().size()];
        const Tensor values = world.rank() == owner ? tensor_of(world, source.whole, shape)
                                                    : VALUE(Tensor::empty(shape, DType::float64, Device::meta()));
        const Context context("distribute to " + to_string(to) + " from " + to_string(owner));
        expect_values(VALUE(DTensor::distribute(values, mesh, to.placements(), owner)), source.whole);
      }
    }
  });
}

TEST_CASE("fused QKV goes from tp=2 to tp=4 in one redistribute") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh two = VALUE(DeviceMesh::create(world, {{"tp", 2}}, global_ranks({0, 1})));
    const DeviceMesh four = VALUE(DeviceMesh::create(world, {{"tp", 4}}));
    const DTensor before = spread(world, two, "S(0,segments=[8,4,4])", {16});
    const DTensor after = VALUE(before.redistribute(four, before.layout().placements()));
    const int rank = world.rank().value();
    if (rank == 0) EXPECT_EQ(values_of(VALUE(before.to_local())), Ints{0, 1, 2, 3, 8, 9, 12, 13});
    EXPECT_EQ(values_of(VALUE(after.to_local())), Ints{2 * rank, 2 * rank + 1, 8 + rank, 12 + rank});
  });
}

TEST_CASE("a trip through Partial keeps every bit of every dtype") {
  on_ranks(3, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 3}}));
    const std::vector<double> floats = {-0.0, 0.0, 1.5, -448, 448};
    for (const DType dtype : kAllDTypes) {
      Bytes bytes = random_bytes(5 * size_of(dtype), 1);
      if (dtype == DType::boolean) bytes = {0, 1, 1, 0, 1};
      if (internal::is_floating(dtype)) {
        internal::cast_on_cpu(reinterpret_cast<std::byte*>(bytes.data()), dtype,
                              reinterpret_cast<const std::byte*>(floats.data()), DType::float64, 5);
      }
      const Tensor values = VALUE(world.empty({5}, dtype));
      set_bytes(values, bytes);
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::product, ReduceOp::min, ReduceOp::max}) {
        if (internal::is_complex(dtype) && op != ReduceOp::sum && op != ReduceOp::product) continue;
        for (const char* start : {"R", "S(0)"}) {
          const Context context(to_string(dtype) + " from " + start + " through " + to_string(op));
          const DTensor partial =
              VALUE(VALUE(DTensor::distribute(values, mesh, placed(start))).redistribute({Partial{op}}));
          EXPECT_EQ(partial.dtype(), dtype);
          EXPECT_EQ(bytes_of(VALUE(partial.full_tensor())), bytes);
        }
      }
    }
    const DTensor terms = VALUE(DTensor::from_local(tensor_of(world, {-1, 5}, {2}), mesh, {Partial{}}, {2}));
    EXPECT_EQ(values_of(VALUE(VALUE(terms.redistribute(placed("P(max)"))).full_tensor())), Ints{-3, 15});
  });
}

TEST_CASE("several Partial dims reduce left to right") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"a", 2}, {"b", 2}}));
    const DeviceMesh other = VALUE(DeviceMesh::create(world, {{"c", 4}}));
    // Along "a" the large terms cancel. Along "b" they would swallow the small ones.
    const double term = std::vector{1e30, 1.0, -1e30, 1.0}[world.rank().value()];
    const DTensor terms =
        VALUE(DTensor::from_local(tensor_of(world, std::vector(4, term), {4}), mesh, placed("P(sum),P(avg)"), {4}));
    for (const DTensor& result : {terms, VALUE(terms.redistribute(placed("S(0,order=1),S(0)"))),
                                  VALUE(terms.redistribute(other, placed("R")))}) {
      EXPECT_EQ(values_of<double>(VALUE(result.full_tensor())), std::vector(4, 1.0));
    }
  });
}

TEST_CASE("a pattern with a name crosses the seam as one collective") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}));
    for (const auto& [from, to] : {std::pair("S(0),S(1)", "S(0),R"),
                                   {"S(0),S(0)", "R,R"},
                                   {"R,S(0)", "R,S(1)"},
                                   {"P,S(1)", "S(0),S(1)"},
                                   {"R,P(max)", "S(0),R"}}) {
      const DTensor source = spread(world, mesh, from, {5, 7});
      const internal::Traffic before = GroupAccess::traffic(world);
      EXPECT_OK(source.redistribute(placed(to)));
      EXPECT_EQ(GroupAccess::traffic(world).collectives, before.collectives + 1);
      EXPECT_EQ(GroupAccess::traffic(world).point_to_point, before.point_to_point);
    }
  });
}

TEST_CASE("between two meshes of the same ranks, a pattern with a name is one collective") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh square = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}));
    const DeviceMesh turned = VALUE(square.slice({"tp", "dp"}));
    const DeviceMesh flat = VALUE(square.flatten({"dp", "tp"}, "all"));
    const DeviceMesh shuffled = VALUE(DeviceMesh::create(world, {{"all", 4}}, global_ranks({2, 0, 3, 1})));
    const auto check = [&](const DeviceMesh& before, const char* from, const DeviceMesh& after, const char* to) {
      const DTensor source = spread(world, before, from, {8, 7});
      const Context context(to_string(source) + " to " + to + " on " + to_string(after.grid()));
      const internal::Traffic earlier = GroupAccess::traffic(world);
      const DTensor result = VALUE(source.redistribute(after, placed(to)));
      EXPECT_EQ(GroupAccess::traffic(world).collectives, earlier.collectives + 1);
      EXPECT_EQ(GroupAccess::traffic(world).point_to_point, earlier.point_to_point);
      EXPECT_EQ(values_of(VALUE(result.full_tensor())), iota(56));
    };
    check(shuffled, "S(1)", square, "R,R");
    check(shuffled, "S(1)", turned, "R,R");
    check(turned, "S(0),S(1)", shuffled, "R");
    check(shuffled, "S(1)", square, "S(0),S(0)");
    check(shuffled, "P", square, "S(0),S(1)");
    check(flat, "P", square, "R,R");
    // These run along one dim of the square.
    check(flat, "S(0)", square, "S(0),R");
    check(square, "S(0),S(1)", flat, "S(0)");
    check(square, "S(0),P", flat, "S(0)");
    check(square, "R,P", flat, "R");
    check(square, "S(1),S(0)", turned, "R,S(1)");
  });
}

TEST_CASE("shards with long rows go from one dim to another, whatever the strides on each rank") {
  on_ranks(4, [](const World& world) {
    Random own(world.rank().value());
    const Shape shape = {4, 8, 512};
    const auto move = [&](const DeviceMesh& mesh, const char* from, const char* to) {
      const Context context(std::string(from) + " to " + to);
      const auto layout = [&](const char* text) { return VALUE(Layout::create(mesh.grid(), placed(text), shape)); };
      for (int round = 0; round < 3; ++round) {
        const Sample source = sample_of(mesh, layout(from), own);
        const DTensor target = blank_dtensor(mesh, layout(to), own);
        EXPECT_OK(target.copy_from(source.tensor));
        expect_values(target, source.whole);
        expect_values(VALUE(source.tensor.redistribute(placed(to))), source.whole);
      }
    };
    const DeviceMesh line = VALUE(DeviceMesh::create(world, {{"tp", 4}}));
    for (const char* from : {"S(0)", "S(1)", "S(2)"}) {
      for (const char* to : {"S(0)", "S(1)", "S(2)"}) move(line, from, to);
    }
    const DeviceMesh square = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}));
    for (const char* from : {"S(0),S(1)", "R,S(1)", "S(2),S(1)"}) {
      for (const char* to : {"S(0),S(2)", "S(2),S(2)", "S(1),S(2)"}) move(square, from, to);
    }
  });
}

TEST_CASE("copy_from works in place, and once warm allocates nothing", "[one host]") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}));
    const DeviceMesh other = VALUE(DeviceMesh::create(world, {{"tp", 3}}, global_ranks({3, 1, 0})));
    const DTensor sources[] = {spread(world, mesh, "S(0),S(1)", {6, 9}), spread(world, mesh, "P,S(0)", {6, 9})};
    const DTensor targets[] = {VALUE(DTensor::empty(mesh, placed("R,R"), {6, 9}, DType::int64)),
                               VALUE(DTensor::empty(other, placed("S(1)"), {6, 9}, DType::int64))};
    // A backend may allocate the first time that a wait is long, in whichever pass that is.
    int64_t fewest = 1;
    for (int pass = 0; pass < 10; ++pass) {
      const int64_t before = allocation_count();
      for (const DTensor& target : targets) {
        for (const DTensor& source : sources) EXPECT_OK(target.copy_from(source));
      }
      fewest = std::min(fewest, allocation_count() - before);
    }
    if (world.device().is_cpu()) EXPECT_EQ(fewest, 0);

    // Each rank's shard lies where another's belongs.
    const int rank = world.rank().value();
    const Tensor whole = tensor_of(world, Ints(4, rank), {4});
    const DTensor shard =
        VALUE(DTensor::from_local(VALUE(whole.narrow(0, 3 - rank, 1)), mesh, placed("S(0),S(0)"), {4}));
    EXPECT_OK(VALUE(DTensor::from_local(whole, mesh, placed("R,R"), {4})).copy_from(shard));
    EXPECT_EQ(values_of(whole), iota(4));
  });
}

TEST_CASE("plans that the cache has dropped are made again", "[cpu]") {
  on_ranks(2, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 2}}));
    const DTensor source = spread(world, mesh, "S(0)", {4});
    for (int block = 0; block < 1200; ++block) {
      const DTensor result = VALUE(source.redistribute({Shard{.dim = 0, .block = 4 + block % 1100}}));
      EXPECT_EQ(values_of(VALUE(result.to_local())), iota(world.rank().value() == 0 ? 4 : 0));
    }
  });
}

}  // namespace
}  // namespace meshcomm::test
