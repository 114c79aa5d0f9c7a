#include "meshcomm/backends/shm/piped_collectives.h"

#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal::shm {
namespace {

// The length of the chunk that starts `at` bytes into a piece; 0 past its end.
int64_t chunk_at(int64_t at, int64_t chunk, int64_t piece_bytes) {
  return std::clamp<int64_t>(piece_bytes - at, 0, chunk);
}

bool takes_one_phase(const Collective& call, int members) {
  if (members == 2) return call.op->kind == OpKind::reduce || call.own_bytes < kPairInTwoPhasesFromBytes;
  return call.own_bytes * members <= kOnePhaseUpToBytes;
}

}  // namespace

PipedCollectives::Cut PipedCollectives::cut(int64_t bytes, int chunks_in_slot, int chunks) {
  int64_t chunk = chunk_bytes(bytes, chunks);
  if (chunk * chunks_in_slot > kSlotBytes) chunk = kSlotBytes / chunks_in_slot / kLine * kLine;
  return {chunk, bytes == chunk ? 1 : ceil_div(bytes, chunk), chunk * chunks_in_slot};
}

// Calls write(at, slot) and read(at, step) for the chunk at each offset. A member that does both stays a step ahead
// with its writing, so that its peers' chunks are usually there when it turns to them.
template <class Write, class Read>
absl::Status PipedCollectives::pipeline(const Cut& cut, bool writes, bool reads, Write write, Read read) {
  const uint64_t first = steps_.reserve(cut.steps);
  const int64_t lead = writes && cut.steps > 1 ? 1 : 0;
  for (int64_t index = 0; index < cut.steps + lead; ++index) {
    if (writes && index < cut.steps) {
      MESHCOMM_RETURN_IF_ERROR(steps_.claim(first + index));
      write(index * cut.chunk, steps_.own_slot(first + index).payload(cut.slot_bytes));
      steps_.publish(first + index);
    }
    if (index < lead) continue;
    if (cut.steps == 1) steps_.prepare_to_write(first + 1, cut.slot_bytes);
    if (reads) MESHCOMM_RETURN_IF_ERROR(read((index - lead) * cut.chunk, first + index - lead));
    steps_.consume_below(first + index - lead + 1);
  }
  return absl::OkStatus();
}

absl::Status PipedCollectives::run(const Collective& call) {
  switch (call.op->kind) {
    case OpKind::broadcast:
      return broadcast(call);
    case OpKind::all_gather:
    case OpKind::gather:
      return gather(call);
    case OpKind::all_to_all:
    case OpKind::scatter:
      return scatter(call);
    case OpKind::reduce_scatter:
      return reduce_scatter(call);
    case OpKind::all_reduce:
    case OpKind::reduce:
      return takes_one_phase(call, endpoint_.size()) ? reduce_in_one_phase(call) : reduce_in_two_phases(call);
    default:
      return steps_.barrier();
  }
}

absl::Status PipedCollectives::broadcast(const Collective& call) {
  const int64_t half = round_up(ceil_div(call.own_bytes, 2), kLine);
  const bool halved = call.own_bytes > kInlineUpToBytes && call.own_bytes <= kSmallestChunkBytes;
  const Cut whole = halved ? Cut{half, 2, half} : cut(call.own_bytes, 1);
  const bool is_root = call.root == endpoint_.rank();
  return pipeline(
      whole, is_root, !is_root,
      [&](int64_t at, std::byte* slot) {
        mover_.copy(slot, call.op->in + at, chunk_at(at, whole.chunk, call.own_bytes), call.far);
      },
      [&](int64_t at, uint64_t step) {
        MESHCOMM_RETURN_IF_ERROR(steps_.await(call.root, step, whole.slot_bytes));
        mover_.copy(call.op->out + at, steps_.slot(call.root, step).payload(whole.slot_bytes),
                    chunk_at(at, whole.chunk, call.own_bytes), call.streaming);
        return absl::OkStatus();
      });
}

