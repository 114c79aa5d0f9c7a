#pragma once

#include <vector>

#include "meshcomm/collectives/chains.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/collectives/op_checks.h"
#include "meshcomm/core/box_copy.h"

namespace meshcomm::internal {

// One call's operations on their way to a backend: checked, fingerprinted, and then flattened, with strided tensors
// staged in scratch. What needs no peer becomes a local copy. It borrows the tensors, and can be used again and again
// without allocating.
class Batch {
 public:
  // Step 1. An error says which operation it is about.
  absl::Status check(absl::Span<const OpView> ops, const Roster& roster, bool on_one_host);
  absl::Span<const CheckedOp> checked() const { return {checked_.data(), size_}; }
  Device device() const { return device_; }
  bool has_tensors() const { return has_tensors_; }

  // Step 2, in issue order. It takes the same `ops`.
  void fingerprint(absl::Span<const OpView> ops, std::string_view label, const Origin& origin, Chains& chains);
  absl::Span<const CallRecord> records() const { return {records_.data(), size_}; }
  int64_t scratch_bytes() const { return scratch_bytes_; }

  // Step 3. Then: copy the packs, run the flat operations, copy the unpacks.
  void flatten(std::byte* scratch);
  absl::Span<const BoxCopy> packs() const { return packs_; }
  absl::Span<const FlatOp> flat() const { return {flat_.data(), flat_size_}; }
  absl::Span<const BoxCopy> unpacks() const { return unpacks_; }

 private:
  absl::Status match_sends_to_self(absl::Span<const OpView> ops);
  bool is_local(OpKind kind, const CheckedOp& op) const {
    return members_ == 1 || (is_point_to_point(kind) && op.peer == rank_);
  }

  // With no gaps, unless `tensor` is strided and the backend can take it as it is.
  Spacing spacing_for(OpKind kind, const CheckedOp& op, const TensorState* tensor) const;
  int64_t staging_bytes(OpKind kind, const CheckedOp& op, const TensorState* tensor) const;

  // These never shrink, so that a call neither allocates nor clears them.
  std::vector<CheckedOp> checked_;
  std::vector<CallRecord> records_;
  std::vector<FlatOp> flat_;
  size_t size_ = 0, flat_size_ = 0;
  GroupRank rank_{0};
  int members_ = 1;
  bool on_one_host_ = false;
  Device device_ = Device::cpu();
  bool has_tensors_ = false;
  std::vector<size_t> sends_to_self_, recvs_from_self_;
  int64_t scratch_bytes_ = 0;
  std::vector<BoxCopy> packs_, unpacks_;
};

}  // namespace meshcomm::internal
