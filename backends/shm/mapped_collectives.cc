#include "meshcomm/backends/shm/mapped_collectives.h"

#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal::shm {
namespace {

// Otherwise an all-gather's own piece is written along with the peers' copies, so that it is fetched only once.
bool gathers_own_piece_last(const Collective& call) {
  return !call.streaming && call.own_bytes < fetched_twice_below_bytes();
}

}  // namespace

// A buffer that is absent or empty stands in nobody's way.
MappedCollectives::Buffers MappedCollectives::own_buffers(const FlatOp& op) const {
  return {op.in == nullptr ? 0 : endpoint_.offset_of(op.in), op.out == nullptr ? 0 : endpoint_.offset_of(op.out),
          op.out_spacing};
}

const std::byte* MappedCollectives::in_of(int member, const FlatOp& op) const {
  return member == endpoint_.rank() ? op.in : endpoint_.address(member, shown_[member].in);
}

std::byte* MappedCollectives::out_of(int member, const FlatOp& op) const {
  return member == endpoint_.rank() ? op.out : endpoint_.address(member, shown_[member].out);
}

absl::Status MappedCollectives::show_buffers(const Collective& call, bool hides, bool must_meet) {
  shown_[endpoint_.rank()] = hides ? Buffers{kUnmapped, kUnmapped, {}} : own_buffers(*call.op);
  if (!must_meet && !is_reachable(shown_[endpoint_.rank()], call.op->kind))
    return steps_.announce(shown_[endpoint_.rank()]);
  return steps_.exchange(shown_[endpoint_.rank()], [&](int member, Buffers buffers) { shown_[member] = buffers; });
}

absl::Status MappedCollectives::show_buffers_and_counts(Collective& call) {
  struct Offer {
    int64_t target, count, largest;  // Where the reader's piece goes, its elements, and the writer's largest piece.
  };
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  const auto offers = [&](int member, uint64_t step) {
    return reinterpret_cast<Offer*>(steps_.slot(member, step).aligned);
  };
  shown_[rank] = own_buffers(op);

  const uint64_t step = steps_.reserve(1);
  MESHCOMM_RETURN_IF_ERROR(steps_.claim(step));
  for (int member = 0; member < endpoint_.size(); ++member) {
    const int64_t target = shown_[rank].out == kUnmapped ? kUnmapped : shown_[rank].out + call.out.offset(member);
    offers(rank, step)[member] = {target, op.out_counts[member], call.largest};
  }
  steps_.publish(step);
  MESHCOMM_RETURN_IF_ERROR(steps_.await_all(step));
  for (int member = 0; member < endpoint_.size(); ++member) {
    const Offer offer = offers(member, step)[rank];
    if (offer.count != op.in_counts[member]) {
      return endpoint_.monitor().report_unequal_counts(GroupRank(member), op.in_counts[member], offer.count);
    }
    shown_[member] = {0, offer.target};
    call.largest = std::max(call.largest, offer.largest);
  }
  steps_.consume_below(step + 1);
  return absl::OkStatus();
}

bool MappedCollectives::is_reachable(Buffers buffers, OpKind kind) {
  const bool pulls = kind == OpKind::scatter || is_reduction(kind);
  const bool pushes = kind != OpKind::scatter && kind != OpKind::reduce_scatter;
  return (!pulls || buffers.in != kUnmapped) && (!pushes || buffers.out != kUnmapped);
}

bool MappedCollectives::can_run(const Collective& call) const {
  return std::all_of(shown_.begin(), shown_.end(),
                     [&](Buffers buffers) { return is_reachable(buffers, call.op->kind); });
}

absl::Status MappedCollectives::run(const Collective& call) {
  work_with_peers(call);
  MESHCOMM_RETURN_IF_ERROR(steps_.barrier([&] { keep_own_piece(call); }));
  for (int distance = 1; distance < endpoint_.size(); ++distance) {
    MESHCOMM_RETURN_IF_ERROR(endpoint_.check_still_valid(endpoint_.after(distance)));
  }
  return absl::OkStatus();
}

