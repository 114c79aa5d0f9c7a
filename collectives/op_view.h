#pragma once

#include <string_view>

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/collectives/op.h"

namespace meshcomm::internal {

// Any operation, as the caller gave it. It borrows, so that a small call touches no reference count.
struct OpView {
  OpKind kind = OpKind::barrier;
  const Tensor* in = nullptr;  // Null when the operation has none, or the caller gave none.
  const Tensor* out = nullptr;
  Rank peer = GroupRank(0);  // The root, or the other end of a send or recv.
  ReduceOp reduce = ReduceOp::sum;
  Dims in_rows = {}, out_rows = {};
  std::string_view label = {};
};

struct ViewOf {
  static const Tensor* given(const std::optional<Tensor>& tensor) { return tensor ? &*tensor : nullptr; }
  static constexpr GroupRank kNoPeer{0};

  OpView operator()(const op::Broadcast& op) const { return {OpKind::broadcast, &op.tensor, &op.tensor, op.root}; }
  OpView operator()(const op::AllReduce& op) const { return {OpKind::all_reduce, &op.in, &op.out, kNoPeer, op.reduce}; }
  OpView operator()(const op::Reduce& op) const { return {OpKind::reduce, &op.in, given(op.out), op.root, op.reduce}; }
  OpView operator()(const op::AllGather& op) const {
    return {.kind = OpKind::all_gather, .in = &op.in, .out = &op.out, .out_rows = op.rows};
  }
  OpView operator()(const op::ReduceScatter& op) const {
    return {OpKind::reduce_scatter, &op.in, &op.out, kNoPeer, op.reduce, op.rows};
  }
  OpView operator()(const op::AllToAll& op) const {
    return {.kind = OpKind::all_to_all, .in = &op.in, .out = &op.out, .in_rows = op.in_rows, .out_rows = op.out_rows};
  }
  OpView operator()(const op::Gather& op) const {
    return {.kind = OpKind::gather, .in = &op.in, .out = given(op.out), .peer = op.root, .out_rows = op.rows};
  }
  OpView operator()(const op::Scatter& op) const {
    return {.kind = OpKind::scatter, .in = given(op.in), .out = &op.out, .peer = op.root, .in_rows = op.rows};
  }
  OpView operator()(const op::Send& op) const {
    return {.kind = OpKind::send, .in = &op.tensor, .peer = op.to, .label = op.label};
  }
  OpView operator()(const op::Recv& op) const {
    return {.kind = OpKind::recv, .out = &op.tensor, .peer = op.from, .label = op.label};
  }
  OpView operator()(const op::Barrier&) const { return {}; }
};

inline OpView view_of(const Op& op) { return std::visit(ViewOf(), op); }

}  // namespace meshcomm::internal
