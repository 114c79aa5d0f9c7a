#include "meshcomm/collectives/op_checks.h"

#include "meshcomm/collectives/op_rules.h"

namespace meshcomm::internal {
namespace {

// Up to here that is quicker than sorting, and allocates nothing.
constexpr size_t kComparedInPairs = 8;

}  // namespace

[[gnu::flatten]] absl::Status check_op(const OpView& op, const Roster& roster, CheckedOp& checked) {
  return op_rules::check(op, roster, checked);
}

absl::Status check_independent(absl::Span<const CheckedOp> batch) {
  if (batch.size() <= kComparedInPairs && are_independent(batch)) return absl::OkStatus();
  std::vector<MemoryUse> uses;
  std::vector<size_t> ops;  // Of each use.
  for (size_t op = 0; op < batch.size(); ++op) {
    if (batch[op].in != nullptr) uses.push_back({batch[op].in, false});
    if (batch[op].out != nullptr) uses.push_back({batch[op].out, true});
    ops.resize(uses.size(), op);
  }
  const auto conflict = find_conflict(uses, [&](size_t a, size_t b) { return ops[a] == ops[b]; });
  if (!conflict) return absl::OkStatus();
  return op_rules::refuse(
      "operations ", ops[conflict->first], " and ", ops[conflict->second],
      " of the batch share memory that one of them writes. A batch has no order: use separate tensors "
      "or separate calls.");
}

}  // namespace meshcomm::internal
