#pragma once

#include <array>

#include "meshcomm/backends/shm/mailbox.h"

namespace meshcomm::internal::shm {

// The room in a member's own port for a message that is too long to enclose. Cutting such a message into chunks gains
// nothing while its receiver is busy sending one too, so it is put here whole, ahead of its envelope.
class Parcels {
 public:
  explicit Parcels(const Endpoint& endpoint) : endpoint_(endpoint) {}

  bool suits(const FlatOp& send, int64_t bytes) const {
    if (Mailbox::encloses(bytes) || bytes > kParcelBytes) return false;
    return (memory_traits.gains_from_parcelled_arenas && bytes <= kParcelledArenasUpToBytes) ||
           endpoint_.offset_of(send.in) == kUnmapped;
  }

  // False if there is no room for it now. `awaited` is for the ParcelNote.
  bool try_post(Mailbox& mailbox, const FlatOp& send, int64_t bytes, uint64_t awaited, Mover& mover) {
    Loan& loan = loans_[next_];
    if (!mailbox.has_room() || (loan.mailbox != nullptr && !loan.mailbox->peer_has_received(loan.message)))
      return false;
    const bool is_far = mailbox.distance().note_write(bytes);
    mover.relay({endpoint_.own_port().parcels[next_]}, {send.in, send.in_spacing}, bytes, is_far);
    mailbox.post_note(send.fingerprint, ParcelNote{.number = next_, .was_streamed = is_far, .awaited = awaited});
    loan = {&mailbox, mailbox.sent()};
    next_ = (next_ + 1) % kParcels;
    return true;
  }

  // False if `mail`, which is for a message that is not enclosed, has a SendOffer instead.
  bool try_take(Mailbox& mailbox, const EnvelopeLine& mail, const FlatOp& recv, int64_t bytes, Mover& mover) const {
    const auto note = Mailbox::note_in<ParcelNote>(mail);
    if (note.way != Way::parcel) return false;
    mailbox.note_awaited(note.awaited);
    mailbox.take(mail, endpoint_.port(recv.peer.value()).parcels[note.number], note.was_streamed, recv, bytes, mover);
    return true;
  }

 private:
  struct Loan {
    Mailbox* mailbox = nullptr;
    uint64_t message = 0;
  };

  const Endpoint& endpoint_;
  std::array<Loan, kParcels> loans_;
  uint8_t next_ = 0;
};

}  // namespace meshcomm::internal::shm
