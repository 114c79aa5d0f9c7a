#pragma once

#include <vector>

#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/parcels.h"

namespace meshcomm::internal::shm {

// Sends and recvs. All those of a batch advance together, so their order cannot deadlock.
//
// A sender posts an envelope in the pair's Mailbox. A short message is enclosed, and that is all. For a longer one the
// receiver checks the fingerprint and answers, and each side then knows whether the other's buffer is mapped:
//  - if either is, the bytes are copied once, by the side that can reach both, or half by each;
//  - otherwise they go in chunks through the sender's send slots. A message gets the slots once it is answered, or
//    if it is the batch's only long send, so a receiver that is late never holds up one that is ready.
// The envelope says whether the sender wants the answer, or the slots in any case: see can_go_unanswered() and
// must_be_piped().
// The receiver marks the message received, and only then does a long send end. Either buffer may have gaps, which
// whoever copies steps over.
//
// In a started exchange, a message may go in one of the Parcels instead. Its send ends once the recv is known to be
// made.
class PointToPoint {
 public:
  PointToPoint(Endpoint& endpoint, Mover& mover);

  // Skips the batch's collectives.
  absl::Status run(absl::Span<const FlatOp> batch);

  // The same for one, with a short way for an enclosed message whose peer is not late.
  template <OpKind kKind>
  absl::Status run_alone(const FlatOp& op) {
    const bool is_done =
        kKind == OpKind::send ? try_send(op, false) : is_enclosed(op) && try_recv(op, endpoint_.spins());
    return is_done ? absl::OkStatus() : advance_together({&op, 1});
  }

  // See Communicator. A recv with no send beside it is usually started well before its message comes.
  bool try_run(absl::Span<const FlatOp> batch) {
    const bool is_exchange = batch.front().kind == OpKind::send && batch.back().kind == OpKind::recv;
    if (is_exchange && batch.size() == 2 && parcels_.suits(batch[0], batch[0].bytes())) {
      return try_exchange_with_parcel(batch[0], batch[1]);
    }
    const int spins = is_exchange ? endpoint_.eager_spins() : 0;
    for (size_t index = 0; index < batch.size(); ++index) {
      const FlatOp& op = batch[index];
      if (op.kind == OpKind::send ? try_send(op, is_exchange) : try_recv(op, spins)) continue;
      note_finished(batch.first(index));
      return false;
    }
    return true;
  }

  bool all_received_by(int peer) { return peers_[peer].mailbox.peer_has_received(peers_[peer].mailbox.sent()); }

 private:
  static constexpr int kNone = -1;

  // This member's side of one lane.
  struct Side {
    uint64_t chunks = 0;  // Completed.
    uint64_t piped = 0;   // Messages that went through the send slots.
    int last_in_batch = kNone;
    int finished_early = 0;     // By try_run(), of the batch that run() will get.
    bool posted_early = false;  // Likewise, as a parcel.
    Distance distance;
  };

  struct Peer {
    Mailbox mailbox;
    Side sending = {}, receiving = {};
  };

  enum class Phase { start, awaiting_answer, piping, awaiting_peer, awaiting_recv, done };

  struct Message {
    const FlatOp* op;
    int peer;
    int64_t bytes;
    int next_on_lane = kNone;
    Phase phase = Phase::start;
    int64_t moved = 0;
    bool must_be_piped = false;  // A send's.
    bool dirties_slots = false;  // A recv's.
  };

  static bool is_enclosed(const FlatOp& op) { return Mailbox::encloses(op.bytes()); }

  // These three do all of it, or nothing.
  bool try_send(const FlatOp& op, bool is_exchange) {
    Mailbox& mailbox = peers_[op.peer.value()].mailbox;
    if (!is_enclosed(op) || !mailbox.has_room()) return false;
    mailbox.post_enclosed(op, op.bytes(), mover_, is_exchange);
    endpoint_.wake(op.peer.value());
    return true;
  }
  bool try_recv(const FlatOp& op, int spins) {
    const int64_t bytes = op.bytes();
    if (bytes > kParcelBytes) return false;
    Mailbox& mailbox = peers_[op.peer.value()].mailbox;
    const EnvelopeLine* const mail = mailbox.mail_soon(spins);
    if (mail == nullptr || mail->fingerprint != op.fingerprint || !try_take(mailbox, *mail, op, bytes)) return false;
    endpoint_.wake(op.peer.value());
    return true;
  }
  bool try_take(Mailbox& mailbox, const EnvelopeLine& mail, const FlatOp& op, int64_t bytes) {
    if (!Mailbox::encloses(bytes)) return parcels_.try_take(mailbox, mail, op, bytes, mover_);
    mailbox.take_enclosed(mail, op, bytes, mover_);
    return true;
  }

  bool try_exchange_with_parcel(const FlatOp& send, const FlatOp& recv);
  void note_finished(absl::Span<const FlatOp> ops);
  Side& side_of(const FlatOp& op);
  absl::Status advance_together(absl::Span<const FlatOp> batch);
  bool advance_all();
  bool must_be_piped(const Message& message) const;
  bool may_pipe_mapped_messages() const;
  bool samples_distance(Side& side, int64_t bytes, bool is_piped) const;
  int64_t shown_source(const Message& message) const;
  bool can_go_unanswered(const Message& message, bool is_mapped) const;
  // Each takes the message one phase or one chunk further, if that needs no wait.
  void advance_send(Message& message);
  void advance_recv(Message& message);
  void pull(const Message& message, const ShownBuffer& source, int64_t at, int64_t bytes);
  void finish_recv(Message& message);

  Endpoint& endpoint_;
  Mover& mover_;
  std::vector<Peer> peers_;
  Parcels parcels_{endpoint_};
  std::vector<Message> messages_;
  std::vector<int> active_;  // The first unfinished message of each lane.
  const Message* slot_holder_ = nullptr;
  int long_sends_ = 0;      // In the batch.
  bool streaming_ = false;  // The batch as a whole outgrows the cache, however small its messages.
  absl::Status failure_;
};

}  // namespace meshcomm::internal::shm
