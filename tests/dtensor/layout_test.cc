// The parts that need no job: grids, placements and layouts.
#include <unordered_set>

#include "tests/dtensor/reference.h"
#include "tests/support/catch.h"

namespace meshcomm::test {
namespace {

using Ranks = std::vector<GlobalRank>;
using Coordinate = std::optional<std::vector<int>>;

Ranks ranks(const std::vector<int>& values) { return {values.begin(), values.end()}; }

// The whole tensor's index of each local element, as the boxes tell it.
Ints elements_by_boxes(const Layout& layout, int rank) {
  const Shape local = VALUE(layout.local_shape(GlobalRank(rank)));
  Ints elements(product(local), -1);
  for (const Box& box : layout.boxes(GlobalRank(rank))) {
    EXPECT(product(box.size) > 0);
    for (int64_t at = 0; at < product(box.size); ++at) {
      int64_t in_whole = 0;
      int64_t in_local = 0;
      for (size_t dim = 0; dim < local.size(); ++dim) {
        const int64_t index = at / product(Dims(box.size).subspan(dim + 1)) % box.size[dim];
        in_whole = in_whole * layout.shape()[dim] + box.offset[dim] + index;
        in_local = in_local * local[dim] + box.local_offset[dim] + index;
      }
      EXPECT_EQ(elements.at(in_local), -1);
      elements[in_local] = in_whole;
    }
  }
  return elements;
}

Ints row_counts(const Layout& layout) {
  Ints rows;
  for (const GlobalRank rank : layout.grid().ranks()) rows.push_back(VALUE(layout.local_shape(rank))[0]);
  return rows;
}

TEST_CASE("a grid keeps the order of its ranks") {
  const RankGrid grid = VALUE(RankGrid::create({{"dp", 2}, {"tp", -1}}, ranks({9, 3, 7, 2, 5, 4})));
  EXPECT_EQ(grid.dims()[1], MeshDim{"tp", 3});
  EXPECT_EQ(grid.coordinate(GlobalRank(5)), Coordinate({1, 1}));
  for (const int outside : {-1, 0, 6, 10}) EXPECT(!grid.coordinate(GlobalRank(outside)));
  EXPECT_EQ(VALUE(grid.line("tp", GlobalRank(3))), ranks({9, 3, 7}));
  EXPECT_EQ(VALUE(grid.line("dp", GlobalRank(4))), ranks({7, 4}));
  EXPECT_ERROR(grid.line("pp", GlobalRank(4)), kInvalidArgument, "no dim \"pp\"", "\"dp\", \"tp\"");
  EXPECT_ERROR(grid.line("dp", GlobalRank(6)), kInvalidArgument, "GlobalRank(6) is not in");
  EXPECT_EQ(to_string(grid), "dp=2,tp=3 (global ranks 9,3,7,2,5,4)");
}

TEST_CASE("a bad grid is refused with its cause") {
  EXPECT_ERROR(RankGrid::create({}), kInvalidArgument, "at least one dim");
  EXPECT_ERROR(RankGrid::create({{"", 2}}), kInvalidArgument, "needs a name");
  EXPECT_ERROR(RankGrid::create({{"tp", 0}}), kInvalidArgument, "\"tp\" has size 0");
  EXPECT_ERROR(RankGrid::create({{"tp", 2}, {"tp", 2}}), kInvalidArgument, "\"tp\" is named twice");
  EXPECT_ERROR(RankGrid::create({{"a", -1}, {"b", -1}}, ranks({0})), kInvalidArgument, "only one size");
  EXPECT_ERROR(RankGrid::create({{"a", -1}}), kInvalidArgument, "list of ranks");
  EXPECT_ERROR(RankGrid::create({{"a", -1}, {"b", 2}}, ranks({0, 1, 2})), kInvalidArgument, "does not divide 3");
  EXPECT_ERROR(RankGrid::create({{"a", 4}}, ranks({0, 1, 2})), kInvalidArgument, "a=4", "4 ranks, but there are 3");
  EXPECT_ERROR(RankGrid::create({{"a", 2}}, ranks({1, 1})), kInvalidArgument, "GlobalRank(1) is listed twice");
  EXPECT_ERROR(RankGrid::create({{"a", 2}}, ranks({1, -2})), kInvalidArgument, "GlobalRank(-2)");
  EXPECT_ERROR(RankGrid::create({{"a", 1 << 20}, {"b", 1 << 20}}), kResourceExhausted, "2^24");
}

TEST_CASE("a mesh is read however it is spaced") {
  EXPECT_EQ(VALUE(parse_mesh(" dp = 2, tp=-1 ,\r\n")), std::vector<MeshDim>{{"dp", 2}, {"tp", -1}});
  for (const char* text : {"2x4", "dp=two", "dp=2 tp=4", "dp=", "dp=99999999999"}) {
    EXPECT_ERROR(parse_mesh(text), kInvalidArgument, text, "NAME=SIZE");
  }
  EXPECT_ERROR(parse_mesh(""), kInvalidArgument, "at least one dim");
  EXPECT_ERROR(parse_mesh("dp=0"), kInvalidArgument, "size 0");
}

TEST_CASE("placements are read in our spelling and in PyTorch's") {
  const Placements plain = {Shard{0}, Replicate{}, Partial{ReduceOp::max}};
  for (const char* text : {"S(0),R,P(max)", " s( 0 ) , r , p(MAX)\n", "(Shard(dim=0), Replicate(), Partial(max))",
                           "[Shard(0), Replicate(), Partial('max'),]", "S(0),R,Partial(reduce_op=\"max\")"}) {
    EXPECT_EQ(placed(text), plain);
  }
  EXPECT_EQ(placed("(Shard(dim=-1),)"), Placements{Shard{-1}});
  EXPECT_EQ(placed("P,Partial()"), Placements{Partial{}, Partial{}});
  EXPECT_EQ(placed("S(1,order=2,segments=(8,4),block=4)"), Placements{Shard{1, {}, 4, {8, 4}, 2}});
  EXPECT_EQ(placed(to_string(Placements{})), Placements{});
  for (const char* text : {"", "S", "S()", "S(x)", "S(0", "S(0)R", "S(0),,R", "R(1)", "(R", "R)", "S(0,sizes=2)",
                           "S(0 order=1)", "S(99999999999)", "P(sum", "Q"}) {
    EXPECT_ERROR(parse_placements(text), kInvalidArgument, text, "expected");
  }
  EXPECT_ERROR(parse_placements("P(mean)"), kInvalidArgument, "sum, product, min, max or avg at \"mean)\"");
  EXPECT_ERROR(parse_placements("S(0,blok=2)"), kInvalidArgument, "block=", "at \"blok=2)\"");
  EXPECT_ERROR(parse_placements("(_StridedShard(dim=0, sf=2), Shard(dim=0))"), kInvalidArgument, "order=1");
}

TEST_CASE("nested shards chunk what the earlier ones leave") {
  EXPECT_EQ(row_counts(layout_of("a=4", "S(0)", {5})), Ints{2, 2, 1, 0});
  EXPECT_EQ(row_counts(layout_of("a=2,b=2", "S(0),S(0)", {5, 3})), Ints{2, 1, 1, 1});
  const Layout sparse = layout_of("a=2,b=4", "S(0),S(0)", {5, 2});
  EXPECT_EQ(row_counts(sparse), Ints{1, 1, 1, 0, 1, 1, 0, 0});
  EXPECT_EQ(VALUE(sparse.local_shape(GlobalRank(3))), Shape{0, 2});
  EXPECT(sparse.boxes(GlobalRank(3)).empty());
}

TEST_CASE("the shard with the lower order cuts first") {
  const Layout layout = layout_of("dp=2,tp=2", "S(0,order=1),S(0)", {6});
  const std::vector<Ints> expected = {{0, 1}, {3, 4}, {2}, {5}};
  for (int rank = 0; rank < 4; ++rank) EXPECT_EQ(elements_by_boxes(layout, rank), expected[rank]);
}

TEST_CASE("each segment is split on its own") {
  EXPECT_EQ(elements_by_boxes(layout_of("tp=2", "S(0,segments=[8,4,4])", {16}), 0), Ints{0, 1, 2, 3, 8, 9, 12, 13});
  EXPECT_EQ(elements_by_boxes(layout_of("tp=4", "S(0,segments=[8,4,4])", {16}), 1), Ints{2, 3, 9, 13});
}

TEST_CASE("cuts fall on whole blocks") {
  EXPECT_EQ(row_counts(layout_of("tp=4", "S(0,block=128)", {640})), Ints{256, 256, 128, 0});
  EXPECT_EQ(row_counts(layout_of("tp=2", "S(0,block=128)", {300})), Ints{256, 44});
  EXPECT_EQ(row_counts(layout_of("tp=2", "S(0,block=9223372036854775807)", {300})), Ints{300, 0});
}

TEST_CASE("a bad layout is refused with its cause") {
  const RankGrid grid = VALUE(RankGrid::create({{"dp", 2}, {"tp", 2}}));
  const auto create = [&](const char* text, Dims shape) { return Layout::create(grid, placed(text), shape); };
  EXPECT_ERROR(create("R", {4}), kInvalidArgument, "each of its 2 dims");
  EXPECT_ERROR(create("R,S(-2)", {4}), kInvalidArgument, "mesh dim \"tp\"", "dim -2 is out of range");
  EXPECT_ERROR(create("S(0),R", {}), kInvalidArgument, "out of range");
  EXPECT_ERROR(create("R,R", {-4}), kInvalidArgument, "negative");
  EXPECT_ERROR(create("P(sum),P(max)", {4}), kInvalidArgument, "mix sum with max");
  EXPECT_ERROR(create("R,S(0,block=0)", {4}), kInvalidArgument, "block");
  EXPECT_ERROR(create("R,S(0,sizes=[4])", {4}), kInvalidArgument, "each of 2 ranks");
  EXPECT_ERROR(create("R,S(0,sizes=[5,-1])", {4}), kInvalidArgument, "-1");
  EXPECT_ERROR(create("R,S(0,sizes=[1,2])", {4}), kInvalidArgument, "add up to 3", "length 4");
  EXPECT_ERROR(create("R,S(0,sizes=[2,2],block=2)", {4}), kInvalidArgument, "cannot go with");
  EXPECT_ERROR(create("S(0),S(0,segments=[2,2])", {4}), kInvalidArgument, "leaves a length of 2", "lower order");
  EXPECT_ERROR(create("S(0),S(0,segments=[2,1])", {5}), kInvalidArgument, "leaves a length of 2");
  EXPECT_ERROR(Layout::create({}, {}, {4}), kInvalidArgument, "default-constructed");
  EXPECT_OK(create("P(sum),P(avg)", {}));
}

TEST_CASE("grids and layouts compare and hash by value") {
  const std::unordered_set<Layout> layouts = {layout_of("a=2", "S(-1)", {4, 4}), layout_of("a=2", "S(1)", {4, 4}),
                                              layout_of("b=2", "S(1)", {4, 4}), layout_of("a=2", "S(0)", {4, 4}),
                                              layout_of("a=2", "S(1)", {4, 4}, {1, 0})};
  EXPECT_EQ(layouts.size(), 4U);
  EXPECT_EQ(to_string(layout_of("dp=2,tp=2", "R,S(-2)", {8, 3})), "[8,3] as R,S(0) on dp=2,tp=2");
}

TEST_CASE("random layouts agree with dealing out indices one at a time") {
  Random random(1);
  for (int round = 0; round < 1500; ++round) {
    const Layout layout = random_layout(random, random_grid(random, 12), random_shape(random));
    const Context context(to_string(layout));
    EXPECT_EQ(placed(to_string(layout.placements())), layout.placements());
    Ints primaries(product(layout.shape()));
    for (const GlobalRank rank : layout.grid().ranks()) {
      const Held held = held_by(layout, rank);
      EXPECT_EQ(VALUE(layout.local_shape(rank)), held.shape);
      EXPECT_EQ(elements_by_boxes(layout, rank.value()), held.elements);
      for (const int64_t element : held.elements) primaries[element] += layout.is_primary(rank);
    }
    EXPECT_EQ(primaries, Ints(primaries.size(), 1));
  }
}

}  // namespace
}  // namespace meshcomm::test
