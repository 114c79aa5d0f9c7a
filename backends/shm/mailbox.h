#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/backends/shm/spare_lines.h"

namespace meshcomm::internal::shm {

// One member's end of the two lanes that join it to a peer. Each message begins with an envelope, in order, and a
// short one is enclosed: it takes one trip between the cores, and the sender goes on.
class Mailbox {
 public:
  Mailbox(const Endpoint& endpoint, int peer)
      : out_(endpoint.lane(endpoint.rank(), peer)),
        in_(endpoint.lane(peer, endpoint.rank())),
        distance_(endpoint.own_port(), endpoint.port(peer)),
        uses_spares_(gains_from_spare_lines(endpoint)) {}

  static bool encloses(int64_t bytes) { return bytes <= kEnclosedUpToBytes; }

  Lane& out() const { return out_; }
  Lane& in() const { return in_; }
  uint64_t sent() const { return sent_; }
  uint64_t received() const { return received_; }
  ShortCallDistance& distance() { return distance_; }

  // The peer's line is read only if its envelopes have not said so, which also leaves an unused lane untouched.
  bool peer_has_received(uint64_t messages) {
    if (delivered_ < messages) delivered_ = out_.received.load(std::memory_order_acquire);
    return delivered_ >= messages;
  }
  // Whether the peer has made the recv for the latest message, or has received it.
  bool peer_has_come_for(uint64_t fingerprint) { return awaited_ == fingerprint || peer_has_received(sent_); }
  void note_awaited(uint64_t fingerprint) { awaited_ = fingerprint; }
  bool has_room() { return sent_ < kEnvelopes || peer_has_received(sent_ + 1 - kEnvelopes); }

  // These two need room. In an exchange, the sender turns to a recv at once.
  void post_enclosed(const FlatOp& op, int64_t bytes, Mover& mover, bool is_exchange = false) {
    if (bytes <= kBesideNumberBytes) {
      return mover.with_few(op.in, bytes, [&](auto write) { post(op.fingerprint, write); });
    }
    const int place = envelope_for(sent_), next = envelope_for(sent_ + 1);
    const bool is_far = distance_.note_write(bytes);
    mover.relay({out_.enclosures[place]}, {op.in, op.in_spacing}, bytes, is_far);
    longest_enclosures_[place] = std::max(longest_enclosures_[place], bytes);
    post(op.fingerprint, [=](std::byte* was_streamed) { *was_streamed = std::byte{is_far}; });
    if (!is_far) mover.hand_over(out_.enclosures[place], bytes);
    // The next message is often as long. See Steps::prepare_to_write().
    if (is_far || !is_free(sent_) || bytes > taken_back_up_to_bytes(is_exchange)) return;
    take_lines_back(out_.enclosures[next], std::min(bytes, longest_enclosures_[next]));
  }
  template <class Note>
  void post_note(uint64_t fingerprint, const Note& note) {
    static_assert(sizeof(note) <= kBesideNumberBytes);
    post(fingerprint, [&](std::byte* place) { std::memcpy(place, &note, sizeof(note)); });
  }

  // The envelope of the oldest message that is not yet received, or null if it has not come.
  const EnvelopeLine* mail() const { return is_next(next_envelope().head) ? &next_envelope().head : nullptr; }
  // The same, but it spins for a while.
  const EnvelopeLine* mail_soon(int spins) const {
    const Envelope& envelope = next_envelope();
    if (uses_spares_) {
      if (is_next(envelope.spares[0])) return &envelope.spares[0];
      const auto* const spare = poll_other_spares(envelope, [&](const EnvelopeLine& line) { return is_next(line); });
      if (spare != nullptr) return spare;
      Endpoint::finish_poll();
    }
    return Endpoint::spin_until([&] { return is_next(envelope.head); }, spins) ? &envelope.head : nullptr;
  }

  void take_enclosed(const EnvelopeLine& mail, const FlatOp& op, int64_t bytes, Mover& mover) {
    if (bytes > kBesideNumberBytes) {
      return take(mail, in_.enclosures[envelope_for(received_)], mail.beside_number[0] != std::byte{0}, op, bytes,
                  mover);
    }
    delivered_ = std::max(delivered_, mail.received);
    mover.copy_few(op.out, mail.beside_number, bytes);
    mark_received();
  }
  // For a message that lies whole at `from`.
  void take(const EnvelopeLine& mail, std::byte* from, bool was_streamed, const FlatOp& op, int64_t bytes,
            Mover& mover) {
    delivered_ = std::max(delivered_, mail.received);
    mover.empty({op.out, op.out_spacing}, from, bytes, false, dirties_after_reading(bytes, was_streamed));
    distance_.note_read(bytes);
    mark_received();
  }
  template <class Note>
  static Note note_in(const EnvelopeLine& mail) {
    Note note;
    std::memcpy(&note, mail.beside_number, sizeof(note));
    return note;
  }
  // The peer may then write over the envelope.
  void mark_received() { in_.received.store(++received_, std::memory_order_release); }

 private:
  const Envelope& next_envelope() const { return in_.envelopes[envelope_for(received_)]; }
  bool is_next(const EnvelopeLine& line) const { return line.number.load(std::memory_order_acquire) == received_ + 1; }
  // Whether the place for a message, counting from 0, is known to be out of the peer's use.
  bool is_free(uint64_t message) const { return message < delivered_ + kEnvelopes; }

  template <class Write>
  void post(uint64_t fingerprint, Write write) {
    const uint64_t received = received_, message = sent_++;
    fill_stamp_lines(out_.envelopes[envelope_for(message)], uses_spares_, [&](EnvelopeLine& line) {
      write(line.beside_number);
      line.fingerprint = fingerprint;
      line.received = received;
      line.number.store(message + 1, std::memory_order_release);
    });
    // The peer may poll the next envelope soon, but not yet the one after it.
    if (uses_spares_ && is_free(message + 2)) take_stamp_lines_back(out_.envelopes[envelope_for(message + 2)], true);
  }

  Lane& out_;
  Lane& in_;
  ShortCallDistance distance_;
  const bool uses_spares_;
  uint64_t sent_ = 0, received_ = 0;
  uint64_t delivered_ = 0;  // The peer has received at least this many.
  uint64_t awaited_ = 0;    // From its latest ParcelNote.
  std::array<int64_t, kEnvelopes> longest_enclosures_ = {};
};

}  // namespace meshcomm::internal::shm
