#include "meshcomm/dtensor/pipeline.h"

#include <algorithm>

#include "meshcomm/collectives/channel.h"
#include "meshcomm/core/spacing.h"
#include "meshcomm/dtensor/dtensor_state.h"
#include "meshcomm/dtensor/lowering.h"

namespace meshcomm::internal {
namespace {

// A chunk of this size is a message of its own, which may need no packing. Smaller ones share a message.
constexpr int64_t kOwnMessageBytes = 32 << 10;
constexpr int kHalves = 2;  // The first buffers. The pieces follow, and then the blanks.

int64_t bytes_of(const Request& request) { return request.block.numel() * size_of(request.dtype); }

// The indices of the requests in each message of one pair. Both ends work it out alike.
std::vector<std::vector<int>> group_into_messages(const std::vector<Request>& requests) {
  std::vector<std::vector<int>> messages;
  std::map<std::pair<int, DType>, size_t> shared;
  for (int index = 0; index < std::ssize(requests); ++index) {
    const Request& request = requests[index];
    size_t message = messages.size();
    if (bytes_of(request) < kOwnMessageBytes) {
      message = shared.emplace(std::pair(request.round, request.dtype), message).first->second;
    }
    if (message == messages.size()) messages.emplace_back();
    messages[message].push_back(index);
  }
  return messages;
}

class Builder {
 public:
  Builder(Device device, const Inventory& inventory, int self = 0, int members = 1, bool takes_spaced = false)
      : self_(self), members_(members), takes_spaced_(takes_spaced), inventory_(inventory), pipeline_{device} {}

  void add_sends(int member, const std::vector<Request>& requests) {
    for (const std::vector<int>& indices : group_into_messages(requests)) {
      const Request& first = requests[indices[0]];
      const std::optional<Place> direct = indices.size() == 1 ? direct_place(first.piece, first) : std::nullopt;
      Place next = add_message(true, member, requests, indices, direct);
      for (const int index : direct ? std::vector<int>() : indices) {
        pack(requests[index], next);
        next = next + bytes_of(requests[index]);
      }
    }
  }

  void add_receives(const Schedule& schedule) {
    std::map<int, std::vector<std::optional<Place>>> places;  // Where each request lands.
    for (const auto& [member, requests] : schedule.requests) places[member].resize(requests.size());
    for (const Chunk& chunk : schedule.chunks) {
      if (!chunk.fetch->folds.empty()) continue;
      const int member = chunk.fetch->holders[0].member;
      places[member][chunk.requests[0]] =
          direct_place(chunk.fetch->piece, schedule.requests.at(member)[chunk.requests[0]]);
    }
    for (const auto& [member, requests] : schedule.requests) {
      for (const std::vector<int>& indices : group_into_messages(requests)) {
        Place next = add_message(false, member, requests, indices,
                                 indices.size() == 1 ? places[member][indices[0]] : std::nullopt);
        for (const int index : indices) {
          places[member][index] = std::exchange(next, next + bytes_of(requests[index]));
          if (member != self_) pipeline_.bytes_received += bytes_of(requests[index]);
        }
      }
    }
    for (const Chunk& chunk : schedule.chunks) {
      std::vector<Place> terms;
      terms.reserve(chunk.requests.size());
      for (size_t term = 0; term < chunk.requests.size(); ++term) {
        // Every request has been placed.
        terms.push_back(*places[chunk.fetch->holders[term].member][chunk.requests[term]]);
      }
      unpack(chunk, std::move(terms), schedule.requests.at(chunk.fetch->holders[0].member)[chunk.requests[0]].dtype);
    }
  }

  void add_bundle(const Bundle& bundle) {
    const auto by_step = [&](const std::vector<Lane>& lanes) {
      std::vector<Flow> flows(bundle.steps);
      for (const Lane& lane : lanes) {
        for (auto flow = flows.begin(); const Lane& share : divide(lane, bundle.steps)) (flow++)->append(share);
      }
      return flows;
    };
    std::vector<Flow> in = by_step(bundle.in), out = by_step(bundle.out);
    for (int64_t step = 0; step < bundle.steps; ++step)
      add_collective(bundle.kind, std::move(in[step]), std::move(out[step]));
  }

