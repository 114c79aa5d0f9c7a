#pragma once

#include <algorithm>
#include <array>

#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/endpoint.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/core/prefetch.h"

namespace meshcomm::internal::shm {

// One member's end of the two lanes that join it to a peer. Each message begins with an envelope, in order, and a
// short one is enclosed: it takes one trip between the cores, and the sender goes on.
class Mailbox {
 public:
  Mailbox(const Endpoint& endpoint, int peer)
      : out_(endpoint.lane(endpoint.rank(), peer)),
        in_(endpoint.lane(peer, endpoint.rank())),
        own_trail_(endpoint.own_port().short_calls_trail),
        their_trail_(endpoint.port(peer).short_calls_trail) {}

  static bool encloses(int64_t bytes) { return bytes <= kEnclosedUpToBytes; }

  Lane& out() const { return out_; }
  Lane& in() const { return in_; }
  uint64_t sent() const { return sent_; }
  uint64_t received() const { return received_; }

  // Whether the peer has received so many. Its line is read only if its own envelopes have not said so, which also
  // leaves the page of an unused lane untouched.
  bool peer_has_received(uint64_t messages) {
    if (delivered_ < messages) delivered_ = out_.received.load(std::memory_order_acquire);
    return delivered_ >= messages;
  }
  bool has_room() { return sent_ < kEnvelopes || peer_has_received(sent_ + 1 - kEnvelopes); }

  // These two need room.
  void post_enclosed(const FlatOp& op, int64_t bytes, Mover& mover) {
    const int place = sent_ % kEnvelopes;
    if (bytes <= kBesideNumberBytes) {
      mover.copy_few(out_.envelopes[place].beside_number, op.in, bytes);
      return post(op.fingerprint);
    }
    const bool is_far = bytes >= kStreamedFarFromBytes && distance_.is_far_in_passing(their_trail_);
    mover.relay({out_.enclosures[place]}, {op.in, op.in_spacing}, bytes, is_far);
    longest_enclosures_[place] = std::max(longest_enclosures_[place], bytes);
    post(op.fingerprint);
    if (!is_far && sent_ < delivered_ + kEnvelopes) {
      take_lines_back(out_.enclosures[sent_ % kEnvelopes], std::min(bytes, longest_enclosures_[sent_ % kEnvelopes]));
    }
  }
  void post_offer(uint64_t fingerprint, const ShownBuffer& source) {
    static_assert(sizeof(source) <= kBesideNumberBytes);
    std::memcpy(out_.envelopes[sent_ % kEnvelopes].beside_number, &source, sizeof(source));
    post(fingerprint);
  }

  // The rest are about the oldest message that is not yet received, once it has come.
  bool has_mail() const { return envelope().number.load(std::memory_order_acquire) == received_ + 1; }
  uint64_t fingerprint() const { return envelope().fingerprint; }

  ShownBuffer offer() const {
    ShownBuffer source;
    std::memcpy(&source, envelope().beside_number, sizeof(source));
    return source;
  }
  void take_enclosed(const FlatOp& op, int64_t bytes, Mover& mover) {
    if (bytes <= kBesideNumberBytes) {
      mover.copy_few(op.out, envelope().beside_number, bytes);
    } else {
      mover.relay({op.out, op.out_spacing}, {in_.enclosures[received_ % kEnvelopes]}, bytes, false);
      if (bytes >= kStreamedFarFromBytes) distance_.lay_in_passing(own_trail_);
    }
    mark_received();
  }
  void mark_received() {
    delivered_ = std::max(delivered_, envelope().received);
    in_.received.store(++received_, std::memory_order_release);
  }

 private:
  const Envelope& envelope() const { return in_.envelopes[received_ % kEnvelopes]; }

  void post(uint64_t fingerprint) {
    Envelope& envelope = out_.envelopes[sent_ % kEnvelopes];
    envelope.fingerprint = fingerprint;
    envelope.received = received_;
    envelope.number.store(++sent_, std::memory_order_release);
    // The peer may poll the next envelope soon, but not yet the one after it.
    if (memory_traits.gains_from_prefetched_stamps && sent_ + 1 < delivered_ + kEnvelopes) {
      take_lines_back(&out_.envelopes[(sent_ + 1) % kEnvelopes], kLine);
    }
  }

  Lane& out_;
  Lane& in_;
  Trail& own_trail_;
  const Trail& their_trail_;
  Distance distance_;
  uint64_t sent_ = 0, received_ = 0;
  uint64_t delivered_ = 0;  // The peer has received at least this many.
  std::array<int64_t, kEnvelopes> longest_enclosures_ = {};
};

}  // namespace meshcomm::internal::shm
