#include "meshcomm/backends/shm/traded_collectives.h"

#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal::shm {
namespace {

// Between far cores, chunks that come from memory and go there are a little quicker through it than on a tray's lines.
bool bypasses_caches(const Collective& call) { return call.far && call.streaming; }

// Between near cores, converting half of a 16-bit buffer takes longer than the step that brings it back reduced.
bool asks_for_halves(const Collective& call) {
  return memory_traits.gains_from_halved_conversions && !call.far && converts_elements(call.op->dtype, call.op->reduce);
}

}  // namespace

bool TradedCollectives::can_run(const Collective& call) const {
  const bool is_pair = endpoint_.size() == 2;
  switch (call.op->kind) {
    case OpKind::all_to_all:
    case OpKind::reduce_scatter:
      return true;
    case OpKind::all_gather:  // Among more, one slot serves all the readers.
      return is_pair;
    case OpKind::all_reduce:
      return is_pair || takes_two_phases(*call.op, call.own_bytes, endpoint_.size());
    case OpKind::reduce:
      return !is_pair && takes_two_phases(*call.op, call.own_bytes, endpoint_.size());
    default:
      return false;
  }
}

absl::Status TradedCollectives::run(const Collective& call) {
  switch (call.op->kind) {
    case OpKind::all_to_all:
      return all_to_all(call);
    case OpKind::reduce_scatter:
      return reduce_scatter(call);
    case OpKind::all_gather:
      return all_gather_in_pair(call);
    default:
      return takes_two_phases(*call.op, call.own_bytes, endpoint_.size()) ? reduce_in_two_phases(call)
                                                                          : all_reduce_in_pair(call);
  }
}

// Calls fill(at, tray) and take(at, tray, step) for the chunk at each offset. Filling stays a step ahead, so that the
// peers' chunks are usually there when they are wanted. take() must await every peer's step.
template <class Fill, class Take>
absl::Status TradedCollectives::trade(int64_t bytes, Fill fill, Take take) {
  const int64_t chunks = std::max<int64_t>(ceil_div(bytes, trays_.bytes()), 1);
  const uint64_t first = steps_.reserve(chunks);
  for (int64_t index = 0; index <= chunks; ++index) {
    if (index < chunks) {
      MESHCOMM_RETURN_IF_ERROR(steps_.claim(first + index));
      fill(index * trays_.bytes(), index % 2);
      steps_.publish(first + index);
    }
    if (index == 0) continue;
    const int64_t taken = index - 1;
    MESHCOMM_RETURN_IF_ERROR(take(taken * trays_.bytes(), taken % 2, first + taken));
    trays_.note_traded(taken % 2);
    steps_.consume_below(first + index);
  }
  return absl::OkStatus();
}

// Whether the tray that brings `peer`'s chunk at `at` is refilled while it is emptied, with the next chunk that it will
// carry. The peer cannot tell. It pays when both chunks are in memory, or where the processor gains from joined copies.
bool TradedCollectives::refills(const Collective& call, int peer, int64_t at) const {
  const FlatOp& op = *call.op;
  if (!(call.streaming || joins_copies(trays_.bytes())) || at < 0 || is_reduction(op.kind)) return false;
  const int64_t sent = op.kind == OpKind::all_gather ? call.own_bytes : call.in.bytes(peer);
  return at + trays_.bytes() <= call.out.bytes(peer) && at + turn_bytes() + trays_.bytes() <= sent &&
         !op.in_spacing.has_gaps() && !op.out_spacing.has_gaps();
}

void TradedCollectives::deal(const Collective& call, int64_t at, int tray) {
  for (int distance = 1; distance < endpoint_.size(); ++distance) {
    const int peer = endpoint_.after(distance);
    const int64_t bytes = chunk_at(at, trays_.bytes(), call.in.bytes(peer));
    if (bytes == 0 || refills(call, peer, at - turn_bytes())) continue;
    mover_.fill(trays_.own(tray, peer), call.in.place(call.op->in, call.op->in_spacing, peer, at), bytes,
                bypasses_caches(call));
  }
}

void TradedCollectives::gather_inputs(const std::byte* own, int tray) {
  for (int member = 0; member < endpoint_.size(); ++member) {
    inputs_[member] = member == endpoint_.rank() ? own : trays_.theirs(tray, member);
  }
}

