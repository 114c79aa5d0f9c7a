// A Channel's short way for a call that needs nothing but its checks. It is compiled into each of ProcessGroup's
// operations, since a small call's time goes in instructions and most of them fall away once the kind is known.
#pragma once

#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/op_forms.h"
#include "meshcomm/collectives/plain_op.h"

namespace meshcomm::internal {

inline bool has_valid_timeout(const CallOptions& options) {
  return !options.timeout || *options.timeout > absl::ZeroDuration();
}

// A thread's right to issue calls. Two threads in one group would each see an order that the other upsets.
class Channel::Turn {
 public:
  explicit Turn(Channel& channel) : in_call_(channel.in_call_), granted_(!in_call_.exchange(true)) {}
  Turn(const Turn&) = delete;
  ~Turn() {
    if (granted_) in_call_.store(false, std::memory_order_release);
  }
  bool granted() const { return granted_; }

 private:
  std::atomic<bool>& in_call_;
  const bool granted_;
};

inline bool Channel::can_run_directly(const CallOptions& options) {
  return takes_direct_calls_ && !world_.closed && !health_.failed() && progress_.idle() && !world_.fork.in_child() &&
         unnoted_refusals_ == 0 && has_valid_timeout(options);
}

inline absl::Status Channel::run_directly(const OpView& op, const CheckedOp& checked, std::string_view label,
                                          const Origin& origin, const CallOptions& options) {
  CallRecord record;
  write_record_but_shape(op, checked, label, origin, chains_, record);
  const Dims shape = shape_of(checked);
  write_flat(record, checked, buffer_of(checked.in), buffer_of(checked.out), direct_flat_);
  traffic_.add(direct_flat_);
  recorder_.note(record, shape);
  const CallContext call{options.timeout ? *options.timeout : world_.timeout};
  executing_.store(true, std::memory_order_relaxed);
  absl::Status status = host_communicator_->run({&direct_flat_, 1}, call);
  executing_.store(false, std::memory_order_relaxed);
  if (!status.ok()) [[unlikely]]
    note_shown(status);
  return status;
}

inline absl::Status Channel::run_inlined(const OpView& op, const CallOptions& options) {
  static constexpr CallSource kFromUser;
  const Turn turn(*this);
  if (!turn.granted()) [[unlikely]]
    return refuse_as_busy(!is_point_to_point(op.kind));
  CheckedOp checked;
  if (can_run_directly(options) && options.label.empty() && check_plain_op(op, roster_, checked)) [[likely]]
    return run_directly(op, checked, {}, kFromUser.origin, options);
  // A copy, so that the compiler need not keep `op` in memory.
  return run_one_in_turn(OpView(op), options, kFromUser);
}

}  // namespace meshcomm::internal
