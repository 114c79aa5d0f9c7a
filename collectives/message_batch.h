#pragma once

#include <array>

#include "meshcomm/collectives/flight_recorder.h"
#include "meshcomm/collectives/op_forms.h"
#include "meshcomm/collectives/plain_op.h"

namespace meshcomm::internal {

// What Batch does, for a few sends and recvs of gapless CPU tensors, in a fraction of its instructions. Like
// check_plain_op(), it refuses nothing. It borrows the tensors.
class MessageBatch {
 public:
  // Step 1. If false, the operations are left to a Batch.
  bool check(absl::Span<const Op> ops, const Roster& roster) {
    if (ops.empty() || ops.size() > kMostMessages) return false;
    sends_ = 0;
    for (size_t index = 0; index < ops.size(); ++index) {
      bool is_plain = false;
      view_message(ops[index], [&](const OpView& op) {
        is_plain = check_plain_op(op, roster, checked_[index]);
        sends_ += op.kind == OpKind::send ? 1 : 0;
      });
      if (!is_plain) return false;
    }
    return are_independent({checked_.data(), ops.size()});
  }

  // Step 2, with the same `ops`. The result has the sends first, and lasts until the next call.
  absl::Span<const FlatOp> issue(absl::Span<const Op> ops, std::string_view label, const Origin& origin, Chains& chains,
                                 FlightRecorder& recorder) {
    FlatOp* next_send = flat_.data();
    FlatOp* next_recv = next_send + sends_;
    for (size_t index = 0; index < ops.size(); ++index) {
      view_message(ops[index], [&](const OpView& op) {
        const CheckedOp& checked = checked_[index];
        CallRecord record;
        write_record_but_shape(op, checked, label, origin, chains, record);
        write_flat(record, checked, buffer_of(checked.in), buffer_of(checked.out),
                   op.kind == OpKind::send ? *next_send++ : *next_recv++);
        recorder.note(record, shape_of(checked));
      });
    }
    return {flat_.data(), ops.size()};
  }

 private:
  static constexpr size_t kMostMessages = 8;

  // Skips a collective. Each kind has a call of its own, so that most of `use` falls away.
  template <class Use>
  static void view_message(const Op& op, Use use) {
    if (const auto* const send = std::get_if<op::Send>(&op)) return use(ViewOf()(*send));
    if (const auto* const recv = std::get_if<op::Recv>(&op)) use(ViewOf()(*recv));
  }

  std::array<CheckedOp, kMostMessages> checked_;
  std::array<FlatOp, kMostMessages> flat_;
  size_t sends_ = 0;
};

}  // namespace meshcomm::internal
