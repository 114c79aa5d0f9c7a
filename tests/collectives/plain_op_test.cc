#include "meshcomm/collectives/plain_op.h"

#include <map>
#include <numeric>
#include <random>

#include "tests/support/catch.h"
#include "tests/support/checks.h"

namespace meshcomm::internal {
namespace {

// Small views of one buffer, so that many fit each other, overlap, or miss by one.
class RandomViews {
 public:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  Shape shape() {
    Shape shape(below(4));
    for (int64_t& length : shape) length = below(16) == 0 ? 0 : 1 + below(4);
    return shape;
  }

  // Mostly `pieces` of `piece` along dim 0.
  Shape shape_for(Shape piece, int pieces) {
    if (below(8) == 0) return shape();
    if (!piece.empty()) piece[0] *= pieces;
    if (below(8) == 0) std::reverse(piece.begin(), piece.end());
    return piece;
  }

  Tensor view(const Shape& shape, int64_t first_element) {
    if (below(40) == 0) return {};
    const DType dtype = below(16) == 0 ? DType::complex64 : DType::float32;
    const Device device = below(16) != 0 ? Device::cpu() : below(2) == 0 ? Device::meta() : Device::cuda(0);
    Shape strides(below(10) == 0 ? shape.size() : 0);
    for (int64_t& stride : strides) stride = below(5);
    return VALUE(Tensor::view(memory_.data() + first_element, shape, dtype, device, strides));
  }

 private:
  std::mt19937_64 random_{8};
  std::vector<float> memory_ = std::vector<float>(4096);
};

TEST_CASE("what passes as a plain operation passes the whole check too, with the same result", "[cpu]") {
  constexpr OpKind kKinds[] = {OpKind::broadcast,  OpKind::all_reduce, OpKind::all_gather, OpKind::reduce_scatter,
                               OpKind::all_to_all, OpKind::send,       OpKind::recv,       OpKind::barrier};
  RandomViews views;
  std::map<OpKind, int> recognised;
  int recognised_in_place = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const OpKind kind = kKinds[views.below(std::size(kKinds))];
    const int size = 2 + views.below(3);
    std::vector<GlobalRank> members;
    for (int rank = size; rank > 0; --rank) members.emplace_back(rank);
    const int rank = views.below(size);
    const Roster roster = VALUE(Roster::create(members, members[rank], size + 1, "group"));

    const Shape shape = views.shape();
    const int64_t numel = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    const int64_t place = views.below(size + 2) * numel + (views.below(4) == 0 ? views.below(3) - 1 : 0);
    const Tensor piece = views.view(shape, 1 + place);
    const Tensor whole = views.view(views.shape_for(shape, kind == OpKind::all_to_all ? 1 : size), 1);
    const bool has_two = kind == OpKind::all_gather || kind == OpKind::all_to_all || kind == OpKind::reduce_scatter;
    OpView op{.kind = kind, .in = &piece, .out = has_two ? &whole : &piece};
    if (kind == OpKind::reduce_scatter) std::swap(op.in, op.out);
    if (kind == OpKind::recv || kind == OpKind::barrier) op.in = nullptr;
    if (kind == OpKind::send || kind == OpKind::barrier) op.out = nullptr;
    if (is_reduction(kind)) op.reduce = static_cast<ReduceOp>(views.below(6));
    if (has_root(kind) || is_point_to_point(kind)) {
      const int peer = views.below(size + 2) - 1;
      op.peer = views.below(2) == 0 ? Rank(GroupRank(peer)) : Rank(GlobalRank(peer));
    }

    CheckedOp plain, checked;
    if (!check_plain_op(op, roster, plain)) continue;
    ++recognised[kind];
    recognised_in_place += has_two && place == rank * numel;
    INFO("trial " << trial << ": " << name_of(kind) << " of " << piece << " and " << whole);
    EXPECT_OK(check_op(op, roster, checked));
    const auto facts = [](const CheckedOp& of) {
      return std::tie(of.peer, of.in, of.out, of.sample, of.count, of.in_counts, of.out_counts, of.shape_hash);
    };
    REQUIRE((facts(plain) == facts(checked)));
    for (const TensorState* const tensor : {plain.in, plain.out})
      REQUIRE((tensor == nullptr || (tensor->contiguous && tensor->device.is_cpu())));
    REQUIRE(!(is_point_to_point(kind) && plain.peer == roster.rank()));
  }
  for (const OpKind kind : kKinds) CHECK(recognised[kind] > 20);
  CHECK(recognised_in_place > 20);
}

TEST_CASE("an operation whose root alone has a tensor is left to the whole check", "[cpu]") {
  const Roster roster = VALUE(Roster::create({GlobalRank(0), GlobalRank(1)}, GlobalRank(0), 2, "group"));
  const Tensor piece = VALUE(Tensor::empty({2}, DType::float32));
  const Tensor whole = VALUE(Tensor::empty({4}, DType::float32));
  for (const OpKind kind : {OpKind::reduce, OpKind::gather, OpKind::scatter}) {
    CheckedOp checked;
    CHECK_FALSE(check_plain_op({kind, &piece, &whole, GroupRank(1)}, roster, checked));
  }
}

}  // namespace
}  // namespace meshcomm::internal