  int64_t first_scratch() const { return scratch_[0].used(); }

  void add_local_work(const Shopping& shopping) {
    for (const Fetch& fetch : shopping.fetches) {
      if (!is_local_copy(fetch, inventory_, self_)) continue;
      const int source = fetch.holders[0].piece;
      if (address(source, fetch.block) == address(fetch.piece, fetch.block)) continue;
      round(0).unpack.copy(array(fetch.piece), region(fetch.piece, fetch.block), array(source),
                           region(source, fetch.block));
    }
    for (int buffer = kHalves + static_cast<int>(inventory_.pieces.size());
         const auto& [tensor, op] : inventory_.blanks) {
      round(0).unpack.blank({{buffer++}, tensor.strides(), tensor.dtype()}, tensor.shape(), op);
    }
    round(0);
    Program& last = pipeline_.rounds.back().unpack;
    last.fence();
    for (const Echo& echo : shopping.echoes) {
      const Region all = whole_region(inventory_.pieces[echo.to].tensor.shape());
      last.copy(array(echo.to), all, array(echo.from), all);
    }
  }

  absl::StatusOr<Pipeline> bind(const World& world) && {
    for (size_t half = 0; half < kHalves; ++half) {
      int64_t bytes = 0;
      for (size_t at = half; at < scratch_.size(); at += kHalves) bytes = std::max(bytes, scratch_[at].used());
      MESHCOMM_ASSIGN_OR_RETURN(pipeline_.tensors.emplace_back(),
                                empty_for_any_stream(world, pipeline_.device, {bytes}, DType::uint8));
    }
    for (const Pieces::Piece& piece : inventory_.pieces) pipeline_.tensors.push_back(piece.tensor);
    for (const auto& blank : inventory_.blanks) pipeline_.tensors.push_back(blank.first);
    for (const Tensor& tensor : pipeline_.tensors) pipeline_.buffers.push_back(TensorAccess::state(tensor)->data);
    for (const Message& message : messages_) {
      const Tensor tensor = view(message.place, message.shape, message.dtype, message.strides);
      const GroupRank peer(message.member);
      std::vector<Op>& batch = round(message.round).batch;
      message.is_send ? batch.emplace_back(op::Send{tensor, peer}) : batch.emplace_back(op::Recv{tensor, peer});
    }
    for (const Step& step : steps_) round(step.round).batch.push_back(operation(step));
    return std::move(pipeline_);
  }

 private:
  struct Message {
    bool is_send;
    int member, round;
    Place place;
    Shape shape, strides;  // No strides if it is gapless.
    DType dtype;
  };

  // The input or the output of a collective.
  struct Flow {
    void append(const Lane& lane) {
      blocks.insert(blocks.end(), lane.begin(), lane.end());
      count += rows.emplace_back(numel_of(lane));
    }

    Lane blocks;
    op::Rows rows;
    int64_t count = 0;
    Place place;
  };

  struct Step {
    int round;
    Bundle::Kind kind;
    Flow in, out;
  };

  Tensor view(Place place, Dims shape, DType dtype, Dims strides = {}) const {
    const TensorState& storage = *TensorAccess::state(pipeline_.tensors[place.buffer]);
    // It is part of a valid tensor.
    return *Tensor::view(storage.data + place.offset, shape, dtype, storage.device, strides, storage.owner);
  }

  Op operation(const Step& step) const {
    const Tensor in = view(step.in.place, {step.in.count}, step.kind.travelling);
    const Tensor out = view(step.out.place, {step.out.count}, step.kind.travelling);
    switch (step.kind.pattern) {
      case Pattern::all_gather:
        return op::AllGather{in, out, step.out.rows};
      case Pattern::all_to_all:
        return op::AllToAll{in, out, step.in.rows, step.out.rows};
      case Pattern::reduce_scatter:
        return op::ReduceScatter{in, out, step.kind.op, step.in.rows};
      case Pattern::all_reduce:
        return op::AllReduce{in, out, step.kind.op};
      default:
        return op::Broadcast{step.kind.root == self_ ? in : out, GroupRank(step.kind.root)};
    }
  }

