#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "meshcomm/backends/shm/endpoint.h"
#include "meshcomm/backends/shm/tuning.h"
#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::shm {

// The protocol under every collective. A call takes one or more steps, as all members work out alike, and steps are
// numbered through the group's life. In step s a member may write its own slot s % kSlots, and read the others'.
// The slot's stamp also stands for the trays that it filled.
//
//  - A writer claims the slot, which waits until all peers have consumed step s - kSlots. It fills it and publishes
//    the stamp. It does not wait for its readers.
//  - A reader waits for the stamp that its own fingerprint gives. A member that made a different call never shows
//    that stamp, so no wrong payload is ever read.
//  - Every member consumes every step, in order, whether or not it reads it.
class Steps {
 public:
  explicit Steps(Endpoint& endpoint) : endpoint_(endpoint), consumed_by_(endpoint.size()) {}

  void begin_call(uint64_t fingerprint) {
    fingerprint_ = fingerprint;
    call_start_ = next_;
    endpoint_.enter_collective(fingerprint);
  }

  // Returns the first of the call's next `count` steps.
  uint64_t reserve(int64_t count) { return std::exchange(next_, next_ + count); }

  absl::Status claim(uint64_t step) { return step < claimable_below_ ? absl::OkStatus() : await_readers(step); }

  Slot& own_slot(uint64_t step) const { return endpoint_.own_port().slots[step % kSlots]; }
  Slot& slot(int member, uint64_t step) const { return endpoint_.port(member).slots[step % kSlots]; }

  // Takes a slot's lines back from their last readers while there is time, since the next message is often as long.
  // Only lines that this member has written: the others may be on pages that were never touched, where each prefetch
  // walks the page tables and finds nothing.
  void prepare_to_write(uint64_t step, int64_t bytes) {
    if (bytes <= kBesideStampBytes || bytes > kSmallestChunkBytes) return;
    const int64_t lent = std::min(bytes, slot_uses_[step % kSlots].longest_payload);
    for (int64_t at = 0; at < lent; at += kLine) __builtin_prefetch(own_slot(step).aligned + at, 1);
    bytes_prefetched_ += lent;
  }

  // `payload_bytes` is how much of the slot was filled, if prepare_to_write() is to take that back.
  void publish(uint64_t step, int64_t payload_bytes = 0) {
    own_slot(step).stamp.store(fingerprint_ + step, std::memory_order_release);
    SlotUse& use = slot_uses_[step % kSlots];
    use = {true, std::max(use.longest_payload, payload_bytes)};
    last_call_sent_ = endpoint_.collectives_entered();
    endpoint_.wake_peers();
    prepare_to_publish(step + kSlots / 2);
  }

  absl::Status await(int peer, uint64_t step) {
    const auto is_stamped = [stamp = &slot(peer, step).stamp, expected = fingerprint_ + step] {
      return stamp->load(std::memory_order_acquire) == expected;
    };
    MESHCOMM_RETURN_IF_ERROR(endpoint_.await(peer, is_stamped));
    // It is in this call, so it is done with the earlier ones. Knowing that spares claim() a cache miss.
    consumed_by_[peer] = std::max(consumed_by_[peer], call_start_);
    return absl::OkStatus();
  }

  absl::Status await_all(uint64_t step) {
    for (int distance = 1; distance < endpoint_.size(); ++distance) {
      MESHCOMM_RETURN_IF_ERROR(await(endpoint_.after(distance), step));
    }
    return absl::OkStatus();
  }

  void consume_below(uint64_t step) {
    endpoint_.own_port().consumed.store(step, std::memory_order_release);
    endpoint_.wake_peers();
  }

  // One step in which every member writes a `T` and then reads everyone's.
  template <class T, class Read>
  absl::Status exchange(const T& mine, Read read) {
    const uint64_t step = reserve(1);
    MESHCOMM_RETURN_IF_ERROR(write(step, mine));
    MESHCOMM_RETURN_IF_ERROR(await_all(step));
    for (int member = 0; member < endpoint_.size(); ++member) {
      if (member != endpoint_.rank()) read(member, *reinterpret_cast<const T*>(slot(member, step).payload(sizeof(T))));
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
    MESHCOMM_RETURN_IF_ERROR(write(step, std::byte{}));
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
  struct SlotUse {
    bool was_stamped = false;
    int64_t longest_payload = 0;
  };

  // Takes a stamp's line back from its last readers. They would fetch it again if it were the next that they poll.
  void prepare_to_publish(uint64_t step) const {
    if (memory_traits.gains_from_prefetched_stamps && slot_uses_[step % kSlots].was_stamped)
      __builtin_prefetch(&own_slot(step).stamp, 1);
  }

  template <class T>
  absl::Status write(uint64_t step, const T& mine) {
    MESHCOMM_RETURN_IF_ERROR(claim(step));
    *reinterpret_cast<T*>(own_slot(step).payload(sizeof(T))) = mine;
    publish(step);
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
  uint64_t fingerprint_ = 0;
  uint64_t next_ = 0, call_start_ = 0, claimable_below_ = kSlots, last_call_sent_ = 0;
  std::vector<uint64_t> consumed_by_;  // At least this much, for each peer.
  std::array<SlotUse, kSlots> slot_uses_;
  int64_t bytes_prefetched_ = 0;
};

}  // namespace meshcomm::internal::shm
