#include "meshcomm/backends/shm/point_to_point.h"

#include "meshcomm/backends/shm/tuning.h"
#include "meshcomm/core/bulk_copy.h"
#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::shm {
namespace {

// How much of a message that is copied once is the sender's to copy. The receiver copies the rest.
int64_t senders_part(int64_t source, int64_t target, int64_t bytes) {
  if (target == kUnmapped) return 0;
  return source == kUnmapped ? bytes : bytes / 2 / kLine * kLine;
}

}  // namespace

bool PointToPoint::all_received_by(int peer) const {
  // Not reading an unused lane leaves its page untouched.
  return sent_[peer].messages == 0 ||
         endpoint_.lane(endpoint_.rank(), peer).received.load(std::memory_order_acquire) == sent_[peer].messages;
}

absl::Status PointToPoint::run(absl::Span<const FlatOp> batch) {
  messages_.clear();
  int64_t total_bytes = 0;
  const auto side_of = [&](const FlatOp& op) -> Side& {
    return (op.kind == OpKind::send ? sent_ : received_)[op.peer.value()];
  };
  for (const FlatOp& op : batch) {
    if (!is_point_to_point(op.kind)) continue;
    const int index = static_cast<int>(messages_.size());
    messages_.push_back({&op, op.peer.value(), op.count * size_of(op.dtype)});
    total_bytes += messages_.back().bytes;
    if (const int previous = std::exchange(side_of(op).last_in_batch, index); previous == kNone) {
      active_.push_back(index);
    } else {
      messages_[previous].next_on_lane = index;
    }
  }
  for (const int index : active_) side_of(*messages_[index].op).last_in_batch = kNone;
  streaming_ = outgrows_cache(2 * total_bytes);

  const auto list_awaited = [&](std::vector<GroupRank>& awaited) {
    for (const int index : active_) {
      awaited.emplace_back(messages_[index].peer);
      endpoint_.note_held_up(messages_[index].op->fingerprint);
    }
  };
  while (!active_.empty()) {
    MESHCOMM_RETURN_IF_ERROR(endpoint_.await_any(list_awaited, [&] { return advance_all(); }));
    MESHCOMM_RETURN_IF_ERROR(failure_);
  }
  return absl::OkStatus();
}

bool PointToPoint::advance_all() {
  bool advanced = false;
  for (int& index : active_) {
    Message& message = messages_[index];
    const auto before = std::pair(message.phase, message.moved);
    message.op->kind == OpKind::send ? advance_send(message) : advance_recv(message);
    if (!failure_.ok()) return true;
    if (before == std::pair(message.phase, message.moved)) continue;
    advanced = true;
    endpoint_.wake(message.peer);
    if (message.phase == Phase::done) index = message.next_on_lane;
  }
  if (advanced) std::erase(active_, kNone);
  return advanced;
}

