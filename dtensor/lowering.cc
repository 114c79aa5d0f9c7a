#include "meshcomm/dtensor/lowering.h"

#include <algorithm>

#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/spacing.h"

namespace meshcomm::internal {
namespace {

using Parcels = absl::Span<const Parcel>;

constexpr int64_t kCacheLine = 64;

class Lowering {
 public:
  Lowering(const Route& route, const Setting& setting)
      : route_(route), setting_(setting), program_(setting.device), scratch_({kScratch}, kCacheLine) {}

  LoweredRoute lower() && {
    const Array target{{kTarget}, setting_.target_strides, route_.dtype};
    Array current{{kSource}, setting_.source_strides, route_.dtype};
    if (setting_.aliased && !route_.stages.empty()) current = set_aside(current, route_.stages[0].from);
    for (auto stage = route_.stages.begin(); stage != route_.stages.end(); ++stage) {
      program_.fence();
      const bool is_final = stage + 1 == route_.stages.end() || stage[1].pattern == Pattern::broadcast;
      const Array next = is_final ? target : temporary(local_shape(stage->to));
      if (stage->pattern == Pattern::exchange) {
        exchange(*stage, current, next);
      } else if (stage->pattern == Pattern::broadcast) {
        const Tensor tensor = program_.view(next.place, local_shape(stage->to), route_.dtype, next.strides);
        program_.communicate({stage->dims}, {op::Broadcast{tensor, stage->receives[0].peer}});
      } else {
        collective(*stage, current, next);
      }
      current = next;
    }
    return {std::move(program_), scratch_.used()};
  }

 private:
  // Parcels one after another in memory.
  struct Message {
    Place place;
    int64_t count = 0;
    bool staged = false;  // In scratch, and not in the tensor itself.
  };

  int64_t bytes(int64_t count) const { return count * size_of(route_.dtype); }
  Tensor view(const Message& message) { return program_.view(message.place, {message.count}, route_.dtype); }

  Shape local_shape(const Layout& layout) const {
    const std::optional<int> position = Tiling::of(layout).grid().position(route_.rank);
    return position ? shape_of(Tiling::of(layout).region(*position)) : Shape(layout.shape().size(), 0);
  }

  Array temporary(const Shape& shape) {
    return {scratch_.take(bytes(numel_of(whole_region(shape)))), row_major_strides(shape), route_.dtype};
  }

  Array set_aside(const Array& source, const Layout& layout) {
    const Shape shape = local_shape(layout);
    Array copy = temporary(shape);
    program_.pack(copy.place, source, whole_region(shape));
    return copy;
  }

  Message message_for(const Array& array, Parcels parcels) {
    Message message{array.place};
    for (const Parcel& parcel : parcels) {
      const int64_t count = numel_of(parcel.region);
      if (count == 0) continue;
      const std::optional<Place> place = array.flat(parcel.region);
      if (place && message.count == 0) message.place = *place;
      message.staged |= place != message.place + bytes(message.count);
      message.count += count;
    }
    if (message.staged) message.place = scratch_.take(bytes(message.count));
    return message;
  }

  Message outgoing(const Array& from, Parcels parcels) {
    const Message message = message_for(from, parcels);
    for (Place next = message.place; const Parcel& parcel : message.staged ? parcels : Parcels()) {
      program_.pack(next, from, parcel.region);
      next = next + bytes(numel_of(parcel.region));
    }
    return message;
  }

  void deliver(const Array& to, Parcels parcels, const Message& message) {
    for (Place next = message.place; const Parcel& parcel : message.staged ? parcels : Parcels()) {
      program_.unpack(to, parcel.region, next);
      next = next + bytes(numel_of(parcel.region));
    }
  }

  static op::Rows rows_of(Parcels parcels) {
    op::Rows rows;
    for (const Parcel& parcel : parcels) rows.push_back(numel_of(parcel.region));
    return rows;
  }

  static op::Rows rows_if_uneven(Parcels parcels) {
    op::Rows rows = rows_of(parcels);
    if (std::equal(rows.begin() + 1, rows.end(), rows.begin())) rows.clear();
    return rows;
  }

  static Op operation(const Stage& stage, const Tensor& in, const Tensor& out) {
    switch (stage.pattern) {
      case Pattern::all_gather:
        return op::AllGather{in, out, rows_if_uneven(stage.receives)};
      case Pattern::reduce_scatter:
        return op::ReduceScatter{in, out, stage.folds[0].op, rows_if_uneven(stage.sends)};
      case Pattern::all_reduce:
        return op::AllReduce{in, out, stage.folds[0].op};
      default:
        if (divides_evenly(stage.from) && divides_evenly(stage.to)) return op::AllToAll{in, out};
        return op::AllToAll{in, out, rows_of(stage.sends), rows_of(stage.receives)};
    }
  }

  // Whether plain cuts give every rank the same shape. One rank's own parcels cannot tell it that.
  static bool divides_evenly(const Layout& layout) {
    for (size_t dim = 0; dim < layout.shape().size(); ++dim) {
      if (!Tiling::of(layout).divides_evenly(dim)) return false;
    }
    return true;
  }