absl::Status PipedCollectives::gather(const Collective& call) {
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  const bool to_all = op.kind == OpKind::all_gather;
  // When every member writes, nobody idles until the first chunk comes, so fewer steps are better.
  const Cut whole = cut(call.largest, 1, to_all ? 2 : kUsualChunks);
  // Then the writes of the own piece overlap with fetching it.
  const bool keeps_early = to_all && call.streaming;
  const auto keep = [&](int member, int64_t at, const std::byte* chunk) {
    const int64_t bytes = chunk_at(at, whole.chunk, call.out.bytes(member));
    if (bytes > 0) mover_.copy(op.out + call.out.offset(member) + at, chunk, bytes, call.streaming);
  };
  return pipeline(
      whole, to_all || rank != call.root, to_all || rank == call.root,
      [&](int64_t at, std::byte* slot) {
        const int64_t bytes = chunk_at(at, whole.chunk, call.own_bytes);
        if (bytes == 0) return;
        if (!keeps_early) return mover_.copy(slot, op.in + at, bytes, call.far);
        const CopyTarget targets[] = {{slot, call.far}, {op.out + call.out.offset(rank) + at, true}};
        mover_.copy_to_each(targets, op.in + at, bytes);
      },
      [&](int64_t at, uint64_t step) {
        if (at < call.own_bytes && !keeps_early) keep(rank, at, op.in + at);
        for (int distance = 1; distance < endpoint_.size(); ++distance) {
          const int peer = endpoint_.after(distance);
          MESHCOMM_RETURN_IF_ERROR(steps_.await(peer, step, whole.slot_bytes));
          keep(peer, at, steps_.slot(peer, step).payload(whole.slot_bytes));
        }
        return absl::OkStatus();
      });
}

void PipedCollectives::write_for_each(const Collective& call, const Cut& cut, int64_t at, std::byte* slot) const {
  for (int distance = 1; distance < endpoint_.size(); ++distance) {
    const int peer = endpoint_.after(distance);
    const int64_t bytes = chunk_at(at, cut.chunk, call.in.bytes(peer));
    if (bytes > 0)
      mover_.copy({slot + cut.chunk * place_of(peer, endpoint_.rank())},
                  call.in.place(call.op->in, call.op->in_spacing, peer, at), bytes, call.far);
  }
}

// An all_to_all is a scatter from every member.
absl::Status PipedCollectives::scatter(const Collective& call) {
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  const Cut each = cut(call.largest, endpoint_.size() - 1);
  const bool from_all = op.kind == OpKind::all_to_all;
  const bool writes = from_all || rank == call.root;
  const auto keep = [&](int member, int64_t at, SpacedBytes<const std::byte> chunk) {
    const int64_t bytes = chunk_at(at, each.chunk, from_all ? call.out.bytes(member) : call.own_bytes);
    if (bytes == 0) return;
    mover_.copy(call.out.place(op.out, op.out_spacing, from_all ? member : 0, at), chunk, bytes, call.streaming);
  };
  const auto read_from = [&](int peer, int64_t at, uint64_t step) {
    MESHCOMM_RETURN_IF_ERROR(steps_.await(peer, step));
    keep(peer, at, {steps_.slot(peer, step).payload(each.slot_bytes) + each.chunk * place_of(rank, peer)});
    return absl::OkStatus();
  };
  return pipeline(
      each, writes, true, [&](int64_t at, std::byte* slot) { write_for_each(call, each, at, slot); },
      [&](int64_t at, uint64_t step) {
        if (!writes) return read_from(call.root, at, step);
        keep(rank, at, call.in.place(op.in, op.in_spacing, rank, at));
        for (int distance = 1; from_all && distance < endpoint_.size(); ++distance) {
          MESHCOMM_RETURN_IF_ERROR(read_from(endpoint_.after(distance), at, step));
        }
        return absl::OkStatus();
      });
}

// Reduces this member's chunk `own` with what its peers published for it in `step`.
void PipedCollectives::reduce_step(const Cut& cut, bool one_for_each, uint64_t step, const std::byte* own,
                                   absl::Span<const CopyTarget> targets, int64_t bytes) {
  const int rank = endpoint_.rank();
  for (int member = 0; member < endpoint_.size(); ++member) {
    const std::byte* const slot = steps_.slot(member, step).payload(cut.slot_bytes);
    inputs_[member] = member == rank ? own : slot + (one_for_each ? cut.chunk * place_of(rank, member) : 0);
  }
  mover_.reduce(inputs_, targets, bytes);
}

absl::Status PipedCollectives::reduce_scatter(const Collective& call) {
  const FlatOp& op = *call.op;
  const Cut each = cut(call.largest, endpoint_.size() - 1);
  return pipeline(
      each, true, true, [&](int64_t at, std::byte* slot) { write_for_each(call, each, at, slot); },
      [&](int64_t at, uint64_t step) {
        MESHCOMM_RETURN_IF_ERROR(steps_.await_all(step));
        if (at >= call.own_bytes) return absl::OkStatus();
        const std::byte* const own = op.in + call.in.offset(endpoint_.rank());
        reduce_step(each, true, step, own + at, {{op.out + at, call.streaming && op.out != own}},
                    chunk_at(at, each.chunk, call.own_bytes));
        return absl::OkStatus();
      });
}

