#include "meshcomm/dtensor/program.h"

#include <cstring>
#include <limits>

#include "meshcomm/collectives/refusal_ledger.h"
#include "meshcomm/core/local_ops.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal {
namespace {

using Element = std::vector<std::byte>;

template <typename T>
Element element_of(T value) {
  Element bytes(sizeof(T));
  std::memcpy(bytes.data(), &value, sizeof(T));
  return bytes;
}

template <typename T>
Element integer_identity(ReduceOp op) {
  if (op == ReduceOp::min) return element_of(std::numeric_limits<T>::max());
  return element_of(op == ReduceOp::max ? std::numeric_limits<T>::min() : static_cast<T>(op == ReduceOp::product));
}

Element floating_identity(DType dtype, ReduceOp op) {
  // Adding +0.0 would turn -0.0 into +0.0. float8_e4m3fn has no infinity.
  const double largest = dtype == DType::float8_e4m3fn ? 448 : std::numeric_limits<double>::infinity();
  const double value = op == ReduceOp::sum       ? -0.0
                       : op == ReduceOp::product ? 1
                       : op == ReduceOp::min     ? largest
                                                 : -largest;
  Element bytes(size_of(dtype));
  cast_on_cpu(bytes.data(), dtype, element_of(value).data(), DType::float64, 1);
  return bytes;
}

}  // namespace

Element identity_of(DType dtype, ReduceOp op) {
  const float real = op == ReduceOp::sum ? -0.0F : 1;
  switch (dtype) {
    case DType::boolean:
      return integer_identity<bool>(op);
    case DType::int8:
      return integer_identity<int8_t>(op);
    case DType::uint8:
      return integer_identity<uint8_t>(op);
    case DType::int16:
      return integer_identity<int16_t>(op);
    case DType::uint16:
      return integer_identity<uint16_t>(op);
    case DType::int32:
      return integer_identity<int32_t>(op);
    case DType::uint32:
      return integer_identity<uint32_t>(op);
    case DType::int64:
      return integer_identity<int64_t>(op);
    case DType::uint64:
      return integer_identity<uint64_t>(op);
    case DType::complex64:
      return element_of(std::complex<float>(real, -0.0F));
    case DType::complex128:
      return element_of(std::complex<double>(real, -0.0));
    default:
      return floating_identity(dtype, op);
  }
}

Place Array::place_of(Dims local_offset) const {
  int64_t elements = 0;
  for (size_t dim = 0; dim < local_offset.size(); ++dim) elements += local_offset[dim] * strides[dim];
  return place + elements * size_of(dtype);
}

namespace {

// The same runs, placed one after another.
Region closed_up(Region region) {
  for (Runs& runs : region) {
    int64_t next = 0;
    for (Run& run : runs) run.local_offset = std::exchange(next, next + run.length);
  }
  return region;
}

}  // namespace

Region whole_region(Dims shape) {
  Region region(shape.size());
  for (size_t dim = 0; dim < shape.size(); ++dim) append(region[dim], {0, shape[dim], 0});
  return region;
}

Place ScratchSpace::take(int64_t bytes) { return start_ + std::exchange(used_, used_ + round_up(bytes, alignment_)); }

std::optional<Place> Array::flat(const Region& region) const {
  if (numel_of(region) == 0) return place;
  Shape start(region.size());
  int64_t stride = 1;
  for (size_t dim = region.size(); dim-- > 0;) {
    const Runs& runs = region[dim];
    const int64_t length = total_length(runs);
    start[dim] = runs[0].local_offset;
    if (runs.back().local_offset + runs.back().length != start[dim] + length) return std::nullopt;
    if (length > 1 && strides[dim] != stride) return std::nullopt;
    stride *= length;
  }
  return place_of(start);
}

void Program::add_copy(Place to, Dims to_strides, Place from, Dims from_strides, Dims shape, DType dtype) {
  if (steps_.empty() || !std::holds_alternative<Copies>(steps_.back())) steps_.emplace_back(Copies{});
  auto& copies = std::get<Copies>(steps_.back());
  copies.boxes.push_back(plan_copy(nullptr, to_strides, nullptr, from_strides, shape, size_of(dtype)));
  copies.places.emplace_back(to, from);
}

void Program::copy(const Array& to, const Region& to_region, const Array& from, const Region& from_region) {
  const std::vector<Box> targets = boxes_of(to_region);
  const std::vector<Box> sources = boxes_of(from_region);
  for (size_t at = 0; at < targets.size(); ++at) {
    add_copy(to.place_of(targets[at].local_offset), to.strides, from.place_of(sources[at].local_offset), from.strides,
             targets[at].size, to.dtype);
  }
}

void Program::pack(Place to, const Array& from, const Region& region) {
  copy({to, row_major_strides(shape_of(region)), from.dtype}, closed_up(region), from, region);
}

