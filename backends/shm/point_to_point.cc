#include "meshcomm/backends/shm/point_to_point.h"

#include "meshcomm/backends/shm/collective.h"
#include "meshcomm/backends/shm/tuning.h"
#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::shm {
namespace {

// More are no quicker one way, and slower when both sides send.
constexpr int kChunks = 2;

// What `rank` copies of a message that is copied once. Its half is the same whichever way the message goes, so the
// lines of a buffer that is sent back and forth stay in its cache.
Part part_to_copy(int rank, int peer, int64_t own_offset, int64_t their_offset, int64_t bytes) {
  if (their_offset == kUnmapped) return {0, 0};
  if (own_offset == kUnmapped) return {0, bytes};
  const int64_t half = bytes / 2 / kLine * kLine;
  return rank < peer ? Part{0, half} : Part{half, bytes - half};
}

}  // namespace

PointToPoint::PointToPoint(Endpoint& endpoint, Mover& mover) : endpoint_(endpoint), mover_(mover) {
  peers_.reserve(endpoint.size());
  for (int peer = 0; peer < endpoint.size(); ++peer) peers_.push_back({Mailbox(endpoint, peer)});
  // A call that took the short way must not allocate when it is repeated and the peer is late.
  messages_.reserve(2);
  active_.reserve(2);
}

absl::Status PointToPoint::run(absl::Span<const FlatOp> batch) {
  // The commonest batch is a send and a recv, in either order.
  if (batch.size() == 2 && is_point_to_point(batch[0].kind) && is_point_to_point(batch[1].kind) &&
      batch[0].kind != batch[1].kind) {
    const size_t send = batch[0].kind == OpKind::send ? 0 : 1;
    const Side& side = side_of(batch[send]);
    const bool has_begun = side.finished_early > 0 || side.posted_early;  // try_run() takes the send first.
    if (!has_begun && try_send(batch[send], true)) return run_alone<OpKind::recv>(batch[1 - send]);
  }
  return advance_together(batch);
}

[[gnu::noinline]] bool PointToPoint::try_exchange_with_parcel(const FlatOp& send, const FlatOp& recv) {
  Mailbox& mailbox = peers_[send.peer.value()].mailbox;
  if (!parcels_.try_post(mailbox, send, send.bytes(), recv.peer == send.peer ? recv.fingerprint : 0, mover_)) {
    return false;
  }
  endpoint_.wake(send.peer.value());
  const auto is_sent = [&] { return mailbox.peer_has_come_for(send.fingerprint); };
  const bool is_received = try_recv(recv, endpoint_.eager_spins());
  if (is_received && Endpoint::spin_until(is_sent, endpoint_.eager_spins())) return true;
  if (is_received) note_finished({&recv, 1});
  side_of(send).posted_early = true;
  return false;
}

[[gnu::noinline]] void PointToPoint::note_finished(absl::Span<const FlatOp> ops) {
  for (const FlatOp& op : ops) ++side_of(op).finished_early;
}

PointToPoint::Side& PointToPoint::side_of(const FlatOp& op) {
  Peer& peer = peers_[op.peer.value()];
  return op.kind == OpKind::send ? peer.sending : peer.receiving;
}

