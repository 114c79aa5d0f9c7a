#include "meshcomm/collectives/batch.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/op_forms.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal {
namespace {

// Then one stretch of scratch serves both.
bool staged_in_place(const CheckedOp& op) {
  return op.in != nullptr && op.out != nullptr && same_view(*op.in, *op.out);
}

// Between tensors of one size, whose shapes differ at most by a leading 1.
BoxCopy local_copy(const TensorState& to, const TensorState& from) {
  const size_t dims = std::min(to.shape.size(), from.shape.size());
  if (to.data == from.data) return {};
  return plan_copy(to.data, Dims(to.strides).last(dims), from.data, Dims(from.strides).last(dims),
                   Dims(to.shape).last(dims), size_of(to.dtype));
}

}  // namespace

absl::Status Batch::check(absl::Span<const OpView> ops, const Roster& roster, bool on_one_host) {
  size_ = ops.size();
  if (checked_.size() < size_) [[unlikely]] {
    checked_.resize(size_);
    records_.resize(size_);
    flat_.resize(size_);
  }
  rank_ = roster.rank();
  members_ = roster.size();
  on_one_host_ = on_one_host;
  device_ = Device::cpu();
  has_tensors_ = false;
  sends_to_self_.clear();
  recvs_from_self_.clear();

  for (size_t index = 0; index < size_; ++index) {
    const OpKind kind = ops[index].kind;
    CheckedOp& op = checked_[index];
    if (absl::Status status = check_op(ops[index], roster, op); !status.ok()) [[unlikely]] {
      return size_ == 1 ? status : with_context(status, absl::StrCat("operation ", index, ", a ", name_of(kind)));
    }
    if (op.sample == nullptr) continue;
    if (std::exchange(has_tensors_, true) && op.sample->device != device_) {
      return absl::InvalidArgumentError(absl::StrCat("the batch has tensors on ", to_string(device_), " and on ",
                                                     to_string(op.sample->device), ". Start one for each device."));
    }
    device_ = op.sample->device;
    if (is_point_to_point(kind) && op.peer == rank_) {
      (kind == OpKind::send ? sends_to_self_ : recvs_from_self_).push_back(index);
    }
  }
  return sends_to_self_.empty() && recvs_from_self_.empty() ? absl::OkStatus() : match_sends_to_self(ops);
}

absl::Status Batch::match_sends_to_self(absl::Span<const OpView> ops) {
  if (sends_to_self_.size() != recvs_from_self_.size()) {
    return absl::InvalidArgumentError(
        "the peer is this rank itself. That works only in a batch that has both the send and its recv.");
  }
  for (size_t pair = 0; pair < sends_to_self_.size(); ++pair) {
    const OpView& send = ops[sends_to_self_[pair]];
    const OpView& recv = ops[recvs_from_self_[pair]];
    if (send.in->shape() != recv.out->shape() || send.in->dtype() != recv.out->dtype() || send.label != recv.label) {
      return absl::InvalidArgumentError(absl::StrCat("this rank sends itself ", to_string(*send.in), " and receives ",
                                                     to_string(*recv.out),
                                                     ", but their shapes, dtypes and labels must be equal."));
    }
  }
  return absl::OkStatus();
}

Spacing Batch::spacing_for(OpKind kind, const CheckedOp& op, const TensorState* tensor) const {
  if (tensor == nullptr || tensor->contiguous || !on_one_host_ || !device_.is_cpu()) return {};
  const Dims shape = tensor->shape, strides = tensor->strides;
  const int64_t element = size_of(tensor->dtype);
  if (is_point_to_point(kind)) return spacing_of(shape, strides, element).value_or(Spacing());
  if (kind != OpKind::all_to_all || !op.in_counts.empty()) return {};
  Shape piece(shape.begin(), shape.end());
  piece[0] /= members_;
  Spacing spacing = spacing_of(piece, strides, element).value_or(Spacing());
  spacing.piece_stride = piece[0] * strides[0] * element;
  return spacing;
}

int64_t Batch::staging_bytes(OpKind kind, const CheckedOp& op, const TensorState* tensor) const {
  if (tensor == nullptr || tensor->contiguous || spacing_for(kind, op, tensor).has_gaps()) return 0;
  return round_up(tensor->numel * size_of(tensor->dtype), 256);
}

void Batch::fingerprint(absl::Span<const OpView> ops, std::string_view label, const Origin& origin, Chains& chains) {
  scratch_bytes_ = 0;
  for (size_t index = 0; index < size_; ++index) {
    const OpView& op = ops[index];
    const CheckedOp& checked = checked_[index];
    write_record(op, checked, label, origin, chains, records_[index]);
    if (is_local(op.kind, checked)) continue;
    const int64_t in_bytes = staging_bytes(op.kind, checked, checked.in);
    scratch_bytes_ +=
        in_bytes + (in_bytes > 0 && staged_in_place(checked) ? 0 : staging_bytes(op.kind, checked, checked.out));
  }
}

void Batch::flatten(std::byte* scratch) {
  packs_.clear();
  unpacks_.clear();
  flat_size_ = 0;
  for (size_t pair = 0; pair < sends_to_self_.size(); ++pair) {
    packs_.push_back(local_copy(*checked_[recvs_from_self_[pair]].out, *checked_[sends_to_self_[pair]].in));
  }
  for (size_t index = 0; index < size_; ++index) {
    const CheckedOp& op = checked_[index];
    const CallRecord& record = records_[index];
    if (is_local(record.kind, op)) {
      if (op.in != nullptr && op.out != nullptr) packs_.push_back(local_copy(*op.out, *op.in));
      continue;
    }
    std::byte* in = buffer_of(op.in);
    std::byte* out = buffer_of(op.out);
    if (const int64_t bytes = staging_bytes(record.kind, op, op.in); bytes > 0) {
      in = std::exchange(scratch, scratch + bytes);
      packs_.push_back(plan_copy(in, row_major_strides(op.in->shape), op.in->data, op.in->strides, op.in->shape,
                                 size_of(op.in->dtype)));
    }
    if (const int64_t bytes = staging_bytes(record.kind, op, op.out); bytes > 0) {
      out = staged_in_place(op) ? in : std::exchange(scratch, scratch + bytes);
      unpacks_.push_back(plan_copy(op.out->data, op.out->strides, out, row_major_strides(op.out->shape), op.out->shape,
                                   size_of(op.out->dtype)));
    }
    FlatOp& flat = flat_[flat_size_++];
    write_flat(record, op, in, out, flat);
    flat.in_spacing = spacing_for(record.kind, op, op.in);
    flat.out_spacing = spacing_for(record.kind, op, op.out);
  }
}

}  // namespace meshcomm::internal
