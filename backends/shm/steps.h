#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "meshcomm/backends/shm/spare_lines.h"
#include "meshcomm/backends/shm/tuning.h"
#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::shm {

// The protocol under every collective. A call takes one or more steps, as all members work out alike, and steps are
// numbered through the group's life. In step s a member may write its own slot_for(s), and read the others'.
// The slot's stamp also stands for the trays that it filled.
//
//  - A writer claims the slot, which waits until all peers have consumed step s - kSlots. It fills it and publishes
//    the stamp. It does not wait for its readers.
//  - A reader waits for the stamp that its own fingerprint gives. A member that made a different call never shows
//    that stamp, so no wrong payload is ever read.
//  - A slot's only reader may dirty the payload, until it consumes the step.
//  - Every member consumes every step, in order, whether or not it reads it.
class Steps {
 public:
  explicit Steps(Endpoint& endpoint) : endpoint_(endpoint), consumed_by_(endpoint.size()) {
    for (int step = 0; step < kSlots; ++step) own_slots_[step] = &endpoint.own_port().slots[slot_for(step)];
  }

  void begin_call(uint64_t fingerprint) {
    fingerprint_ = fingerprint;
    call_start_ = next_;
    endpoint_.enter_collective(fingerprint);
  }

  // Returns the first of the call's next `count` steps.
  uint64_t reserve(int64_t count) { return std::exchange(next_, next_ + count); }

  absl::Status claim(uint64_t step) { return step < claimable_below_ ? absl::OkStatus() : await_readers(step); }

  Slot& own_slot(uint64_t step) const { return *own_slots_[step % kSlots]; }
  Slot& slot(int member, uint64_t step) const { return endpoint_.port(member).slots[slot_for(step)]; }

  // Takes a slot's lines back from their last readers while there is time, since the next message is often as long.
  // Only lines that this member has written: the others may be on pages that were never touched, where each prefetch
  // walks the page tables and finds nothing.
  void prepare_to_write(uint64_t step, int64_t bytes) {
    if (bytes <= kBesideStampBytes || bytes > taken_back_up_to_bytes()) return;
    const int64_t lent = std::min(bytes, longest_payloads_[step % kSlots]);
    take_lines_back(own_slot(step).aligned, lent);
    bytes_prefetched_ += lent;
  }

  // `payload_bytes` is how much of the slot was filled, if prepare_to_write() is to take that back.
  void publish(uint64_t step, int64_t payload_bytes = 0) {
    int64_t& longest = longest_payloads_[step % kSlots];
    longest = std::max(longest, payload_bytes);
    stamp(step, [](std::byte*) {});
  }

  // For a payload that fits beside the stamp, and so goes on every line that has one. write() fills that place.
  template <class Write>
  void stamp(uint64_t step, Write write) {
    const uint64_t stamp = fingerprint_ + step;
    fill_stamp_lines(own_slot(step), uses_spares_, [&](StampLine& line) {
      write(line.beside_stamp);
      line.stamp.store(stamp, std::memory_order_release);
    });
    stamped_slots_ |= 1U << step % kSlots;
    last_call_sent_ = endpoint_.collectives_entered();
    endpoint_.wake_peers();
    prepare_to_publish(step + kSlots / 2);
  }

  // `line` becomes the one that showed the stamp, for a payload that the peer gave to stamp().
  absl::Status await(int peer, uint64_t step, const StampLine*& line) {
    const Slot& theirs = slot(peer, step);
    const uint64_t expected = fingerprint_ + step;
    line = uses_spares_ ? &theirs.spares[0] : &theirs.head;
    if (line->stamp.load(std::memory_order_acquire) != expected) [[unlikely]] {
      MESHCOMM_ASSIGN_OR_RETURN(line, keep_polling(peer, theirs, expected));
    }
    // It is in this call, so it is done with the earlier ones. Knowing that spares claim() a cache miss.
    consumed_by_[peer] = std::max(consumed_by_[peer], call_start_);
    return absl::OkStatus();
  }
  absl::Status await(int peer, uint64_t step) {
    const StampLine* line = nullptr;
    return await(peer, step, line);
  }

  absl::Status await_all(uint64_t step) {
    for (int distance = 1; distance < endpoint_.size(); ++distance) {
      MESHCOMM_RETURN_IF_ERROR(await(endpoint_.after(distance), step));
    }
    return absl::OkStatus();
  }

  void consume_below(uint64_t step) {
    consumed_.store(step, std::memory_order_release);
    endpoint_.wake_peers();
  }