  int64_t bytes_received(const Bundle::Kind& kind, const Flow& out) const {
    const int64_t bytes = out.count * size_of(kind.travelling);
    if (kind.pattern == Pattern::reduce_scatter) return (members_ - 1) * bytes;
    if (kind.pattern == Pattern::all_reduce) return 2 * bytes * (members_ - 1) / members_;
    return kind.pattern == Pattern::broadcast ? bytes : bytes - out.rows[self_] * size_of(kind.travelling);
  }

  // Where the blocks lie, if they follow each other with no gaps.
  std::optional<Place> flat_place(const Lane& blocks) const {
    std::optional<Place> first, next;
    for (const auto& [piece, block] : blocks) {
      const std::optional<Place> place = array(piece).flat(region(piece, block));
      if (!place || (next && place != next)) return std::nullopt;
      if (!first) first = place;
      next = *place + block.numel() * size_of(array(piece).dtype);
    }
    return first;
  }

  void add_collective(const Bundle::Kind& kind, Flow in, Flow out) {
    const int number = static_cast<int>(pipeline_.rounds.size());
    Pipeline::Round& programs = round(number);
    const std::optional<Place> target = flat_place(out.blocks);
    // A target may contain its source, but an all_to_all is never in place.
    const std::optional<Place> source =
        kind.pattern == Pattern::all_to_all && target ? std::nullopt : flat_place(in.blocks);

    Place values = source ? *source : take(number, in.count * size_of(kind.source));
    for (Place next = values; const auto& [piece, block] : source ? Lane() : in.blocks) {
      programs.pack.pack(std::exchange(next, next + block.numel() * size_of(kind.source)), array(piece),
                         region(piece, block));
    }
    in.place = kind.travelling == kind.source ? values : take(number, in.count * size_of(kind.travelling));
    if (in.place != values) programs.pack.cast(in.place, kind.travelling, values, kind.source, in.count);

    values = target ? *target : take(number, out.count * size_of(kind.target));
    out.place = kind.travelling == kind.target ? values : take(number, out.count * size_of(kind.travelling));
    if (out.place != values) programs.unpack.cast(values, kind.target, out.place, kind.travelling, out.count);
    for (const auto& [piece, block] : target ? Lane() : out.blocks) {
      programs.unpack.unpack(array(piece), region(piece, block),
                             std::exchange(values, values + block.numel() * size_of(kind.target)));
    }
    pipeline_.bytes_received += bytes_received(kind, out);
    steps_.push_back({number, kind, std::move(in), std::move(out)});
  }

  Pipeline::Round& round(int number) {
    while (std::ssize(pipeline_.rounds) <= number) {
      scratch_.emplace_back(Place{static_cast<int>(scratch_.size() % kHalves)}, kScratchAlignment);
      pipeline_.rounds.push_back({Program(pipeline_.device), {}, Program(pipeline_.device)});
    }
    return pipeline_.rounds[number];
  }

  Place take(int number, int64_t bytes) {
    round(number);
    return scratch_[number].take(bytes);
  }

  Array array(int piece) const {
    const Tensor& tensor = inventory_.pieces[piece].tensor;
    return {{kHalves + piece}, tensor.strides(), tensor.dtype()};
  }

  Region region(int piece, const Extent& block) const {
    Region region;
    for (size_t dim = 0; dim < block.size.size(); ++dim) {
      region.push_back(
          {{block.offset[dim], block.size[dim], block.offset[dim] - inventory_.pieces[piece].offset[dim]}});
    }
    return region;
  }

  Place start_of(int piece, const Extent& block) const {
    Shape local_offset = block.offset;
    for (size_t dim = 0; dim < local_offset.size(); ++dim) local_offset[dim] -= inventory_.pieces[piece].offset[dim];
    return array(piece).place_of(local_offset);
  }