absl::Status TradedCollectives::all_to_all(const Collective& call) {
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  return trade(
      call.largest, [&](int64_t at, int tray) { deal(call, at, tray); },
      [&](int64_t at, int tray, uint64_t step) {
        const auto place = [&](int member) { return call.out.place(op.out, op.out_spacing, member, at); };
        const auto bytes = [&](int member) { return chunk_at(at, trays_.bytes(), call.out.bytes(member)); };
        // Along with a refill, the own chunk moves while the tray's lines are on their way.
        const bool keeps_in_refill = bytes(rank) == trays_.bytes() && refills(call, endpoint_.after(1), at);
        if (bytes(rank) > 0 && !keeps_in_refill)
          mover_.relay(place(rank), call.in.place(op.in, op.in_spacing, rank, at), bytes(rank), call.streaming);
        for (int distance = 1; distance < endpoint_.size(); ++distance) {
          const int peer = endpoint_.after(distance);
          MESHCOMM_RETURN_IF_ERROR(steps_.await(peer, step));
          if (refills(call, peer, at)) {
            Refill refill{op.out + call.out.offset(peer) + at, trays_.theirs(tray, peer),
                          op.in + call.in.offset(peer) + at + turn_bytes()};
            if (keeps_in_refill && distance == 1) {
              refill.kept = op.out + call.out.offset(rank) + at;
              refill.kept_from = op.in + call.in.offset(rank) + at;
            }
            mover_.empty_and_refill(refill, bytes(peer), call.streaming);
          } else if (bytes(peer) > 0) {
            mover_.relay(place(peer), {trays_.theirs(tray, peer)}, bytes(peer), call.streaming);
          }
        }
        return absl::OkStatus();
      });
}

absl::Status TradedCollectives::reduce_scatter(const Collective& call) {
  const FlatOp& op = *call.op;
  return trade(
      call.largest, [&](int64_t at, int tray) { deal(call, at, tray); },
      [&](int64_t at, int tray, uint64_t step) {
        MESHCOMM_RETURN_IF_ERROR(steps_.await_all(step));
        if (at >= call.own_bytes) return absl::OkStatus();
        const std::byte* const own = op.in + call.in.offset(endpoint_.rank());
        gather_inputs(own + at, tray);
        mover_.reduce(inputs_, {{op.out + at, call.streaming && op.out != own}},
                      chunk_at(at, trays_.bytes(), call.own_bytes));
        return absl::OkStatus();
      });
}

absl::Status TradedCollectives::all_gather_in_pair(const Collective& call) {
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  const int peer = endpoint_.after(1);
  const auto place = [&](int member, int64_t at) { return op.out + call.out.offset(member) + at; };
  const auto bytes = [&](int member, int64_t at) { return chunk_at(at, trays_.bytes(), call.out.bytes(member)); };
  // Then the writes of the own piece overlap with fetching it. Otherwise they fill the wait for the peer.
  const bool keeps_early = call.streaming || joins_copies(call.own_bytes);
  return trade(
      call.largest,
      [&](int64_t at, int tray) {
        if (at >= call.own_bytes || refills(call, peer, at - turn_bytes())) return;
        if (!keeps_early) return mover_.copy(trays_.own(tray, peer), op.in + at, bytes(rank, at));
        mover_.copy_to_each(
            {{trays_.own(tray, peer), bypasses_caches(call)}, {place(rank, at), call.streams_own_piece()}}, op.in + at,
            bytes(rank, at));
      },
      [&](int64_t at, int tray, uint64_t step) {
        if (at < call.own_bytes && !keeps_early) mover_.copy(place(rank, at), op.in + at, bytes(rank, at));
        MESHCOMM_RETURN_IF_ERROR(steps_.await(peer, step));
        if (refills(call, peer, at)) {
          const int64_t next = at + turn_bytes();
          std::byte* const kept = place(rank, 0) == op.in ? nullptr : place(rank, next);
          Refill refill{place(peer, at), trays_.theirs(tray, peer), op.in + next, kept};
          refill.caches_kept = call.caches_own_piece;
          mover_.empty_and_refill(refill, bytes(peer, at), call.streaming);
        } else if (bytes(peer, at) > 0) {
          mover_.relay({place(peer, at)}, {trays_.theirs(tray, peer)}, bytes(peer, at), call.streaming);
        }
        return absl::OkStatus();
      });
}

// Both reduce all of it, unless either asks for halves beside its stamp. Then each reduces one, and gives the tray back
// with the result. A byte has one place on the tray either way, so neither waits for the other's wish before dealing.
absl::Status TradedCollectives::all_reduce_in_pair(const Collective& call) {
  static_assert(kOnePhaseUpToBytes <= kSlotBytes, "It has one tray");
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  const int peer = endpoint_.after(1);
  const int64_t cut = call.own_bytes / 2 / kStrandTurnBytes * kStrandTurnBytes;
  const Part whole{0, call.own_bytes}, halves[] = {{0, cut}, {cut, call.own_bytes - cut}};
  std::byte* const lent = trays_.own(0, peer);
  std::byte* const borrowed = trays_.theirs(0, peer);

  const bool asks = asks_for_halves(call);
  const uint64_t step = steps_.reserve(1);
  MESHCOMM_RETURN_IF_ERROR(steps_.claim(step));
  if (asks) {
    mover_.relay({lent + halves[peer].at}, {op.in + halves[peer].at}, halves[peer].bytes, false);
  } else {
    mover_.copy(lent, op.in, whole.bytes);  // It may lie in the nearest cache, where memcpy is quickest.
  }
  steps_.stamp(step, [asks](std::byte* wish) { *wish = std::byte{asks}; });
  const StampLine* line = nullptr;
  MESHCOMM_RETURN_IF_ERROR(steps_.await(peer, step, line));
  const bool is_halved = asks || line->beside_stamp[0] != std::byte{0};

  const Part own = is_halved ? halves[rank] : whole;
  inputs_[rank] = op.in + own.at;
  inputs_[peer] = borrowed + own.at;
  const CopyTarget targets[] = {{op.out + own.at, false}, {borrowed + own.at, false}};
  mover_.reduce(inputs_, {targets, is_halved ? 2U : 1U}, own.bytes);
  if (!is_halved) {
    trays_.note_traded(0);
    steps_.consume_below(step + 1);
    return absl::OkStatus();
  }
  MESHCOMM_RETURN_IF_ERROR(steps_.barrier());
  mover_.relay({op.out + halves[peer].at}, {lent + halves[peer].at}, halves[peer].bytes, false);
  return absl::OkStatus();
}

