#pragma once

#include <vector>

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/backends/shm/steps.h"
#include "meshcomm/core/prefetch.h"

namespace meshcomm::internal::shm {

// Collectives of even pieces so small that their time goes in instructions and not in bytes. Each is one step, in which
// a member that only writes waits for nobody. The code is compiled once for each kind, so it has few branches.
class InlineCollectives {
 public:
  InlineCollectives(Endpoint& endpoint, Steps& steps, Mover& mover)
      : endpoint_(endpoint), steps_(steps), mover_(mover), inputs_(endpoint.size()) {}

  bool can_run(const FlatOp& op, int64_t bytes) const {
    return op.in_counts.empty() && op.out_counts.empty() && bytes <= kInlineUpToBytes &&
           bytes * endpoint_.size() <= kOnePhaseUpToBytes;
  }

  template <OpKind kKind>
  absl::Status run(const FlatOp& op, int64_t bytes) {
    constexpr bool kFromRoot = is_from_root(kKind);
    constexpr bool kToRoot = has_root(kKind) && !kFromRoot;
    constexpr bool kDeals = deals_pieces(kKind);  // Then the slot holds all pieces but the writer's own.
    const int rank = endpoint_.rank();
    const int size = endpoint_.size();
    const int root = op.peer.value();
    const int64_t slot_bytes = kDeals ? bytes * (size - 1) : bytes;
    const std::byte* const own = kDeals && op.in != nullptr ? op.in + rank * bytes : op.in;
    const uint64_t step = steps_.reserve(1);

    if (kFromRoot ? rank == root : !kToRoot || rank != root) {
      MESHCOMM_RETURN_IF_ERROR(steps_.claim(step));
      std::byte* const slot = steps_.own_slot(step).payload(slot_bytes);
      mover_.copy(slot, op.in, kDeals ? rank * bytes : bytes);
      if (kDeals) mover_.copy(slot + rank * bytes, own + bytes, slot_bytes - rank * bytes);
      steps_.publish(step, slot_bytes);
    }
    steps_.prepare_to_write(step + 1, slot_bytes);
    if (is_reduction(kKind)) mover_.prepare_to_reduce(op);

    const int senders = kFromRoot ? 1 : kToRoot && rank != root ? 0 : size;
    for (int distance = 0; distance < senders; ++distance) {
      const int sender = kFromRoot ? root : endpoint_.after(distance);
      const std::byte* piece = own;
      if (kFromRoot ? sender != rank : distance > 0) {
        piece = steps_.slot(sender, step).payload(slot_bytes) + (kDeals ? place_of(rank, sender) * bytes : 0);
        MESHCOMM_RETURN_IF_ERROR(steps_.await(sender, step));
        if (is_reduction(kKind)) prefetch_start(piece, bytes);
      }
      if constexpr (is_reduction(kKind)) {
        inputs_[sender] = piece;
      } else {
        mover_.copy(op.out + (kFromRoot ? 0 : sender * bytes), piece, bytes);
      }
    }
    if (is_reduction(kKind) && senders > 0) mover_.reduce_few(inputs_, {&op.out, 1}, op.count);
    steps_.consume_below(step + 1);
    return absl::OkStatus();
  }

 private:
  Endpoint& endpoint_;
  Steps& steps_;
  Mover& mover_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace meshcomm::internal::shm