// Whoever needs the result reduces all of it.
absl::Status PipedCollectives::reduce_in_one_phase(const Collective& call) {
  const FlatOp& op = *call.op;
  const Cut whole = cut(call.own_bytes, 1);
  const bool to_all = op.kind == OpKind::all_reduce;
  const bool is_root = endpoint_.rank() == call.root;
  return pipeline(
      whole, to_all || !is_root, to_all || is_root,
      [&](int64_t at, std::byte* slot) {
        mover_.copy(slot, op.in + at, chunk_at(at, whole.chunk, call.own_bytes), call.far);
      },
      [&](int64_t at, uint64_t step) {
        MESHCOMM_RETURN_IF_ERROR(steps_.await_all(step, whole.slot_bytes));
        reduce_step(whole, false, step, op.in + at, {{op.out + at, call.streaming && op.out != op.in}},
                    chunk_at(at, whole.chunk, call.own_bytes));
        return absl::OkStatus();
      });
}

// The buffer goes in rounds of one chunk for each member. A round has two steps: in the first the members deal out
// their inputs, and in the second each shows the chunk that it reduced. Three rounds are under way at a time.
absl::Status PipedCollectives::reduce_in_two_phases(const Collective& call) {
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  const int size = endpoint_.size();
  const Cut each = cut(round_up(ceil_div(call.own_bytes, size), kLine), size - 1);
  const bool needs_result = op.kind == OpKind::all_reduce || rank == call.root;
  // In place, dealing has just brought the output into the cache.
  const bool streams_out = call.streaming && op.out != op.in;
  const uint64_t first = steps_.reserve(2 * each.steps);
  const auto start_of = [&](int64_t round, int member) {
    return std::min((round * size + member) * each.chunk, call.own_bytes);
  };
  const auto bytes_at = [&](int64_t at) { return chunk_at(at, each.chunk, call.own_bytes); };

  const auto deal = [&](int64_t round, uint64_t step) {
    MESHCOMM_RETURN_IF_ERROR(steps_.claim(step));
    for (int distance = 1; distance < size; ++distance) {
      const int peer = endpoint_.after(distance);
      const int64_t at = start_of(round, peer);
      mover_.copy(steps_.own_slot(step).payload(each.slot_bytes) + each.chunk * place_of(peer, rank), op.in + at,
                  bytes_at(at), call.far);
    }
    steps_.publish(step);
    return absl::OkStatus();
  };
  const auto reduce = [&](int64_t round, uint64_t step) {
    MESHCOMM_RETURN_IF_ERROR(steps_.await_all(step));
    MESHCOMM_RETURN_IF_ERROR(steps_.claim(step + 1));
    const int64_t at = start_of(round, rank);
    const CopyTarget targets[] = {{steps_.own_slot(step + 1).aligned, call.far},
                                  {needs_result ? op.out + at : nullptr, streams_out}};
    reduce_step(each, true, step, op.in + at, {targets, needs_result ? 2U : 1U}, bytes_at(at));
    steps_.publish(step + 1);
    return absl::OkStatus();
  };
  const auto collect = [&](int64_t round, uint64_t step) {
    for (int distance = 1; needs_result && distance < size; ++distance) {
      const int peer = endpoint_.after(distance);
      MESHCOMM_RETURN_IF_ERROR(steps_.await(peer, step + 1));
      const int64_t at = start_of(round, peer);
      mover_.copy(op.out + at, steps_.slot(peer, step + 1).aligned, bytes_at(at), streams_out);
    }
    steps_.consume_below(step + 2);
    return absl::OkStatus();
  };

  for (int64_t round = 0; round < each.steps + 2; ++round) {
    const uint64_t step = first + 2 * round;
    if (round < each.steps) MESHCOMM_RETURN_IF_ERROR(deal(round, step));
    if (round >= 1 && round <= each.steps) MESHCOMM_RETURN_IF_ERROR(reduce(round - 1, step - 2));
    if (round >= 2) MESHCOMM_RETURN_IF_ERROR(collect(round - 2, step - 4));
  }
  return absl::OkStatus();
}

}  // namespace meshcomm::internal::shm
