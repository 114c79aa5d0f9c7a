// The two forms of a checked operation: the record that is fingerprinted and remembered, and the flat one for a
// backend. They are written field by field and inline, since a small call takes only some tens of nanoseconds.
#pragma once

#include <algorithm>

#include "meshcomm/collectives/chains.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/collectives/op_checks.h"

namespace meshcomm::internal {

inline void write_label(std::string_view label, CallRecord& record) {
  // Names of weights differ at their ends.
  record.label_is_cut = label.size() > CallRecord::kLabelBytes;
  record.label_bytes = label.copy(record.label, CallRecord::kLabelBytes,
                                  record.label_is_cut ? label.size() - CallRecord::kLabelBytes : 0);
}

inline Dims shape_of(const CheckedOp& checked) {
  return checked.sample != nullptr ? Dims(checked.sample->shape) : Dims();
}

// Adds the operation to its chain. A label on the operation itself takes the place of the call's. Without the shape,
// the record can stay in registers.
inline void write_record_but_shape(const OpView& op, const CheckedOp& checked, std::string_view label,
                                   const Origin& origin, Chains& chains, CallRecord& record) {
  const TensorState* const sample = checked.sample;
  record.origin = origin.name;
  const uint32_t peer = checked.peer.value();
  record.peer = static_cast<int32_t>(peer);
  record.kind = op.kind;
  record.dtype = static_cast<uint8_t>(sample != nullptr ? sample->dtype : DType::uint8);
  record.reduce = static_cast<uint8_t>(op.reduce);
  record.on_cuda = sample != nullptr && sample->device.is_cuda();
  record.uneven = !checked.in_counts.empty() || !checked.out_counts.empty();
  record.label_is_cut = false;
  record.label_bytes = 0;
  record.dims = shape_of(checked).size();

  // A send and its recv must hash alike.
  const bool paired = is_point_to_point(op.kind);
  const uint64_t facts = static_cast<uint64_t>(paired ? OpKind::send : op.kind) | uint64_t{record.dtype} << 8 |
                         uint64_t{record.reduce} << 16 | uint64_t{record.on_cuda} << 24 |
                         uint64_t{peer} * !paired << 32;
  uint64_t naming = origin.fingerprint;
  if (!op.label.empty()) label = op.label;
  if (!label.empty()) {
    write_label(label, record);
    naming = mix(naming, hash_text(label));
  }
  // Three products side by side, where mix() would be three in a row. The chain mixes their sum.
  chains.append(naming * 0x9e3779b97f4a7c15 + facts * 0xbf58476d1ce4e5b9 + checked.shape_hash * 0x94d049bb133111eb,
                record);
}

inline void write_record(const OpView& op, const CheckedOp& checked, std::string_view label, const Origin& origin,
                         Chains& chains, CallRecord& record) {
  write_record_but_shape(op, checked, label, origin, chains, record);
  const Dims shape = shape_of(checked);
  std::copy_n(shape.begin(), std::min<size_t>(shape.size(), CallRecord::kDims), record.shape);
}

inline std::byte* buffer_of(const TensorState* tensor) {
  return tensor != nullptr && tensor->numel > 0 ? tensor->data : nullptr;
}

inline void write_flat(const CallRecord& record, const CheckedOp& checked, std::byte* in, std::byte* out,
                       FlatOp& flat) {
  if (record.kind == OpKind::broadcast) in = out = in != nullptr ? in : out;
  flat.kind = record.kind;
  flat.dtype = static_cast<DType>(record.dtype);
  flat.reduce = static_cast<ReduceOp>(record.reduce);
  flat.peer = checked.peer;
  flat.in = in;
  flat.out = out;
  flat.count = checked.count;
  flat.in_counts = checked.in_counts;
  flat.out_counts = checked.out_counts;
  flat.fingerprint = record.fingerprint;
}

}  // namespace meshcomm::internal
