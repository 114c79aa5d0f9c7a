#pragma once

#include <algorithm>
#include <vector>

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/backends/shm/poll_delay.h"
#include "meshcomm/backends/shm/steps.h"
#include "meshcomm/backends/shm/trays.h"

namespace meshcomm::internal::shm {

// Collectives of even pieces so small that their time goes in instructions and not in bytes. Each is one step, in which
// a member that only writes waits for nobody. The code is compiled once for each kind, so it has few branches.
class InlineCollectives {
 public:
  InlineCollectives(Endpoint& endpoint, Steps& steps, Mover& mover, Trays& trays, PollDelay& delay)
      : endpoint_(endpoint), steps_(steps), mover_(mover), trays_(trays), delay_(delay), inputs_(endpoint.size()) {}

  bool can_run(const FlatOp& op, int64_t bytes) const {
    if (!op.in_counts.empty() || !op.out_counts.empty()) return false;
    if (bytes <= kInlineUpToBytes) return bytes * endpoint_.size() <= kOnePhaseUpToBytes;
    // This is the very step that TradedCollectives would take, so a member with gaps may go there alone.
    return endpoint_.size() == 2 && !has_root(op.kind) && bytes < kMappedFromBytes && !op.in_spacing.has_gaps() &&
           !op.out_spacing.has_gaps();
  }

  absl::Status run(const FlatOp& op, int64_t bytes) {
    switch (op.kind) {
      case OpKind::broadcast:
        return run<OpKind::broadcast>(op, bytes);
      case OpKind::all_reduce:
        return run<OpKind::all_reduce>(op, bytes);
      case OpKind::reduce:
        return run<OpKind::reduce>(op, bytes);
      case OpKind::all_gather:
        return run<OpKind::all_gather>(op, bytes);
      case OpKind::reduce_scatter:
        return run<OpKind::reduce_scatter>(op, bytes);
      case OpKind::all_to_all:
        return run<OpKind::all_to_all>(op, bytes);
      case OpKind::gather:
        return run<OpKind::gather>(op, bytes);
      case OpKind::scatter:
        return run<OpKind::scatter>(op, bytes);
      default:
        return barrier();
    }
  }

 private:
  [[gnu::noinline]] absl::Status barrier() { return steps_.barrier(); }

  // A kernel that converts its elements takes so many instructions a line that it would fetch them almost one by one.
  static void prefetch_input(const std::byte* piece, int64_t bytes) {
    if (bytes <= kLine) return;
    for (int64_t at = 0; at < std::min(bytes, kPrefetchedInputBytes); at += kLine) __builtin_prefetch(piece + at);
  }

  template <OpKind kKind>
  absl::Status run(const FlatOp& op, int64_t bytes) {
    return endpoint_.size() == 2 ? run<kKind, 2>(op, bytes) : run<kKind, 0>(op, bytes);
  }

  // A pair, the commonest group, needs no loops. `kSize` is 0 for any other.
  template <OpKind kKind, int kSize>
  [[gnu::flatten, gnu::noinline]] absl::Status run(const FlatOp& op, int64_t bytes) {
    constexpr bool kFromRoot = kKind == OpKind::broadcast || kKind == OpKind::scatter;
    constexpr bool kToRoot = kKind == OpKind::reduce || kKind == OpKind::gather;
    // `in` has a piece for each member, and the slot holds all but the writer's own.
    constexpr bool kDeals = kKind == OpKind::scatter || kKind == OpKind::reduce_scatter || kKind == OpKind::all_to_all;
    const int rank = endpoint_.rank();
    const int size = kSize > 0 ? kSize : endpoint_.size();
    const int root = op.peer.value();
    const int64_t slot_bytes = kDeals ? bytes * (size - 1) : bytes;
    const std::byte* const own = kDeals && op.in != nullptr ? op.in + rank * bytes : op.in;
    const bool trades = kSize == 2 && !has_root(kKind) && slot_bytes > kBesideStampBytes;
    const bool may_delay = kSize == 2 && bytes <= kInlineUpToBytes;
    const uint64_t step = steps_.reserve(1);

    if (kFromRoot ? rank == root : !kToRoot || rank != root) {
      MESHCOMM_RETURN_IF_ERROR(steps_.claim(step));
      std::byte* const slot = trades ? trays_.own(0, rank ^ 1) : steps_.own_slot(step).payload(slot_bytes);
      mover_.copy(slot, op.in, kDeals ? rank * bytes : bytes);
      if (kDeals) mover_.copy(slot + rank * bytes, own + bytes, slot_bytes - rank * bytes);
      steps_.publish(step, trades ? 0 : slot_bytes);
    }
    if (!trades) steps_.prepare_to_write(step + 1, slot_bytes);
    if (is_reduction(kKind)) mover_.prepare_to_reduce(op);

    const int senders = kFromRoot ? 1 : kToRoot && rank != root ? 0 : size;
    for (int distance = 0; distance < senders; ++distance) {
      const int sender = kFromRoot ? root : kSize == 2 ? rank ^ distance : endpoint_.after(distance);
      const std::byte* piece = own;
      if (kFromRoot ? sender != rank : distance > 0) {
        piece = steps_.slot(sender, step).payload(slot_bytes) + (kDeals ? place_of(rank, sender) * bytes : 0);
        if (trades) piece = trays_.theirs(0, sender);
        if (may_delay) delay_.before_polling();
        MESHCOMM_RETURN_IF_ERROR(steps_.await(sender, step));
        if (is_reduction(kKind)) prefetch_input(piece, bytes);
      }
      if constexpr (is_reduction(kKind)) {
        inputs_[sender] = piece;
      } else {
        mover_.copy(op.out + (kFromRoot ? 0 : sender * bytes), piece, bytes);
      }
    }
    if (is_reduction(kKind) && senders > 0) mover_.reduce_few(inputs_, {&op.out, 1}, op.count);
    if (trades) trays_.note_traded(0);
    steps_.consume_below(step + 1);
    if (may_delay) delay_.note_call();
    return absl::OkStatus();
  }

  Endpoint& endpoint_;
  Steps& steps_;
  Mover& mover_;
  Trays& trays_;
  PollDelay& delay_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace meshcomm::internal::shm
