#include "meshcomm/dtensor/plan.h"

#include <map>

#include "meshcomm/dtensor/route.h"
#include "tests/dtensor/reference.h"
#include "tests/support/catch.h"

namespace meshcomm::test {
namespace {

Plan plan_of(const Layout& from, const Layout& to, int rank) {
  return VALUE(Plan::create(from, to, DType::float32, GlobalRank(rank)));
}

std::string explain(const char* mesh, const char* from, const char* to, int rank = 0) {
  return plan_of(layout_of(mesh, from, {8, 8}), layout_of(mesh, to, {8, 8}), rank).explain();
}

Ints sent_by_each(const Layout& from, const Layout& to) {
  Ints sent;
  for (const GlobalRank rank : from.grid().ranks()) sent.push_back(plan_of(from, to, rank.value()).bytes_sent());
  return sent;
}

TEST_CASE("a named collective is planned as one") {
  EXPECT_EQ(explain("dp=2,tp=2", "S(0),S(1)", "S(0),R", 3),
            "all_gather over tp (ranks 2,3): send 64 B, receive 64 B\n");
  EXPECT_EQ(explain("dp=2,tp=2", "S(0),S(1)", "R,R"),
            "all_gather over dp,tp (ranks 0,1,2,3): send 192 B, receive 192 B\n");
  EXPECT_EQ(explain("dp=2,tp=2", "S(0),R", "R,S(1)"), "all_gather over dp (ranks 0,2): send 64 B, receive 64 B\n");
  EXPECT_EQ(explain("tp=4", "S(0)", "S(1)"), "all_to_all over tp (ranks 0,1,2,3): send 48 B, receive 48 B\n");
  EXPECT_EQ(explain("tp=2", "P(max)", "S(1)"), "reduce_scatter (max) over tp (ranks 0,1): send 128 B, receive 128 B\n");
  EXPECT_EQ(explain("dp=2,tp=2", "P(avg),P(sum)", "S(0),R"),
            "reduce_scatter (avg) over dp (ranks 0,2): send 128 B, receive 128 B\n"
            "all_reduce (sum) over tp (ranks 0,1): send 128 B, receive 128 B\n");
  EXPECT_EQ(plan_of(layout_of("tp=2", "S(0)", {8}, {2, 3}), layout_of("pp=2,tp=2", "R,S(0)", {8}), 1).explain(),
            "broadcast from rank 3 over pp (ranks 1,3): send 0 B, receive 16 B\n");
}

TEST_CASE("a plan lists its sends and receives") {
  EXPECT_EQ(explain("tp=2", "S(0)", "S(0,segments=[4,4])"),
            "send [2:4,0:8] to rank 1: 64 B\nkeep [0:2,0:8]\nreceive [4:6,0:8] from rank 1: 64 B\n");
  EXPECT_EQ(explain("tp=2", "S(0)", "P(sum)", 1), "fill with the identity of sum\nkeep [4:8,0:8]\n");
  EXPECT_EQ(explain("tp=2", "S(0)", "R", 5), "nothing to do\n");
}

TEST_CASE("a plan needs one shape and a dtype that can be reduced") {
  const Layout average = layout_of("tp=2", "P(avg)", {4});
  const GlobalRank rank(0);
  EXPECT_ERROR(Plan::create(average, layout_of("tp=2", "R", {5}), DType::float32, rank), kInvalidArgument, "[4]",
               "[5]");
  EXPECT_ERROR(Plan::create(average, average, DType::int32, rank), kInvalidArgument, "P(avg) of int32");
  EXPECT_ERROR(Plan::create(average, {}, DType::float32, rank), kInvalidArgument, "default-constructed");
}

TEST_CASE("sending is spread over the replicas") {
  const Layout copies = layout_of("dp=4", "R", {64});
  EXPECT_EQ(sent_by_each(copies, layout_of("tp=4", "S(0)", {64}, {4, 5, 6, 7})), Ints(4, 64));
  EXPECT_EQ(sent_by_each(copies, layout_of("a=2,b=4", "S(0),R", {64}, {4, 5, 6, 7, 8, 9, 10, 11})), Ints(4, 256));
  EXPECT_EQ(sent_by_each(layout_of("a=2,b=2", "S(0),R", {8, 8}), layout_of("a=2,b=2", "S(1),S(1)", {8, 8})),
            Ints(4, 32));
}

TEST_CASE("a plan on 16,384 ranks has only its own peers") {
  const Layout from = layout_of("dp=2048,tp=8", "R,S(0)", {16384, 16384});
  const Layout to = layout_of("dp=2048,tp=8", "S(1),S(1)", {16384, 16384});
  const Plan plan = plan_of(from, to, 9999);
  EXPECT_EQ(plan.bytes_received(), 7 * 2048 * 4);
  EXPECT(plan.bytes_sent() <= 8 * 2048 * 4);
}

TEST_CASE("a plan counts past 2^31 elements") {
  constexpr int64_t kRows = int64_t{1} << 33;
  EXPECT_EQ(plan_of(layout_of("tp=2", "S(0)", {kRows, 2}), layout_of("tp=2", "S(1)", {kRows, 2}), 1).bytes_received(),
            kRows / 2 * 4);
}

TEST_CASE("random plans move the fewest bytes, from the nearest host, and both ends agree") {
  constexpr int kWorld = 24;
  Random random(2);
  for (int round = 0; round < 1500; ++round) {
    const Shape shape = random_shape(random);
    const RankGrid grid = random_grid(random, kWorld);
    const std::vector<ReduceOp> ops =
        round % 3 == 0 ? std::vector{ReduceOp::sum, ReduceOp::avg} : std::vector<ReduceOp>{};
    const Layout from = random_layout(random, grid, shape, ops);
    const Layout to = random_layout(random, round % 2 == 0 ? grid : random_grid(random, kWorld), shape, ops);
    const Context context(to_string(from) + " to " + to_string(to));
    std::vector<int> lowest(kWorld);
    const int host_size = pick(random, 1, kWorld);
    for (int rank = 0; rank < kWorld; ++rank) lowest[rank] = rank - rank % host_size;
    const internal::Hosts hosts(lowest);

    std::map<std::pair<GlobalRank, GlobalRank>, Ints> sent, received;
    for (int number = 0; number < kWorld; ++number) {
      const GlobalRank rank(number);
      if (ops.empty()) EXPECT_EQ(plan_of(from, to, number).bytes_received(), 4 * count_lacking(from, to, rank));
      for (const internal::Stage& stage : internal::plan_stages(from, to, rank, {hosts})) {
        if (stage.pattern != internal::Pattern::exchange) continue;
        for (const internal::Parcel& parcel : stage.sends) sent[{rank, parcel.peer}].push_back(numel_of(parcel.region));
        for (const internal::Parcel& parcel : stage.receives) {
          received[{parcel.peer, rank}].push_back(numel_of(parcel.region));
          if (!ops.empty() || hosts.together(rank, parcel.peer)) continue;
          for (const GlobalRank near : hosts.neighbours(rank)) EXPECT(from.boxes(near) != from.boxes(parcel.peer));
        }
      }
    }
    EXPECT(sent == received);
  }
}

}  // namespace
}  // namespace meshcomm::test