void MappedCollectives::work_with_peers(const Collective& call) {
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  const int size = endpoint_.size();
  // This member's share of a buffer that is not made of pieces.
  const int64_t share = round_up(ceil_div(call.own_bytes, size), kApart);
  const int64_t share_at = std::min(rank * share, call.own_bytes);
  const int64_t share_bytes = std::min(share, call.own_bytes - share_at);

  targets_.clear();
  // A reduction has just fetched the lines that it writes in place.
  const auto aim_at = [&](int member, int64_t at) {
    const bool in_place = is_reduction(op.kind) && shown_[member].in == shown_[member].out;
    targets_.push_back({out_of(member, op) + at, call.streaming && !in_place});
  };
  const auto aim_at_peers = [&](int64_t at) {
    for (int distance = 1; distance < size; ++distance) aim_at(endpoint_.after(distance), at);
  };
  const auto aim_at_all = [&](int64_t at) {
    aim_at(rank, at);
    aim_at_peers(at);
  };
  switch (op.kind) {
    case OpKind::broadcast:
      aim_at_all(share_at);
      return mover_.copy_to_each(targets_, in_of(call.root, op) + share_at, share_bytes);
    case OpKind::all_gather:
      if (!gathers_own_piece_last(call)) targets_.push_back({op.out + call.out.offset(rank), call.streams_own_piece()});
      aim_at_peers(call.out.offset(rank));
      return mover_.copy_to_each(targets_, op.in, call.own_bytes);
    case OpKind::gather:
      if (rank == call.root) return;
      return mover_.relay({out_of(call.root, op) + call.out.offset(rank)}, {op.in}, call.own_bytes, call.streaming);
    case OpKind::scatter:
      if (rank == call.root) return;
      return mover_.relay({op.out}, {in_of(call.root, op) + call.in.offset(rank)}, call.own_bytes, call.streaming);
    case OpKind::all_to_all:
      for (int distance = 1; distance < size; ++distance) {
        const int member = endpoint_.after(distance);
        // An uneven call has shown the piece itself.
        const int piece = op.out_counts.empty() ? rank : 0;
        mover_.relay(call.out.place(endpoint_.address(member, shown_[member].out), shown_[member].out_spacing, piece),
                     call.in.place(op.in, op.in_spacing, member), call.in.bytes(member), call.streaming);
      }
      return;
    case OpKind::all_reduce:
      aim_at_all(share_at);
      return reduce_to_targets(op, share_at, share_bytes);
    case OpKind::reduce:
      aim_at(call.root, share_at);
      return reduce_to_targets(op, share_at, share_bytes);
    default:
      targets_.push_back({op.out, call.streaming && op.out != op.in + call.in.offset(rank)});
      return reduce_to_targets(op, call.in.offset(rank), call.own_bytes);
  }
}

void MappedCollectives::keep_own_piece(const Collective& call) {
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  if (op.kind == OpKind::all_to_all) {
    mover_.relay(call.out.place(op.out, op.out_spacing, rank), call.in.place(op.in, op.in_spacing, rank),
                 call.in.bytes(rank), call.streaming);
  } else if (op.kind == OpKind::all_gather && gathers_own_piece_last(call)) {
    mover_.copy(op.out + call.out.offset(rank), op.in, call.own_bytes);
  } else if (op.kind == OpKind::gather && rank == call.root) {
    mover_.relay({op.out + call.out.offset(rank)}, {op.in}, call.own_bytes, call.streaming);
  } else if (op.kind == OpKind::scatter && rank == call.root) {
    mover_.relay({op.out}, {op.in + call.in.offset(rank)}, call.own_bytes, call.streaming);
  }
}

void MappedCollectives::reduce_to_targets(const FlatOp& op, int64_t at, int64_t bytes) {
  inputs_.clear();
  for (int member = 0; member < endpoint_.size(); ++member) inputs_.push_back(in_of(member, op) + at);
  mover_.reduce(inputs_, targets_, bytes);
}

}  // namespace meshcomm::internal::shm
