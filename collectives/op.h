#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "meshcomm/core/rank.h"
#include "meshcomm/core/tensor.h"

namespace meshcomm {

// One operation as a value. `out` of a gather and `in` of a scatter hold the members' pieces one after another along
// dim 0, in group order; `rows` gives uneven pieces. Only the root's optional tensor is used.
namespace op {
using Rows = std::vector<int64_t>;
// clang-format off
struct Broadcast     { Tensor tensor; Rank root; };
struct AllReduce     { Tensor in, out; ReduceOp reduce = ReduceOp::sum; };
struct Reduce        { Tensor in; std::optional<Tensor> out; Rank root; ReduceOp reduce = ReduceOp::sum; };
struct AllGather     { Tensor in, out; Rows rows = {}; };
struct ReduceScatter { Tensor in, out; ReduceOp reduce = ReduceOp::sum; Rows rows = {}; };
struct AllToAll      { Tensor in, out; Rows in_rows = {}, out_rows = {}; };
struct Gather        { Tensor in; std::optional<Tensor> out; Rank root; Rows rows = {}; };
struct Scatter       { std::optional<Tensor> in; Tensor out; Rank root; Rows rows = {}; };
struct Send          { Tensor tensor; Rank to; std::string label = {}; };
struct Recv          { Tensor tensor; Rank from; std::string label = {}; };
struct Barrier       {};
// clang-format on
}  // namespace op

// It may gain alternatives.
using Op = std::variant<op::Broadcast, op::AllReduce, op::Reduce, op::AllGather, op::ReduceScatter, op::AllToAll,
                        op::Gather, op::Scatter, op::Send, op::Recv, op::Barrier>;

}  // namespace meshcomm
