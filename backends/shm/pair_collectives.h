#pragma once

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/backends/shm/steps.h"
#include "meshcomm/backends/shm/trays.h"
#include "meshcomm/core/prefetch.h"

namespace meshcomm::internal::shm {

// What InlineCollectives does, for two members. A pair is the commonest group, and needs no loops.
class PairCollectives {
 public:
  PairCollectives(Endpoint& endpoint, Steps& steps, Mover& mover, Trays& trays, ShortCallDistance& distance)
      : rank_(endpoint.rank()), steps_(steps), mover_(mover), trays_(trays), distance_(distance) {}

  static bool can_run(const FlatOp& op, int64_t bytes) {
    if (!op.in_counts.empty() || !op.out_counts.empty()) return false;
    if (bytes <= kInlineUpToBytes) return true;
    if (takes_two_phases(op, bytes, 2)) return false;
    // Only an all_to_all has gaps. A member with some may go to TradedCollectives alone, which takes this very step.
    return bytes < kMappedFromBytes && !op.in_spacing.has_gaps() && !op.out_spacing.has_gaps();
  }

  template <OpKind kKind>
  absl::Status run(const FlatOp& op, int64_t bytes) {
    return bytes <= kBesideStampBytes ? run<kKind, true>(op, bytes) : run<kKind, false>(op, bytes);
  }

 private:
  template <OpKind kKind, bool kBesideStamp>
  absl::Status run(const FlatOp& op, int64_t bytes) {
    constexpr bool kFromRoot = is_from_root(kKind);
    constexpr bool kDeals = deals_pieces(kKind);
    constexpr bool kTrades = !kBesideStamp && !has_root(kKind);
    Steps& steps = steps_;
    Mover& mover = mover_;
    const int rank = rank_, peer = rank ^ 1;
    const std::byte* const in = op.in;
    std::byte* const out = op.out;
    const bool is_root = rank == op.peer.value();
    const bool writes = !has_root(kKind) || is_root == kFromRoot;
    const bool reads = !has_root(kKind) || !writes;
    const bool is_far = !kBesideStamp && !kTrades && distance_.note_call(bytes);
    const auto copy = [&](std::byte* to, const std::byte* from, bool streaming = false) {
      if (kBesideStamp) return mover.copy_few(to, from, bytes);
      const bool may_loop = !kTrades || (is_reduction(kKind) && memory_traits.gains_from_looped_trays);
      if (!may_loop) return mover.copy(to, from, bytes);  // On other trays a loop is up to a fifth slower.
      mover.relay({to}, {from}, bytes, streaming);
    };
    const auto piece_for = [&](int member) { return kDeals ? in + member * bytes : in; };
    const auto piece_from = [&](int member) { return kFromRoot ? out : out + member * bytes; };
    const uint64_t step = steps.reserve(1);

    if (writes) {
      MESHCOMM_RETURN_IF_ERROR(steps.claim(step));
      if constexpr (kBesideStamp) {
        mover.with_few(piece_for(peer), bytes, [&](auto write) { steps.stamp(step, write); });
      } else {
        std::byte* const payload = kTrades ? trays_.own(0, peer) : steps.own_slot(step).aligned;
        copy(payload, piece_for(peer), is_far);
        steps.publish(step, kTrades ? 0 : bytes);
        if (!is_far) mover.hand_over(payload, bytes, kTrades);
      }
    }
    if (!kBesideStamp && !kTrades && !is_far) steps.prepare_to_write(step + 1, bytes);
    if constexpr (is_reduction(kKind)) {
      mover.prepare_to_reduce(op);
    } else if (kKind != OpKind::broadcast && (is_root || !has_root(kKind))) {
      copy(piece_from(rank), piece_for(rank));
    }

    if (reads) {
      const StampLine* line = nullptr;
      MESHCOMM_RETURN_IF_ERROR(steps.await(peer, step, line));
      const std::byte* const theirs = kBesideStamp ? line->beside_stamp
                                      : kTrades    ? trays_.theirs(0, peer)
                                                   : steps.slot(peer, step).aligned;
      if constexpr (is_reduction(kKind)) {
        if (!kBesideStamp) prefetch_start(theirs, bytes);
        const std::byte* inputs[2];
        inputs[rank] = piece_for(rank);
        inputs[peer] = theirs;
        mover.reduce_few(inputs, {&op.out, 1}, op.count);
      } else {
        copy(piece_from(peer), theirs);
      }
      if (!kBesideStamp && !kTrades && dirties_after_reading(bytes, is_far)) {
        mover.dirty(steps.slot(peer, step).aligned, bytes);
      }
    }
    if (kTrades) trays_.note_traded(0);
    steps.consume_below(step + 1);
    return absl::OkStatus();
  }

  const int rank_;
  Steps& steps_;
  Mover& mover_;
  Trays& trays_;
  ShortCallDistance& distance_;
};

}  // namespace meshcomm::internal::shm
