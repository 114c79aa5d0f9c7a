// The layout of a group's shared memory: a Port for each member, then a Lane for each ordered pair. It starts as
// zeros. Each field has one writer, but for Port::asleep_for, the trays, and a payload that its only reader dirties.
// A group touches only the lanes of pairs that use send and recv, and of those only as much as their short messages
// need. A change to it needs a new kProtocolVersion.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/spacing.h"

namespace meshcomm::internal::shm {

using internal::kLine;
inline constexpr size_t kApart = 128;  // Processors fetch lines in pairs.

inline constexpr int kSlots = 8;
inline constexpr int kTrays = 3;
inline constexpr int64_t kSlotBytes = 128 << 10;
// A slot has a line for each member.
inline constexpr int kMaxMembers = kSlotBytes / kLine;
// More than a member can run ahead of one that it agrees with, which the slots bound.
inline constexpr int kRememberedCalls = 32;

// Slots and envelopes are used out of order. A reader's prefetcher follows an even stride, and would take the next
// ones' lines away from their writer just before it fills them. Every second slot, and every third, is uneven too,
// for a root that rotates and for calls of several steps. Each hexadecimal digit is a place, from the right.
constexpr int slot_for(uint64_t step) { return 0x7251'6430 >> step % kSlots * 4 & 7; }
inline constexpr int kEnvelopes = 4;
constexpr int envelope_for(uint64_t message) { return 0x2310 >> message % kEnvelopes * 4 & 3; }
inline constexpr int64_t kEnclosedUpToBytes = 8 << 10;
inline constexpr int kParcels = 2;  // One is filled while the other may still be read.
inline constexpr int64_t kParcelBytes = 64 << 10;
inline constexpr int64_t kBesideNumberBytes = kLine - 3 * sizeof(uint64_t);

// An arena offset that stands for memory which peers cannot reach.
inline constexpr int64_t kUnmapped = -1;

inline constexpr int64_t kBesideStampBytes = kLine - sizeof(uint64_t);
inline constexpr int kSpareStamps = 3;

struct alignas(kLine) StampLine {
  std::atomic<uint64_t> stamp;  // The call's fingerprint plus the step's number, stored after the payload.
  std::byte beside_stamp[kBesideStampBytes];
};

struct alignas(kApart) Slot {
  struct alignas(kApart) : StampLine {
  } spares[kSpareStamps];  // See spare_lines.h.
  StampLine head;
  std::byte aligned[kSlotBytes];

  // A payload that fits arrives in the same cache line as its stamp.
  std::byte* payload(int64_t bytes) { return bytes <= kBesideStampBytes ? head.beside_stamp : aligned; }
};

// Where the piece for `reader` is in a slot that has one for each of the writer's peers.
constexpr int place_of(int reader, int writer) { return reader > writer ? reader - 1 : reader; }

// See Distance.
struct Trail {
  static constexpr int kStops = 32;
  struct alignas(kApart) {
    std::atomic<uint32_t> next;
  } stops[kStops];
};

enum class PortState : uint32_t { open, retired, failed };

struct Port {
  // A futex: 0 while awake, else whom this member sleeps for. The peer that wakes it clears it.
  alignas(kApart) std::atomic<uint32_t> asleep_for;
  std::atomic<PortState> state;

  // This member has no more use for anyone's steps below this one.
  alignas(kApart) std::atomic<uint64_t> consumed;

  // The collectives that this member has entered. Only a peer that is about to sleep reads them.
  alignas(kApart) std::atomic<uint64_t> calls;
  std::atomic<uint64_t> fingerprints[kRememberedCalls];

  Trail trail;
  Trail short_calls_trail;  // Apart, since it should lie unread for several calls. Short sends use it too.
  Slot slots[kSlots];
  alignas(kApart) std::byte trays[kTrays][kSlotBytes];        // Each is divided among the peers. See Trays.
  alignas(kApart) std::byte send_slots[kSlots][kSlotBytes];   // Lent to one send at a time.
  alignas(kApart) std::byte parcels[kParcels][kParcelBytes];  // See Parcels.
};

// One end of a message that is not enclosed.
struct ShownBuffer {
  int64_t offset;  // In its owner's arena.
  Spacing spacing;
};

// The first byte of the note about such a message, which tells the two kinds apart.
enum class Way : uint8_t { offer, parcel };

struct SendOffer {
  Way way = Way::offer;
  bool awaits_answer = false;
  bool must_be_piped = false;      // Even if the receiver's buffer is mapped.
  bool expects_to_stream = false;  // Into its slots, if it comes to use them.
  ShownBuffer source = {};
};

struct ParcelNote {
  Way way = Way::parcel;
  uint8_t number = 0, was_streamed = 0;
  uint64_t awaited = 0;  // The fingerprint of a recv that the sender has made on the opposite lane, if any.
};

struct alignas(kApart) EnvelopeLine {
  std::atomic<uint64_t> number;  // Counting from 1, stored last.
  uint64_t fingerprint;
  uint64_t received;  // By the sender, on the opposite lane.
  // A message that fits, or whether an enclosed one was streamed, or the note about a longer one.
  std::byte beside_number[kBesideNumberBytes];
};

struct Envelope {
  EnvelopeLine head, spares[kSpareStamps];  // See spare_lines.h.
};

struct Lane {
  // The sender's.
  alignas(kApart) std::atomic<uint64_t> chunks_written;
  Envelope envelopes[kEnvelopes];

  // The receiver's.
  alignas(kApart) std::atomic<uint64_t> answered;  // The message that `target` is for.
  ShownBuffer target;
  std::atomic<uint64_t> chunks_read;
  std::atomic<uint64_t> received;

  // Filled by the sender. Apart, so that a pair whose messages are all tiny or long touches none of their pages.
  alignas(kApart) std::byte enclosures[kEnvelopes][kEnclosedUpToBytes];
};

constexpr int64_t segment_bytes(int64_t members) {
  return members * int64_t{sizeof(Port)} + members * members * int64_t{sizeof(Lane)};
}

}  // namespace meshcomm::internal::shm
