#include "meshcomm/backends/shm/piped_collectives.h"

#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal::shm {

PipedCollectives::Cut PipedCollectives::cut(int64_t bytes, int chunks_in_slot, int chunks) {
  int64_t chunk = chunk_bytes(bytes, chunks);
  if (chunk * chunks_in_slot > kSlotBytes) chunk = kSlotBytes / chunks_in_slot / kLine * kLine;
  return {chunk, bytes == chunk ? 1 : ceil_div(bytes, chunk), chunk * chunks_in_slot};
}

// Calls write(at, slot) and read(at, step) for the chunk at each offset. A member that does both stays a step ahead
// with its writing, so that its peers' chunks are usually there when it turns to them. write() returns how much of
// the slot it filled from the start.
template <class Write, class Read>
absl::Status PipedCollectives::pipeline(const Collective& call, const Cut& cut, bool writes, bool reads, Write write,
                                        Read read) {
  const uint64_t first = steps_.reserve(cut.steps);
  const int64_t lead = writes && cut.steps > 1 ? 1 : 0;
  // The members of such a call have met, so the slots of earlier calls are free. Its writers are done first.
  const bool takes_slots_back = call.largest >= kMappedFromBytes && has_root(call.op->kind) && !call.far;
  for (int64_t index = 0; index < cut.steps + lead; ++index) {
    if (writes && index < cut.steps) {
      MESHCOMM_RETURN_IF_ERROR(steps_.claim(first + index));
      const int64_t filled = write(index * cut.chunk, steps_.own_slot(first + index).payload(cut.slot_bytes));
      steps_.publish(first + index, filled);
      lent_[(first + index) % kSlots] = takes_slots_back ? filled : 0;
    }
    if (index < lead) continue;
    if (cut.steps == 1 && !call.far && !takes_slots_back) steps_.prepare_to_write(first + 1, cut.slot_bytes);
    if (reads) MESHCOMM_RETURN_IF_ERROR(read((index - lead) * cut.chunk, first + index - lead));
    steps_.consume_below(first + index - lead + 1);
  }
  if (writes && takes_slots_back && cut.steps <= kTakesSlotsBackUpToSteps) {
    for (uint64_t step = first + cut.steps; step < first + kSlots; ++step) {
      steps_.prepare_to_write(step, std::exchange(lent_[step % kSlots], 0));
    }
  }
  return absl::OkStatus();
}

// A pair pipes only calls with a root, so each slot has one reader.
bool PipedCollectives::dirties_slots(const Collective& call) const {
  return endpoint_.size() == 2 && dirties_after_reading(call.largest, call.far);
}

absl::Status PipedCollectives::run(const Collective& call) {
  switch (call.op->kind) {
    case OpKind::broadcast:
      return broadcast(call);
    case OpKind::all_gather:
    case OpKind::gather:
      return gather(call);
    case OpKind::scatter:
      return scatter(call);
    case OpKind::all_reduce:
    case OpKind::reduce:
      return reduce(call);
    default:
      return steps_.barrier();
  }
}