  const std::byte* address(int piece, const Extent& block) const {
    return TensorAccess::state(inventory_.pieces[piece].tensor)->data + start_of(piece, block).offset;
  }

  // Where a request's block lies in `piece`, if it can travel from or to there as it is.
  std::optional<Place> direct_place(int piece, const Request& request) const {
    const Tensor& tensor = inventory_.pieces[piece].tensor;
    if (tensor.dtype() != request.dtype) return std::nullopt;
    if (takes_spaced_ && spacing_of(request.block.size, tensor.strides(), size_of(request.dtype))) {
      return start_of(piece, request.block);
    }
    return array(piece).flat(region(piece, request.block));
  }

  Place add_message(bool is_send, int member, const std::vector<Request>& requests, const std::vector<int>& indices,
                    std::optional<Place> direct) {
    const Request& first = requests[indices[0]];
    int64_t count = 0;
    for (const int index : indices) count += requests[index].block.numel();
    const Place place = direct ? *direct : take(first.round, count * size_of(first.dtype));
    round(first.round);
    messages_.push_back({is_send, member, first.round, place, indices.size() == 1 ? first.block.size : Shape{count},
                         direct ? array(direct->buffer - kHalves).strides : Shape(), first.dtype});
    return place;
  }

  void pack(const Request& request, Place to) {
    const Array from = array(request.piece);
    const Region part = region(request.piece, request.block);
    Program& program = round(request.round).pack;
    if (from.dtype == request.dtype) return program.pack(to, from, part);
    std::optional<Place> flat = from.flat(part);
    if (!flat) {
      flat = take(request.round, request.block.numel() * size_of(from.dtype));
      program.pack(*flat, from, part);
    }
    program.cast(to, request.dtype, *flat, from.dtype, request.block.numel());
  }

  void unpack(const Chunk& chunk, std::vector<Place> terms, DType dtype) {
    if (terms[0].buffer >= kHalves) return;  // It has landed in its piece.
    const Array to = array(chunk.fetch->piece);
    const Region part = region(chunk.fetch->piece, chunk.block);
    const std::optional<Place> flat = to.flat(part);
    const int64_t count = chunk.block.numel();
    const auto room_for = [&](DType kind) {
      return flat && kind == to.dtype ? *flat : take(chunk.round, count * size_of(kind));
    };
    Program& program = round(chunk.round).unpack;
    Place values = terms[0];
    if (!chunk.fetch->folds.empty()) {
      values = room_for(dtype);
      fold_terms(program, scratch_[chunk.round], values, std::move(terms), chunk.fetch->folds, count, dtype);
    }
    if (dtype != to.dtype) {
      const Place uncast = std::exchange(values, room_for(to.dtype));
      program.cast(values, to.dtype, uncast, dtype, count);
    }
    if (values != flat) program.unpack(to, part, values);
  }

  const int self_, members_;
  const bool takes_spaced_;  // Sends and recvs step over the gaps between long rows.
  const Inventory& inventory_;
  Pipeline pipeline_;
  std::vector<ScratchSpace> scratch_;  // For each round.
  std::vector<Message> messages_;
  std::vector<Step> steps_;
};

}  // namespace

absl::StatusOr<Pipeline> Pipeline::build(const ProcessGroup& group, Device device, const Inventory& inventory,
                                         const Shopping& shopping, const Schedule& schedule, const Requests& asked,
                                         const std::vector<Bundle>& bundles) {
  Builder builder(device, inventory, group.rank().value(), group.size(),
                  device.is_cpu() && !GroupAccess::channel(group)->spans_hosts());
  for (const auto& [member, requests] : asked) builder.add_sends(member, requests);
  builder.add_receives(schedule);
  for (const Bundle& bundle : bundles) builder.add_bundle(bundle);
  builder.add_local_work(shopping);
  return std::move(builder).bind(GroupAccess::world_of(group));
}

int64_t Pipeline::scratch_for(const Bundle& bundle, Device device, const Inventory& inventory) {
  Builder builder(device, inventory);
  builder.add_bundle(bundle);
  return builder.first_scratch();
}

}  // namespace meshcomm::internal
