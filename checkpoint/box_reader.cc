// A box is runs of bytes with gaps between them. A long run is read straight to its place. Short ones would cost a
// system call each, so they are read with their gaps, a window at a time, and picked out in the cache. A target that
// cannot take bytes in the file's order (on a GPU, transposed, of another dtype) gets them through a stage.
#include "meshcomm/checkpoint/box_reader.h"

#include <algorithm>

#include "meshcomm/core/local_ops.h"

namespace meshcomm::internal {
namespace {

using Axis = BoxCopy::Axis;

constexpr int64_t kCallBytes = 4 << 10;  // Copying this much costs about as much as a system call.
constexpr int64_t kWindowBytes = 256 << 10;
constexpr int64_t kStageBytes = HostStage::kBytes;
constexpr int64_t kSeekBytes = 128 << 10;  // A disk reads this much in about the time of one more request.

// From the first byte in the file to the end of the last.
int64_t span_of(int64_t run_bytes, absl::Span<const Axis> axes) {
  for (const Axis& axis : axes) run_bytes += (axis.length - 1) * axis.from_stride;
  return run_bytes;
}

int64_t widest_gap(int64_t run_bytes, absl::Span<const Axis> axes) {
  int64_t widest = 0;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    widest = std::max(widest, axes[axis].from_stride - span_of(run_bytes, axes.first(axis)));
  }
  return widest;
}

// Whether reading the gaps too costs less than a call for each run.
bool is_dense(int64_t run_bytes, absl::Span<const Axis> axes) {
  return run_bytes + widest_gap(run_bytes, axes) <= kCallBytes;
}

BoxCopy plan_read(const FileView& from, void* to, Dims to_strides, Dims shape) {
  return plan_copy(to, to_strides, nullptr, from.strides, shape, size_of(from.dtype));
}

bool in_file_order(const BoxCopy& copy) {
  return std::is_sorted(copy.axes.begin(), copy.axes.end(),
                        [](const Axis& a, const Axis& b) { return a.from_stride < b.from_stride; });
}

}  // namespace

absl::Status BoxReader::read(const ByteSource& file, const FileView& from, const Tensor& to) {
  if (to.numel() == 0) return absl::OkStatus();
  const BoxCopy copy = plan_read(from, to.data(), to.strides(), to.shape());
  const bool direct = to.device().is_cpu() && to.dtype() == from.dtype && in_file_order(copy);
  if (direct && copy.axes.empty()) return file.read(from.begin, copy.run_bytes, copy.to);
  if (to.numel() * std::max(size_of(from.dtype), size_of(to.dtype())) > kStageBytes) {
    return read_in_parts(file, from, to);
  }
  if (!direct) return read_staged(file, from, to);
  // Runs a few pages apart look random to the system, which would go to the disk for each.
  if (!is_dense(copy.run_bytes, copy.axes) && widest_gap(copy.run_bytes, copy.axes) <= kSeekBytes) {
    file.prefetch(from.begin, span_of(copy.run_bytes, copy.axes));
  }
  return read_runs(file, from.begin, copy.to, copy.run_bytes, copy.axes);
}

// Cuts along the file's coarsest dim, into parts that fit the stage or are one entry thick.
absl::Status BoxReader::read_in_parts(const ByteSource& file, FileView from, const Tensor& to) {
  int dim = 0;
  while (to.shape()[dim] == 1) ++dim;
  const int64_t length = to.shape()[dim];
  const int64_t entry_bytes = to.numel() / length * std::max(size_of(from.dtype), size_of(to.dtype()));
  const int64_t step = std::max<int64_t>(kStageBytes / entry_bytes, 1);
  for (int64_t start = 0; start < length; start += step) {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor part, to.narrow(dim, start, std::min(step, length - start)));
    MESHCOMM_RETURN_IF_ERROR(read(file, from, part));
    from.begin += step * from.strides[dim] * size_of(from.dtype);
  }
  return absl::OkStatus();
}

absl::Status BoxReader::read_staged(const ByteSource& file, const FileView& from, const Tensor& to) {
  MESHCOMM_ASSIGN_OR_RETURN(std::byte* const stage, stage_.memory_for(to.device()));
  MESHCOMM_ASSIGN_OR_RETURN(Tensor staged, Tensor::view(stage, to.shape(), from.dtype, Device::cpu()));
  MESHCOMM_RETURN_IF_ERROR(read(file, from, staged));
  if (from.dtype != to.dtype()) {
    const bool in_place = to.device().is_cpu() && to.is_contiguous();
    MESHCOMM_ASSIGN_OR_RETURN(std::byte* const cast,
                              in_place ? static_cast<std::byte*>(to.data()) : cast_stage_.memory_for(to.device()));
    cast_on_cpu(cast, to.dtype(), stage, from.dtype, to.numel());
    if (in_place) return absl::OkStatus();
    MESHCOMM_ASSIGN_OR_RETURN(staged, Tensor::view(cast, to.shape(), to.dtype(), Device::cpu()));
  }
  return to.copy_from(staged, {.stream = stream_});
}

absl::Status BoxReader::read_runs(const ByteSource& file, int64_t from, std::byte* to, int64_t run_bytes, Axes axes) {
  if (axes.empty()) return file.read(from, run_bytes, to);
  const Axes inner = axes.first(axes.size() - 1);
  if (is_dense(run_bytes, axes) && span_of(run_bytes, inner) <= kWindowBytes) {
    return read_through_window(file, from, to, run_bytes, axes);
  }
  const Axis outer = axes.back();
  for (int64_t index = 0; index < outer.length; ++index) {
    MESHCOMM_RETURN_IF_ERROR(
        read_runs(file, from + index * outer.from_stride, to + index * outer.to_stride, run_bytes, inner));
  }
  return absl::OkStatus();
}

absl::Status BoxReader::read_through_window(const ByteSource& file, int64_t from, std::byte* to, int64_t run_bytes,
                                            Axes axes) {
  if (!window_) {
    MESHCOMM_ASSIGN_OR_RETURN(window_, allocate(kWindowBytes, Device::cpu()));
  }
  auto* const window = static_cast<std::byte*>(window_.get());
  const Axis outer = axes.back();
  const int64_t step = (kWindowBytes - span_of(run_bytes, axes.first(axes.size() - 1))) / outer.from_stride + 1;
  BoxCopy pick{to, window, run_bytes, {axes.begin(), axes.end()}};
  for (int64_t start = 0; start < outer.length; start += step) {
    pick.to = to + start * outer.to_stride;
    pick.axes.back().length = std::min(step, outer.length - start);
    MESHCOMM_RETURN_IF_ERROR(file.read(from + start * outer.from_stride, span_of(run_bytes, pick.axes), window));
    copy_on_cpu(pick);
  }
  return absl::OkStatus();
}

}  // namespace meshcomm::internal
