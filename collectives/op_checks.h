// All that one rank can check about an operation by itself.
#pragma once

#include <vector>

#include "meshcomm/collectives/op_view.h"
#include "meshcomm/collectives/roster.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/core/tensor_state.h"

namespace meshcomm::internal {

struct CheckedOp {
  GroupRank peer{0};
  const TensorState* in = nullptr;  // Only the tensors that this member uses.
  const TensorState* out = nullptr;
  const TensorState* sample = nullptr;  // One that every member has; null for a barrier.
  int64_t count = 0;                    // As in FlatOp.
  std::vector<int64_t> in_counts, out_counts;
  uint64_t shape_hash = 0;  // Of what all members must agree on.
};

// Overwrites `checked`, whose vectors keep their memory.
absl::Status check_op(const OpView& op, const Roster& roster, CheckedOp& checked);

// Refuses a batch in which one operation writes memory that another uses.
absl::Status check_independent(absl::Span<const CheckedOp> batch);

// The same test for a short batch, which it compares in pairs.
inline bool are_independent(absl::Span<const CheckedOp> batch) {
  for (const CheckedOp& writer : batch) {
    if (writer.out == nullptr) continue;
    const auto is_written = [&](const TensorState* tensor) {
      return tensor != nullptr && overlap(*writer.out, *tensor);
    };
    for (const CheckedOp& other : batch) {
      if (&other != &writer && (is_written(other.in) || is_written(other.out))) return false;
    }
  }
  return true;
}

}  // namespace meshcomm::internal
