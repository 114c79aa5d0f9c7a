#include "meshcomm/collectives/batch.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal {
namespace {

int64_t staging_bytes(const TensorState* tensor) {
  return tensor == nullptr || tensor->contiguous ? 0 : round_up(tensor->numel * size_of(tensor->dtype), 256);
}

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

// Three products side by side, where mix() would be three in a row. The chain mixes the result.
uint64_t blend(uint64_t a, uint64_t b, uint64_t c) {
  return a * 0x9e3779b97f4a7c15 + b * 0xbf58476d1ce4e5b9 + c * 0x94d049bb133111eb;
}

void fill_record(const OpView& op, const CheckedOp& checked, std::string_view label, CallRecord& record) {
  record.kind = op.kind;
  record.peer = checked.peer.value();
  record.reduce = static_cast<uint8_t>(op.reduce);
  record.uneven = !checked.in_counts.empty() || !checked.out_counts.empty();
  const TensorState* const sample = checked.sample;
  record.dtype = static_cast<uint8_t>(sample != nullptr ? sample->dtype : DType::uint8);
  record.on_cuda = sample != nullptr && sample->device.is_cuda();
  const size_t dims = sample != nullptr ? sample->shape.size() : 0;
  record.dims = dims;
  for (size_t dim = 0; dim < CallRecord::kDims; ++dim) record.shape[dim] = dim < dims ? sample->shape[dim] : 0;
  record.label_bytes = 0;
  if (label.empty()) return;
  // Names of weights differ at their ends.
  record.label_is_cut = label.size() > CallRecord::kLabelBytes;
  record.label_bytes = label.copy(record.label, CallRecord::kLabelBytes,
                                  record.label_is_cut ? label.size() - CallRecord::kLabelBytes : 0);
}

}  // namespace

absl::Status Batch::check(absl::Span<const OpView> ops, const Roster& roster) {
  size_ = ops.size();
  if (checked_.size() < size_) [[unlikely]] {
    checked_.resize(size_);
    records_.resize(size_);
    flat_.resize(size_);
  }
  rank_ = roster.rank();
  alone_ = roster.size() == 1;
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

void Batch::fingerprint(absl::Span<const OpView> ops, std::string_view label, const Origin& origin, Chains& chains) {
  scratch_bytes_ = 0;
  const uint64_t call_hash = label.empty() ? origin.fingerprint : mix(origin.fingerprint, hash_text(label));
  for (size_t index = 0; index < size_; ++index) {
    const OpView& op = ops[index];
    const CheckedOp& checked = checked_[index];
    CallRecord& record = records_[index];
    fill_record(op, checked, op.label.empty() ? label : op.label, record);
    record.origin = origin.name;

    // A send and its recv must hash alike, wherever the label was given.
    const bool paired = is_point_to_point(op.kind);
    const uint64_t facts = static_cast<uint64_t>(paired ? OpKind::send : op.kind) | uint64_t{record.dtype} << 8 |
                           uint64_t{record.reduce} << 16 | uint64_t{record.on_cuda} << 24 |
                           static_cast<uint64_t>(paired ? 0 : record.peer) << 32;
    const uint64_t naming = op.label.empty() ? call_hash : mix(origin.fingerprint, hash_text(op.label));
    chains.append(blend(naming, facts, checked.shape_hash), record);

    if (is_local(op.kind, checked)) continue;
    const int64_t in_bytes = staging_bytes(checked.in);
    scratch_bytes_ += in_bytes + (in_bytes > 0 && staged_in_place(checked) ? 0 : staging_bytes(checked.out));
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
    std::byte* in = op.in != nullptr && op.in->numel > 0 ? op.in->data : nullptr;
    std::byte* out = op.out != nullptr && op.out->numel > 0 ? op.out->data : nullptr;
    if (const int64_t bytes = staging_bytes(op.in); bytes > 0) {
      in = std::exchange(scratch, scratch + bytes);
      packs_.push_back(plan_copy(in, row_major_strides(op.in->shape), op.in->data, op.in->strides, op.in->shape,
                                 size_of(op.in->dtype)));
    }
    if (const int64_t bytes = staging_bytes(op.out); bytes > 0) {
      out = staged_in_place(op) ? in : std::exchange(scratch, scratch + bytes);
      unpacks_.push_back(plan_copy(op.out->data, op.out->strides, out, row_major_strides(op.out->shape), op.out->shape,
                                   size_of(op.out->dtype)));
    }
    if (record.kind == OpKind::broadcast) in = out = in != nullptr ? in : out;
    flat_[flat_size_++] = {record.kind,
                           static_cast<DType>(record.dtype),
                           static_cast<ReduceOp>(record.reduce),
                           op.peer,
                           in,
                           out,
                           op.count,
                           op.in_counts,
                           op.out_counts,
                           record.fingerprint};
  }
}

void count_traffic(absl::Span<const FlatOp> flat, GroupRank rank, int members, Traffic& traffic) {
  for (const FlatOp& op : flat) {
    const int64_t own = op.count * size_of(op.dtype);
    const auto of_peers = [&](Dims counts) {
      if (counts.empty()) return own * (members - 1);
      return std::accumulate(counts.begin(), counts.end(), int64_t{0}) * size_of(op.dtype) - own;
    };
    const auto add = [&](int64_t sent, int64_t received) {
      traffic.bytes_sent += sent;
      traffic.bytes_received += received;
    };
    const bool is_root = op.peer == rank;
    ++(is_point_to_point(op.kind) ? traffic.point_to_point : traffic.collectives);
    switch (op.kind) {
      case OpKind::broadcast:
        is_root ? add(of_peers({}), 0) : add(0, own);
        break;
      case OpKind::all_reduce:
        add(2 * of_peers({}) / members, 2 * of_peers({}) / members);
        break;
      case OpKind::reduce:
      case OpKind::gather:
        is_root ? add(0, of_peers(op.out_counts)) : add(own, 0);
        break;
      case OpKind::scatter:
        is_root ? add(of_peers(op.in_counts), 0) : add(0, own);
        break;
      case OpKind::send:
        add(own, 0);
        break;
      case OpKind::recv:
        add(0, own);
        break;
      default:
        add(of_peers(op.in_counts), of_peers(op.out_counts));
    }
  }
}

}  // namespace meshcomm::internal