absl::Status PipedCollectives::broadcast(const Collective& call) {
  const Cut whole = cut(call.own_bytes, 1);
  const bool is_root = call.root == endpoint_.rank();
  return pipeline(
      call, whole, is_root, !is_root,
      [&](int64_t at, std::byte* slot) {
        const int64_t bytes = chunk_at(at, whole.chunk, call.own_bytes);
        mover_.fill(slot, {call.op->in + at}, bytes, call.far);
        return bytes;
      },
      [&](int64_t at, uint64_t step) {
        MESHCOMM_RETURN_IF_ERROR(steps_.await(call.root, step));
        mover_.empty({call.op->out + at}, steps_.slot(call.root, step).payload(whole.slot_bytes),
                     chunk_at(at, whole.chunk, call.own_bytes), call.streaming, dirties_slots(call));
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
      call, whole, to_all || rank != call.root, to_all || rank == call.root,
      [&](int64_t at, std::byte* slot) {
        const int64_t bytes = chunk_at(at, whole.chunk, call.own_bytes);
        if (bytes == 0) return bytes;
        if (keeps_early) {
          mover_.copy_to_each({{slot, call.far}, {op.out + call.out.offset(rank) + at, true}}, op.in + at, bytes);
        } else {
          mover_.copy(slot, op.in + at, bytes, call.far);
        }
        return bytes;
      },
      [&](int64_t at, uint64_t step) {
        if (at < call.own_bytes && !keeps_early) keep(rank, at, op.in + at);
        for (int distance = 1; distance < endpoint_.size(); ++distance) {
          const int peer = endpoint_.after(distance);
          MESHCOMM_RETURN_IF_ERROR(steps_.await(peer, step));
          std::byte* const chunk = steps_.slot(peer, step).payload(whole.slot_bytes);
          if (dirties_slots(call) && at < call.out.bytes(peer)) {
            mover_.empty(call.out.place(op.out, {}, peer, at), chunk, chunk_at(at, whole.chunk, call.out.bytes(peer)),
                         call.streaming, true);
          } else {
            keep(peer, at, chunk);
          }
        }
        return absl::OkStatus();
      });
}

absl::Status PipedCollectives::scatter(const Collective& call) {
  const FlatOp& op = *call.op;
  const int rank = endpoint_.rank();
  const Cut each = cut(call.largest, endpoint_.size() - 1);
  return pipeline(
      call, each, rank == call.root, true,
      [&](int64_t at, std::byte* slot) {
        bool has_holes = false;
        for (int distance = 1; distance < endpoint_.size(); ++distance) {
          const int peer = endpoint_.after(distance);
          const int64_t bytes = chunk_at(at, each.chunk, call.in.bytes(peer));
          has_holes |= bytes < each.chunk;
          if (bytes > 0)
            mover_.fill(slot + each.chunk * place_of(peer, rank), {op.in + call.in.offset(peer) + at}, bytes, call.far);
        }
        return has_holes ? 0 : each.slot_bytes;
      },
      [&](int64_t at, uint64_t step) {
        if (rank != call.root) MESHCOMM_RETURN_IF_ERROR(steps_.await(call.root, step));
        if (at >= call.own_bytes) return absl::OkStatus();
        const int64_t bytes = chunk_at(at, each.chunk, call.own_bytes);
        if (rank == call.root) {
          mover_.relay({op.out + at}, {op.in + call.in.offset(rank) + at}, bytes, call.streaming);
        } else {
          std::byte* const slot = steps_.slot(call.root, step).payload(each.slot_bytes);
          mover_.empty({op.out + at}, slot + each.chunk * place_of(rank, call.root), bytes, call.streaming,
                       dirties_slots(call));
        }
        return absl::OkStatus();
      });
}

// Whoever needs the result reduces all of it.
absl::Status PipedCollectives::reduce(const Collective& call) {
  const FlatOp& op = *call.op;
  const Cut whole = cut(call.own_bytes, 1);
  const bool to_all = op.kind == OpKind::all_reduce;
  const bool is_root = endpoint_.rank() == call.root;
  return pipeline(
      call, whole, to_all || !is_root, to_all || is_root,
      [&](int64_t at, std::byte* slot) {
        const int64_t bytes = chunk_at(at, whole.chunk, call.own_bytes);
        mover_.copy(slot, op.in + at, bytes, call.far);
        return bytes;
      },
      [&](int64_t at, uint64_t step) {
        MESHCOMM_RETURN_IF_ERROR(steps_.await_all(step));
        for (int member = 0; member < endpoint_.size(); ++member) {
          inputs_[member] =
              member == endpoint_.rank() ? op.in + at : steps_.slot(member, step).payload(whole.slot_bytes);
        }
        const int64_t bytes = chunk_at(at, whole.chunk, call.own_bytes);
        mover_.reduce(inputs_, {{op.out + at, call.streaming && op.out != op.in}}, bytes);
        // Here dirtying is a pass of its own, which a longer call does not repay.
        if (dirties_slots(call) && call.own_bytes < stays_with_reader_up_to_bytes()) {
          mover_.dirty(steps_.slot(endpoint_.after(1), step).payload(whole.slot_bytes), bytes);
        }
        return absl::OkStatus();
      });
}

}  // namespace meshcomm::internal::shm