  // A view of `array` whose entries along dim 0 are the parcels, if they are boxes in long rows and evenly apart.
  std::optional<Tensor> side_by_side(const Array& array, Parcels parcels, const Shape& shape) {
    if (!spacing_of(Dims(shape).subspan(1), array.strides, size_of(array.dtype))) return std::nullopt;
    std::vector<Place> starts;
    for (const Parcel& parcel : parcels) {
      const std::vector<Box> boxes = boxes_of(parcel.region);
      if (boxes.size() != 1) return std::nullopt;
      starts.push_back(array.place_of(boxes[0].local_offset));
    }
    const int64_t apart = starts[1].offset - starts[0].offset;
    for (int64_t at = 0; at < std::ssize(starts); ++at) {
      if (apart < 0 || starts[at] != starts[0] + at * apart) return std::nullopt;
    }
    Shape strides = array.strides;
    strides.insert(strides.begin(), apart / size_of(array.dtype));
    return program_.view(starts[0], shape, array.dtype, strides);
  }

  // Every member gives it the same shape, whether its own tensors are packed or left as they are.
  void all_to_all_of_boxes(const Stage& stage, const Array& from, const Array& to) {
    Shape shape = shape_of(stage.sends[0].region);
    shape.insert(shape.begin(), std::ssize(stage.sends));
    std::optional<Tensor> in = side_by_side(from, stage.sends, shape);
    std::optional<Tensor> out = side_by_side(to, stage.receives, shape);
    if (!in) in = program_.view(outgoing(from, stage.sends).place, shape, route_.dtype);
    const Message arrival = out ? Message() : message_for(to, stage.receives);
    if (!out) out = program_.view(arrival.place, shape, route_.dtype);
    program_.communicate({stage.dims, stage.on_source_mesh}, {op::AllToAll{*in, *out}});
    deliver(to, stage.receives, arrival);
  }

  void collective(const Stage& stage, const Array& from, const Array& to) {
    if (stage.pattern == Pattern::all_to_all && setting_.device.is_cpu() && stage.dims.size() == 1 &&
        stage.sends.size() > 1 && stage.from.shape().size() < kMaxDims && divides_evenly(stage.from) &&
        divides_evenly(stage.to)) {
      return all_to_all_of_boxes(stage, from, to);
    }
    const Message in = outgoing(from, stage.sends);
    const Message out = message_for(to, stage.receives);
    program_.communicate({stage.dims, stage.on_source_mesh}, {operation(stage, view(in), view(out))});
    deliver(to, stage.receives, out);
  }

  void exchange(const Stage& stage, const Array& from, const Array& to) {
    if (stage.blank) program_.blank(to, local_shape(stage.to), *stage.blank);
    std::vector<Op> ops;
    const Parcel* own = nullptr;
    for (const Parcel& parcel : stage.sends) {
      if (parcel.peer == route_.rank) {
        own = &parcel;
      } else {
        ops.emplace_back(op::Send{view(outgoing(from, {&parcel, 1})), parcel.peer});
      }
    }
    std::vector<Message> arrivals;
    for (const Parcel& parcel : stage.receives) {
      const int64_t count = numel_of(parcel.region);
      if (parcel.peer == route_.rank) {
        arrivals.push_back(stage.folds.empty() ? Message{} : outgoing(from, {own, 1}));
        continue;
      }
      arrivals.push_back(stage.folds.empty() ? message_for(to, {&parcel, 1})
                                             : Message{scratch_.take(bytes(count)), count});
      ops.emplace_back(op::Recv{view(arrivals.back()), parcel.peer});
    }
    program_.communicate({}, std::move(ops));

    if (!stage.folds.empty()) return reduce_arrivals(stage, arrivals, to);
    for (size_t at = 0; at < arrivals.size(); ++at) {
      const Parcel& parcel = stage.receives[at];
      if (own && parcel.peer == route_.rank) program_.copy(to, parcel.region, from, own->region);
      deliver(to, {&parcel, 1}, arrivals[at]);
    }
  }

  void reduce_arrivals(const Stage& stage, const std::vector<Message>& arrivals, const Array& to) {
    size_t term_count = 1;
    for (const Fold& fold : stage.folds) term_count *= fold.count;
    for (size_t first = 0; first < arrivals.size(); first += term_count) {
      std::vector<Place> terms;
      terms.reserve(term_count);
      for (size_t term = 0; term < term_count; ++term) terms.push_back(arrivals[first + term].place);
      const Parcels parcel(&stage.receives[first], 1);
      const Message result = message_for(to, parcel);
      fold_terms(program_, scratch_, result.place, std::move(terms), stage.folds, result.count, route_.dtype);
      deliver(to, parcel, result);
    }
  }

  const Route& route_;
  const Setting& setting_;
  Program program_;
  ScratchSpace scratch_;
};

}  // namespace

LoweredRoute lower(const Route& route, const Setting& setting) { return Lowering(route, setting).lower(); }

void fold_terms(Program& program, ScratchSpace& scratch, Place to, std::vector<Place> terms,
                absl::Span<const Fold> folds, int64_t count, DType dtype) {
  for (const Fold& fold : folds) {
    std::vector<Place> results;
    for (auto first = terms.begin(); first != terms.end(); first += fold.count) {
      results.push_back(&fold == &folds.back() ? to : scratch.take(count * size_of(dtype)));
      program.reduce(results.back(), {first, first + fold.count}, count, dtype, fold.op);
    }
    terms = std::move(results);
  }
}

}  // namespace meshcomm::internal