void PointToPoint::advance_send(Message& message) {
  const FlatOp& op = *message.op;
  Lane& lane = endpoint_.lane(endpoint_.rank(), message.peer);
  Side& side = sent_[message.peer];
  const uint64_t number = side.messages + 1;
  const int64_t source = endpoint_.offset_of(op.in);

  if (message.phase == Phase::start) {
    if (number > lane.received.load(std::memory_order_acquire) + kEnvelopes) return;
    const bool small = message.bytes <= kEnvelopeBytes;
    Envelope& envelope = lane.envelopes[number % kEnvelopes];
    if (small) {
      copy_bytes(envelope.payload, op.in, message.bytes);
    } else {
      envelope.spacing = op.in_spacing;
    }
    envelope.fingerprint = op.fingerprint;
    envelope.source = source;
    envelope.number.store(number, std::memory_order_release);
    message.phase = small ? Phase::done : Phase::awaiting_answer;
  } else if (message.phase == Phase::awaiting_answer) {
    if (lane.answered.load(std::memory_order_acquire) != number) return;
    if (source == kUnmapped && lane.target == kUnmapped) {
      if (slot_holder_ != nullptr) return;
      slot_holder_ = &message;
      if (Distance::is_due(side.piped++, message.bytes)) side.distance.measure(endpoint_.port(message.peer).trail);
      message.phase = Phase::piping;
      return;
    }
    if (const int64_t bytes = senders_part(source, lane.target, message.bytes); bytes > 0) {
      copy_spaced({endpoint_.address(message.peer, lane.target), lane.spacing}, {op.in, op.in_spacing}, bytes,
                  streaming_);
    }
    lane.chunks_written.store(++side.chunks, std::memory_order_release);
    message.phase = Phase::awaiting_peer;
  } else if (message.phase == Phase::piping) {
    if (side.chunks >= lane.chunks_read.load(std::memory_order_acquire) + kSlots) return;
    const int64_t bytes = std::min(chunk_bytes(message.bytes), message.bytes - message.moved);
    copy_spaced({endpoint_.own_port().send_slots[side.chunks % kSlots]}, {op.in, op.in_spacing, message.moved}, bytes,
                side.distance.is_far());
    lane.chunks_written.store(++side.chunks, std::memory_order_release);
    message.moved += bytes;
    if (message.moved == message.bytes) message.phase = Phase::awaiting_peer;
  } else if (lane.received.load(std::memory_order_acquire) == number) {
    if (slot_holder_ == &message) slot_holder_ = nullptr;
    message.phase = Phase::done;
  }
  if (message.phase == Phase::done) side.messages = number;
}

void PointToPoint::advance_recv(Message& message) {
  const FlatOp& op = *message.op;
  Lane& lane = endpoint_.lane(message.peer, endpoint_.rank());
  Side& side = received_[message.peer];
  const uint64_t number = side.messages + 1;

  if (message.phase == Phase::start) {
    const Envelope& envelope = lane.envelopes[number % kEnvelopes];
    if (envelope.number.load(std::memory_order_acquire) != number) return;
    if (envelope.fingerprint != op.fingerprint) {
      failure_ = endpoint_.monitor().report_disagreement(op.peer, Chain::receives);
      return;
    }
    if (message.bytes <= kEnvelopeBytes) {
      copy_bytes(op.out, envelope.payload, message.bytes);
      message.phase = Phase::done;
    } else {
      const int64_t target = endpoint_.offset_of(op.out);
      message.phase = envelope.source == kUnmapped && target == kUnmapped ? Phase::piping : Phase::awaiting_peer;
      if (message.phase == Phase::piping && Distance::is_due(side.piped++, message.bytes))
        side.distance.lay_trail(endpoint_.own_port().trail);
      lane.target = target;
      lane.spacing = op.out_spacing;
      lane.answered.store(number, std::memory_order_release);
      if (envelope.source == kUnmapped) return;
      endpoint_.wake(message.peer);
      const int64_t at = senders_part(envelope.source, target, message.bytes);
      copy_spaced({op.out, op.out_spacing, at},
                  {endpoint_.address(message.peer, envelope.source), envelope.spacing, at}, message.bytes - at,
                  streaming_);
    }
  } else {
    if (lane.chunks_written.load(std::memory_order_acquire) == side.chunks) return;
    if (message.phase == Phase::piping) {
      const int64_t bytes = std::min(chunk_bytes(message.bytes), message.bytes - message.moved);
      copy_spaced({op.out, op.out_spacing, message.moved},
                  {endpoint_.port(message.peer).send_slots[side.chunks % kSlots]}, bytes, streaming_);
      message.moved += bytes;
    } else {
      message.moved = message.bytes;
    }
    lane.chunks_read.store(++side.chunks, std::memory_order_release);
    if (message.moved < message.bytes) return;
    failure_ = endpoint_.check_still_valid(message.peer);
    message.phase = Phase::done;
  }
  if (message.phase == Phase::done) lane.received.store(side.messages = number, std::memory_order_release);
}

}  // namespace meshcomm::internal::shm
