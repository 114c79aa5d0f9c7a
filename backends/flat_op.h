#pragma once

#include <cstddef>
#include <cstdint>

#include "meshcomm/core/dtype.h"
#include "meshcomm/core/rank.h"
#include "meshcomm/core/shape.h"
#include "meshcomm/core/spacing.h"

namespace meshcomm::internal {

// In the order of Op's alternatives.
enum class OpKind : uint8_t {
  broadcast,
  all_reduce,
  reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  gather,
  scatter,
  send,
  recv,
  barrier,
};
inline constexpr int kOpKinds = static_cast<int>(OpKind::barrier) + 1;

constexpr const char* name_of(OpKind kind) {
  constexpr const char* kNames[] = {"broadcast", "all_reduce", "reduce", "all_gather", "reduce_scatter", "all_to_all",
                                    "gather",    "scatter",    "send",   "recv",       "barrier"};
  return kNames[static_cast<int>(kind)];
}

constexpr bool is_point_to_point(OpKind kind) { return kind == OpKind::send || kind == OpKind::recv; }
constexpr bool is_reduction(OpKind kind) {
  return kind == OpKind::all_reduce || kind == OpKind::reduce || kind == OpKind::reduce_scatter;
}
constexpr bool has_root(OpKind kind) {
  return kind == OpKind::broadcast || kind == OpKind::reduce || kind == OpKind::gather || kind == OpKind::scatter;
}
constexpr bool is_from_root(OpKind kind) { return kind == OpKind::broadcast || kind == OpKind::scatter; }
// Whether `in` has a piece for each member.
constexpr bool deals_pieces(OpKind kind) {
  return kind == OpKind::scatter || kind == OpKind::reduce_scatter || kind == OpKind::all_to_all;
}

// One operation as a backend sees it: checked, translated, and on gapless buffers but for the two spacings.
//
// A buffer that this member has no use for is null, and so may be one with no elements. A broadcast has `in` == `out`
// everywhere. Otherwise the two are apart or in place, which means that the smaller one is this member's own piece of
// the larger. An all_to_all is never in place. The peer of a send or recv is never this member.
struct FlatOp {
  OpKind kind = OpKind::barrier;
  DType dtype = DType::uint8;
  ReduceOp reduce = ReduceOp::sum;
  GroupRank peer{0};  // The root, or the other end of a send or recv.
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  // Elements in the whole buffer; or, where a buffer has a piece for each member, in this member's own piece.
  int64_t count = 0;
  // Elements in each member's piece of `in` and of `out`; empty when all have `count`. Members without the buffer have
  // its counts too, and all agree on whether there are any.
  Dims in_counts, out_counts;
  // Of this call and all before it on its chain: the group's collectives, or one ordered pair's sends.
  uint64_t fingerprint = 0;
  // Only a send, a recv or an even all_to_all has gaps, and only in a group that is all in one host's shared memory.
  Spacing in_spacing, out_spacing;

  int64_t bytes() const { return count * size_of(dtype); }
};

}  // namespace meshcomm::internal