  // One step in which every member writes a `T` and then reads everyone's.
  template <class T, class Read>
  absl::Status exchange(const T& mine, Read read) {
    const uint64_t step = reserve(1);
    MESHCOMM_RETURN_IF_ERROR(write(step, mine));
    for (int distance = 1; distance < endpoint_.size(); ++distance) {
      const StampLine* line = nullptr;
      MESHCOMM_RETURN_IF_ERROR(await(endpoint_.after(distance), step, line));
      read(endpoint_.after(distance), *reinterpret_cast<const T*>(line->beside_stamp));
    }
    consume_below(step + 1);
    return absl::OkStatus();
  }

  // The same step, for a member that has no use for what the others wrote.
  template <class T>
  absl::Status announce(const T& mine) {
    const uint64_t step = reserve(1);
    MESHCOMM_RETURN_IF_ERROR(write(step, mine));
    consume_below(step + 1);
    return absl::OkStatus();
  }

  // `meanwhile` runs while the stamps travel. The others may have gone on by then.
  template <class Work>
  absl::Status barrier(Work meanwhile) {
    const uint64_t step = reserve(1);
    MESHCOMM_RETURN_IF_ERROR(claim(step));
    publish(step);
    meanwhile();
    MESHCOMM_RETURN_IF_ERROR(await_all(step));
    consume_below(step + 1);
    return absl::OkStatus();
  }
  absl::Status barrier() {
    return barrier([] {});
  }

  uint64_t taken() const { return next_; }
  int64_t bytes_prefetched() const { return bytes_prefetched_; }

  // How many collectives this member had entered when it last published.
  uint64_t last_call_sent() const { return last_call_sent_; }

 private:
  [[gnu::noinline]] absl::StatusOr<const StampLine*> keep_polling(int peer, const Slot& theirs, uint64_t expected) {
    const auto is_stamped = [expected](const StampLine& line) {
      return line.stamp.load(std::memory_order_acquire) == expected;
    };
    if (const StampLine* const spare = uses_spares_ ? poll_other_spares(theirs, is_stamped) : nullptr) return spare;
    Endpoint::finish_poll();
    MESHCOMM_RETURN_IF_ERROR(endpoint_.await(peer, [&] { return is_stamped(theirs.head); }));
    return &theirs.head;
  }

  // Takes a stamp's line back from its last readers. They would fetch it again if it were the next that they poll.
  void prepare_to_publish(uint64_t step) const {
    if (!prefetches_stamps_ || (stamped_slots_ >> step % kSlots & 1) == 0) return;
    take_stamp_lines_back(own_slot(step), uses_spares_);
  }

  template <class T>
  absl::Status write(uint64_t step, const T& mine) {
    MESHCOMM_RETURN_IF_ERROR(claim(step));
    static_assert(sizeof(T) <= kBesideStampBytes);
    stamp(step, [&](std::byte* place) { *reinterpret_cast<T*>(place) = mine; });
    return absl::OkStatus();
  }

  [[gnu::noinline]] absl::Status await_readers(uint64_t step) {
    uint64_t slowest = ~uint64_t{0};
    for (int distance = 1; distance < endpoint_.size(); ++distance) {
      const int peer = endpoint_.after(distance);
      uint64_t& consumed = consumed_by_[peer];
      if (consumed + kSlots <= step) {
        MESHCOMM_RETURN_IF_ERROR(endpoint_.await(peer, [&] {
          consumed = endpoint_.port(peer).consumed.load(std::memory_order_acquire);
          return consumed + kSlots > step;
        }));
      }
      slowest = std::min(slowest, consumed);
    }
    claimable_below_ = slowest + kSlots;
    return absl::OkStatus();
  }

  Endpoint& endpoint_;
  std::array<Slot*, kSlots> own_slots_ = {};
  std::atomic<uint64_t>& consumed_ = endpoint_.own_port().consumed;
  const bool uses_spares_ = endpoint_.size() == 2 && gains_from_spare_lines(endpoint_);
  const bool prefetches_stamps_ = uses_spares_ || memory_traits.gains_from_prefetched_stamps;
  uint64_t fingerprint_ = 0;
  uint64_t next_ = 0, call_start_ = 0, claimable_below_ = kSlots, last_call_sent_ = 0;
  std::vector<uint64_t> consumed_by_;  // At least this much, for each peer.
  std::array<int64_t, kSlots> longest_payloads_ = {};
  unsigned stamped_slots_ = 0;  // A bit for each.
  int64_t bytes_prefetched_ = 0;
};

}  // namespace meshcomm::internal::shm