// The buffer goes in rounds of one chunk for each member. A round has two steps: in the first the members deal out
// their inputs, and in the second each gives the trays back with the chunk that it reduced. Three rounds are under way
// at a time.
absl::Status TradedCollectives::reduce_in_two_phases(const Collective& call) {
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  const int size = endpoint_.size();
  const int64_t share = round_up(ceil_div(call.own_bytes, size), kLine);
  const int64_t chunk = std::min(share, trays_.bytes());
  const int64_t rounds = ceil_div(share, chunk);
  const uint64_t first = steps_.reserve(2 * rounds);
  // In place, dealing has just brought the output into the cache.
  const bool streams_out = call.streaming && op.out != op.in;
  const auto needs_result = [&](int member) { return op.kind == OpKind::all_reduce || member == call.root; };
  const auto start_of = [&](int64_t round, int member) {
    return std::min((round * size + member) * chunk, call.own_bytes);
  };
  const auto bytes_at = [&](int64_t at) { return chunk_at(at, chunk, call.own_bytes); };

  // Whether collecting a round from `peer` also deals out the next round that the tray will carry.
  const auto deals_early = [&](int64_t round, int peer) {
    return memory_traits.gains_from_early_deals && chunk >= kStrandsFromBytes && round >= 0 && needs_result(rank) &&
           bytes_at(start_of(round + kTrays, peer)) == chunk;
  };

  const auto deal_out = [&](int64_t round, uint64_t step) {
    MESHCOMM_RETURN_IF_ERROR(steps_.claim(step));
    for (int distance = 1; distance < size; ++distance) {
      const int peer = endpoint_.after(distance);
      const int64_t at = start_of(round, peer);
      if (!deals_early(round - kTrays, peer))
        mover_.fill(trays_.own(round % kTrays, peer), {op.in + at}, bytes_at(at), false);
    }
    steps_.publish(step);
    return absl::OkStatus();
  };
  const auto reduce = [&](int64_t round, uint64_t step) {
    const int64_t at = start_of(round, rank);
    gather_inputs(op.in + at, round % kTrays);
    targets_.clear();
    for (int member = 0; member < size; ++member) {
      if (!needs_result(member)) continue;
      targets_.push_back(member == rank ? CopyTarget{op.out + at, streams_out}
                                        : CopyTarget{trays_.theirs(round % kTrays, member), false});
    }
    MESHCOMM_RETURN_IF_ERROR(steps_.await_all(step));
    MESHCOMM_RETURN_IF_ERROR(steps_.claim(step + 1));
    mover_.reduce(inputs_, targets_, bytes_at(at));
    steps_.publish(step + 1);
    return absl::OkStatus();
  };
  const auto collect = [&](int64_t round, uint64_t step) {
    for (int distance = 1; distance < size; ++distance) {
      const int peer = endpoint_.after(distance);
      MESHCOMM_RETURN_IF_ERROR(steps_.await(peer, step + 1));
      const int64_t at = start_of(round, peer);
      std::byte* const tray = trays_.own(round % kTrays, peer);
      if (deals_early(round, peer)) {
        mover_.empty_and_refill({op.out + at, tray, op.in + start_of(round + kTrays, peer)}, chunk, streams_out);
      } else if (needs_result(rank)) {
        mover_.relay({op.out + at}, {tray}, bytes_at(at), streams_out);
      }
    }
    steps_.consume_below(step + 2);
    return absl::OkStatus();
  };

  for (int64_t round = 0; round < rounds + 2; ++round) {
    const uint64_t step = first + 2 * round;
    if (round < rounds) MESHCOMM_RETURN_IF_ERROR(deal_out(round, step));
    if (round >= 1 && round <= rounds) MESHCOMM_RETURN_IF_ERROR(reduce(round - 1, step - 2));
    if (round >= 2) MESHCOMM_RETURN_IF_ERROR(collect(round - 2, step - 4));
  }
  return absl::OkStatus();
}

}  // namespace meshcomm::internal::shm