absl::Status PointToPoint::advance_together(absl::Span<const FlatOp> batch) {
  messages_.clear();
  long_sends_ = 0;
  int64_t total_bytes = 0;
  for (const FlatOp& op : batch) {
    if (!is_point_to_point(op.kind)) continue;
    Side& side = side_of(op);
    if (side.finished_early > 0) {
      --side.finished_early;
      continue;
    }
    const int index = static_cast<int>(messages_.size());
    messages_.push_back({&op, op.peer.value(), op.bytes()});
    if (std::exchange(side.posted_early, false)) messages_.back().phase = Phase::awaiting_recv;
    total_bytes += messages_.back().bytes;
    if (op.kind == OpKind::send && !Mailbox::encloses(messages_.back().bytes)) ++long_sends_;
    if (const int previous = std::exchange(side.last_in_batch, index); previous == kNone) {
      active_.push_back(index);
    } else {
      messages_[previous].next_on_lane = index;
    }
  }
  for (const int index : active_) side_of(*messages_[index].op).last_in_batch = kNone;
  streaming_ = outgrows_cache(2 * total_bytes);
  mover_.expect_cold_inputs(streaming_);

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

// See CopyChoice. Several long sends would have to take turns at the slots.
bool PointToPoint::must_be_piped(const Message& message) const {
  if (!may_pipe_mapped_messages() || streaming_ || long_sends_ > 1) return false;
  return is_slow_to_take_back(message.bytes) || peers_[message.peer].sending.distance.is_far();
}

bool PointToPoint::may_pipe_mapped_messages() const {
  return memory_traits.gains_from_dirtied_lines && !endpoint_.is_crowded();
}

// For each answered message, at both its ends.
bool PointToPoint::samples_distance(Side& side, int64_t bytes, bool is_piped) const {
  if (is_piped) return Distance::is_due(side.piped++, bytes);
  return may_pipe_mapped_messages() && Distance::is_cheap_beside(bytes);
}

int64_t PointToPoint::shown_source(const Message& message) const {
  return message.must_be_piped ? kUnmapped : endpoint_.offset_of(message.op->in);
}

// Then the receiver copies all of a mapped buffer, and any other is piped at once.
bool PointToPoint::can_go_unanswered(const Message& message, bool is_mapped) const {
  if (message.bytes > kUnansweredUpToBytes) return false;
  if (is_mapped) return endpoint_.is_crowded();  // With a core each, half by each is quicker.
  // Another long send might need the slots, and measuring the distance takes an answer.
  return long_sends_ == 1 && !Distance::is_due(peers_[message.peer].sending.piped, message.bytes);
}

void PointToPoint::advance_send(Message& message) {
  const FlatOp& op = *message.op;
  auto& [mailbox, side, unused] = peers_[message.peer];
  Lane& lane = mailbox.out();

  if (message.phase == Phase::start) {
    if (!mailbox.has_room()) return;
    if (Mailbox::encloses(message.bytes)) {
      mailbox.post_enclosed(op, message.bytes, mover_);
      message.phase = Phase::done;
      return;
    }
    message.must_be_piped = must_be_piped(message);
    const int64_t source = shown_source(message);
    const bool awaits_answer = !can_go_unanswered(message, source != kUnmapped);
    mailbox.post_note(op.fingerprint, SendOffer{.awaits_answer = awaits_answer,
                                                .must_be_piped = message.must_be_piped,
                                                .expects_to_stream = side.distance.is_far(),
                                                .source = {source, op.in_spacing}});
    message.phase = awaits_answer ? Phase::awaiting_answer : source == kUnmapped ? Phase::piping : Phase::awaiting_peer;
    if (message.phase == Phase::piping) ++side.piped;
  } else if (message.phase == Phase::awaiting_answer) {
    if (lane.answered.load(std::memory_order_acquire) != mailbox.sent()) return;
    const int64_t source = shown_source(message);
    const ShownBuffer target = lane.target;
    const bool is_piped = source == kUnmapped && target.offset == kUnmapped;
    if (is_piped && slot_holder_ != nullptr) return;
    if (samples_distance(side, message.bytes, is_piped)) side.distance.measure(endpoint_.port(message.peer).trail);
    if (is_piped) {
      slot_holder_ = &message;
      message.phase = Phase::piping;
      return;
    }
    const auto [at, bytes] = part_to_copy(endpoint_.rank(), message.peer, source, target.offset, message.bytes);
    if (bytes > 0) {
      mover_.relay({endpoint_.address(message.peer, target.offset), target.spacing, at}, {op.in, op.in_spacing, at},
                   bytes, streaming_);
    }
    lane.chunks_written.store(++side.chunks, std::memory_order_release);
    message.phase = Phase::awaiting_peer;
  } else if (message.phase == Phase::piping) {
    if (side.chunks >= lane.chunks_read.load(std::memory_order_acquire) + kSlots) return;
    const int64_t bytes = std::min(chunk_bytes(message.bytes, kChunks), message.bytes - message.moved);
    mover_.fill(endpoint_.own_port().send_slots[side.chunks % kSlots], {op.in, op.in_spacing, message.moved}, bytes,
                side.distance.is_far());
    lane.chunks_written.store(++side.chunks, std::memory_order_release);
    message.moved += bytes;
    if (message.moved == message.bytes) message.phase = Phase::awaiting_peer;
  } else if (message.phase == Phase::awaiting_recv) {
    if (mailbox.peer_has_come_for(op.fingerprint)) message.phase = Phase::done;
  } else if (mailbox.peer_has_received(mailbox.sent())) {
    if (slot_holder_ == &message) slot_holder_ = nullptr;
    message.phase = Phase::done;
  }
}

void PointToPoint::advance_recv(Message& message) {
  const FlatOp& op = *message.op;
  auto& [mailbox, unused, side] = peers_[message.peer];
  Lane& lane = mailbox.in();

  if (message.phase == Phase::start) {
    const EnvelopeLine* const mail = mailbox.mail();
    if (mail == nullptr) return;
    if (mail->fingerprint != op.fingerprint) {
      failure_ = endpoint_.monitor().report_disagreement(op.peer, Chain::receives);
      return;
    }
    if (try_take(mailbox, *mail, op, message.bytes)) {
      message.phase = Phase::done;
      return;
    }
    const auto [way, awaits_answer, hides_target, expects_to_stream, source] = Mailbox::note_in<SendOffer>(*mail);
    message.dirties_slots = dirties_after_reading(message.bytes, expects_to_stream);
    if (!awaits_answer && source.offset == kUnmapped) {
      ++side.piped;
      message.phase = Phase::piping;
      return;
    }
    if (!awaits_answer) {
      pull(message, source, 0, message.bytes);
      return finish_recv(message);
    }
    const int64_t target = hides_target ? kUnmapped : endpoint_.offset_of(op.out);
    message.phase = source.offset == kUnmapped && target == kUnmapped ? Phase::piping : Phase::awaiting_peer;
    if (samples_distance(side, message.bytes, message.phase == Phase::piping))
      side.distance.lay_trail(endpoint_.own_port().trail);
    lane.target = {target, op.out_spacing};
    lane.answered.store(mailbox.received() + 1, std::memory_order_release);
    if (source.offset == kUnmapped) return;
    endpoint_.wake(message.peer);
    const auto [at, bytes] = part_to_copy(endpoint_.rank(), message.peer, target, source.offset, message.bytes);
    pull(message, source, at, bytes);
  } else {
    if (lane.chunks_written.load(std::memory_order_acquire) == side.chunks) return;
    if (message.phase == Phase::piping) {
      const int64_t bytes = std::min(chunk_bytes(message.bytes, kChunks), message.bytes - message.moved);
      mover_.empty({op.out, op.out_spacing, message.moved},
                   endpoint_.port(message.peer).send_slots[side.chunks % kSlots], bytes, streaming_,
                   message.dirties_slots);
      message.moved += bytes;
    } else {
      message.moved = message.bytes;
    }
    lane.chunks_read.store(++side.chunks, std::memory_order_release);
    if (message.moved == message.bytes) finish_recv(message);
  }
}

void PointToPoint::pull(const Message& message, const ShownBuffer& source, int64_t at, int64_t bytes) {
  mover_.relay({message.op->out, message.op->out_spacing, at},
               {endpoint_.address(message.peer, source.offset), source.spacing, at}, bytes, streaming_);
}

void PointToPoint::finish_recv(Message& message) {
  failure_ = endpoint_.check_still_valid(message.peer);
  message.phase = Phase::done;
  peers_[message.peer].mailbox.mark_received();
}

}  // namespace meshcomm::internal::shm