void Program::unpack(const Array& to, const Region& region, Place from) {
  copy(to, region, {from, row_major_strides(shape_of(region)), to.dtype}, closed_up(region));
}

void Program::blank(const Array& to, Dims shape, ReduceOp op) {
  const Region all = whole_region(shape);
  if (numel_of(all) == 0) return;
  if (to.flat(all)) {
    steps_.emplace_back(Fill{to.place, identity_of(to.dtype, op), numel_of(all)});
    return;
  }
  // The first element is spread along one dim after another.
  steps_.emplace_back(Fill{to.place, identity_of(to.dtype, op), 1});
  Shape filled(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    Shape repeating = to.strides;
    repeating[dim] = 0;
    filled[dim] = shape[dim] - 1;
    add_copy(to.place + to.strides[dim] * size_of(to.dtype), to.strides, to.place, repeating, filled, to.dtype);
    fence();
    filled[dim] = shape[dim];
  }
}

void Program::fence() {
  if (!steps_.empty() && std::holds_alternative<Copies>(steps_.back())) steps_.emplace_back(Copies{});
}

void Program::reduce(Place to, std::vector<Place> terms, int64_t count, DType dtype, ReduceOp op) {
  std::vector<const std::byte*> inputs(terms.size());
  steps_.emplace_back(Reduce{to, std::move(terms), std::move(inputs), count, dtype, op});
}

void Program::cast(Place to, DType to_dtype, Place from, DType from_dtype, int64_t count) {
  steps_.emplace_back(Cast{to, from, to_dtype, from_dtype, count});
}

Tensor Program::view(Place place, Dims shape, DType dtype, Dims strides) {
  Tensor tensor = *Tensor::view(nullptr, shape, dtype, Device::meta(), strides);  // Part of a valid tensor.
  TensorAccess::state(tensor)->device = device_;
  if (tensor.numel() > 0) views_.emplace_back(tensor, place);
  return tensor;
}

void Program::communicate(Groups::Via via, std::vector<Op> ops) {
  if (!ops.empty()) steps_.emplace_back(Batch{std::move(via), std::move(ops)});
}

struct Program::Runner {
  absl::Span<std::byte* const> buffers;
  Device device;
  const CallOptions& options;
  const Groups& groups;
  Origin origin;

  std::byte* at(Place place) const { return buffers[place.buffer] + place.offset; }

  absl::Status operator()(Copies& step) const {
    if (step.boxes.empty()) return absl::OkStatus();
    for (size_t box = 0; box < step.boxes.size(); ++box) {
      step.boxes[box].to = at(step.places[box].first);
      step.boxes[box].from = at(step.places[box].second);
    }
    return copy_boxes(step.boxes, device, options.stream);
  }
  absl::Status operator()(const Fill& step) const {
    return fill_buffer(at(step.to), step.element, step.count, device, options.stream);
  }
  absl::Status operator()(Reduce& step) const {
    for (size_t term = 0; term < step.terms.size(); ++term) step.inputs[term] = at(step.terms[term]);
    std::byte* const output = at(step.to);
    return reduce_buffers({step.inputs, {&output, 1}, step.count, step.dtype, step.op}, device, options.stream);
  }
  absl::Status operator()(const Cast& step) const {
    return cast_buffer(at(step.to), step.to_dtype, at(step.from), step.from_dtype, step.count, device, options.stream);
  }
  absl::Status operator()(const Batch& step) const {
    return GroupAccess::run(groups[step.via], step.ops, options, origin);
  }
};

absl::Status Program::run(absl::Span<std::byte* const> buffers, const CallOptions& options, const Groups& groups,
                          Origin origin) {
  const Runner runner{buffers, device_, options, groups, origin};
  for (const auto& [tensor, place] : views_) TensorAccess::state(tensor)->data = runner.at(place);
  for (size_t step = 0; step < steps_.size(); ++step) {
    absl::Status status = std::visit(runner, steps_[step]);
    if (status.ok()) [[likely]]
      continue;
    abandon(groups, status, step + 1);
    return status;
  }
  return absl::OkStatus();
}

void Program::tell_peers(const Groups& groups, const std::string& notice) const {
  for (const auto& step : steps_) {
    if (const auto* batch = std::get_if<Batch>(&step))
      RefusalLedger::tell_peers(groups[batch->via], batch->ops, notice);
  }
}

void Program::abandon(const Groups& groups, const absl::Status& cause, size_t first_step) const {
  for (const auto& step : absl::MakeSpan(steps_).subspan(first_step)) {
    if (const auto* batch = std::get_if<Batch>(&step)) GroupAccess::fail(groups[batch->via], cause).IgnoreError();
  }
}

}  // namespace meshcomm::internal
