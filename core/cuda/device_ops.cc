#include "meshcomm/core/cuda/device_ops.h"

#include <bit>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "meshcomm/core/cuda/launches.h"
#include "meshcomm/core/forks.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal::cuda {
namespace {

absl::Status on_gpu(Device device, absl::FunctionRef<absl::Status(Gpu&)> body) {
  MESHCOMM_ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::get(device));
  const DeviceScope scope(*gpu);
  MESHCOMM_RETURN_IF_ERROR(scope.status());
  return body(*gpu);
}

uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// The widest access to which each of the addresses and lengths that were or-ed into `bits` is aligned.
int widest_access(uint64_t bits) { return 1 << std::countr_zero(bits | kWidestAccess); }

void add_box(CopyArgs& args, const BoxCopy& copy) {
  uint64_t to_strides = 0, from_strides = 0;
  int64_t runs = 1;
  const auto first_axis = static_cast<int16_t>(args.axis_count);
  for (const BoxCopy::Axis& axis : copy.axes) {
    to_strides |= axis.to_stride;
    from_strides |= axis.from_stride;
    runs *= axis.length;
    args.axes[args.axis_count++] = {axis.length, axis.to_stride, axis.from_stride};
  }
  const int unit =
      widest_access(address_of(copy.to) | address_of(copy.from) | to_strides | from_strides | copy.run_bytes);
  const int chunk = copy.run_bytes == unit ? unit : chunk_bytes(unit);
  // Each run starts at the same place within a `period`, but that may be any of a chunk's.
  const int period = widest_access(to_strides | chunk);
  const int64_t latest_start = chunk - period + static_cast<int64_t>(address_of(copy.to) % period);
  const int64_t run_chunks = ceil_div(latest_start + copy.run_bytes, chunk);
  args.boxes[args.box_count++] = {.to = copy.to,
                                  .from = copy.from,
                                  .first_tile = args.tiles,
                                  .run_bytes = static_cast<int32_t>(copy.run_bytes),
                                  .chunks = static_cast<uint32_t>(runs * run_chunks),
                                  .run_chunks = static_cast<uint32_t>(run_chunks),
                                  .first_axis = first_axis,
                                  .axis_count = static_cast<int16_t>(copy.axes.size()),
                                  .unit_bytes = unit,
                                  .has_gaps = !copy.axes.empty() && copy.axes[0].to_stride != copy.run_bytes};
  args.tiles += ceil_div(runs * run_chunks, kChunksPerTile);
}

absl::Status copy_flat(std::byte* to, const std::byte* from, int64_t bytes, Device device, Stream stream) {
  const BoxCopy copy{to, from, to == from ? 0 : bytes};
  return cuda::copy_boxes({&copy, 1}, device, stream);
}

}  // namespace

absl::Status check_aligned(const void* data, DType dtype) {
  if (address_of(data) % (size_of(dtype) / (is_complex(dtype) ? 2 : 1)) == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("a GPU cannot compute on ", to_string(dtype), " data that is not aligned to its elements."));
}

absl::Status launch_copies(Gpu& gpu, absl::Span<const BoxCopy> copies, Stream stream) {
  if (copies.empty()) return absl::OkStatus();
  CopyArgs args;
  absl::Status status;
  const auto launch = [&] {
    if (status.ok() && args.tiles > 0) status = gpu.check(gpu.api().launch_copy(args, stream), "queue a copy");
    args.tiles = args.box_count = args.axis_count = 0;
  };
  for (const BoxCopy& copy : copies) {
    for_each_part(copy, kMostBoxBytes, [&](const BoxCopy& part) {
      if (args.box_count == CopyArgs::kMaxBoxes || args.axis_count + part.axes.size() > CopyArgs::kMaxAxes) launch();
      add_box(args, part);
    });
  }
  launch();
  return status;
}

absl::Status launch_reduction(Gpu& gpu, ReduceArgs& args, Stream stream) {
  if (args.count == 0) return absl::OkStatus();
  uintptr_t addresses = args.input_stride;
  for_each_buffer(args, [&](const std::byte* buffer, int64_t, bool) { addresses |= address_of(buffer); });
  MESHCOMM_RETURN_IF_ERROR(check_aligned(reinterpret_cast<const void*>(addresses), args.dtype));
  args.is_aligned = addresses % kWidestAccess == 0;
  return gpu.check(gpu.api().launch_reduce(args, stream), "queue a reduction");
}

absl::StatusOr<std::shared_ptr<void>> allocate(int64_t bytes, Device device, std::optional<Stream> stream) {
  MESHCOMM_ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::get(device));
  const DeviceScope scope(*gpu);
  MESHCOMM_RETURN_IF_ERROR(scope.status());
  if (!stream) return gpu->allocate(bytes, std::nullopt);
  MESHCOMM_ASSIGN_OR_RETURN(const StreamState state, gpu->inspect(*stream));
  return gpu->allocate(bytes, state);
}

absl::StatusOr<std::shared_ptr<void>> borrow_pinned_stage(Device device) {
  MESHCOMM_ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::get(device));
  const DeviceScope scope(*gpu);
  MESHCOMM_RETURN_IF_ERROR(scope.status());
  return gpu->borrow_pinned_stage();
}

absl::Status keep_until_done(Owners owners, Device device, Stream stream) {
  return on_gpu(device, [&](Gpu& gpu) -> absl::Status {
    MESHCOMM_ASSIGN_OR_RETURN(const StreamState state, gpu.inspect(stream));
    const auto is_ordered = [&](const std::shared_ptr<void>& owner) { return Gpu::is_ordered_by(owner, state); };
    if (std::all_of(owners.begin(), owners.end(), is_ordered)) return absl::OkStatus();
    gpu.release_finished(false);
    MESHCOMM_ASSIGN_OR_RETURN(std::shared_ptr<Event> event, gpu.record(stream));
    return gpu.keep(std::move(owners), state, std::move(event));
  });
}

absl::Status copy_boxes(absl::Span<const BoxCopy> copies, Device device, Stream stream) {
  return on_gpu(device, [&](Gpu& gpu) { return launch_copies(gpu, copies, stream); });
}

absl::Status reduce_buffers(const Reduction& reduction, Device device, Stream stream) {
  if (reduction.inputs.size() > ReduceArgs::kMaxInputs) {
    return absl::ResourceExhaustedError(absl::StrCat("a GPU reduces at most ", ReduceArgs::kMaxInputs,
                                                     " buffers at once, not ", reduction.inputs.size(), "."));
  }
  if (reduction.outputs.empty()) return absl::OkStatus();
  const std::byte* result = reduction.inputs[0];
  absl::Span<std::byte* const> copies = reduction.outputs;
  if (reduction.inputs.size() > 1) {
    ReduceArgs args;
    args.count = reduction.count;
    args.dtype = reduction.dtype;
    args.op = reduction.op;
    args.divisor = args.input_count = static_cast<int>(reduction.inputs.size());
    args.output_count = std::min<int>(ReduceArgs::kMaxOutputs, static_cast<int>(copies.size()));
    std::copy_n(reduction.inputs.begin(), args.input_count, args.inputs);
    std::copy_n(copies.begin(), args.output_count, args.outputs);
    MESHCOMM_RETURN_IF_ERROR(on_gpu(device, [&](Gpu& gpu) { return launch_reduction(gpu, args, stream); }));
    result = copies[0];
    copies.remove_prefix(args.output_count);
  }
  for (std::byte* const output : copies) {
    MESHCOMM_RETURN_IF_ERROR(copy_flat(output, result, reduction.count * size_of(reduction.dtype), device, stream));
  }
  return absl::OkStatus();
}

absl::Status fill_buffer(std::byte* to, absl::Span<const std::byte> element, int64_t count, Device device,
                         Stream stream) {
  if (count == 0) return absl::OkStatus();
  FillArgs args{to, count * static_cast<int64_t>(element.size())};
  for (size_t at = 0; at < kWidestAccess; ++at) {
    args.pattern[(address_of(to) + at) % kWidestAccess] = element[at % element.size()];
  }
  return on_gpu(device, [&](Gpu& gpu) { return gpu.check(gpu.api().launch_fill(args, stream), "queue a fill"); });
}

absl::Status cast_buffer(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype, int64_t count,
                         Device device, Stream stream) {
  if (count == 0) return absl::OkStatus();
  if (to_dtype == from_dtype) return copy_flat(to, from, count * size_of(to_dtype), device, stream);
  MESHCOMM_RETURN_IF_ERROR(check_aligned(to, to_dtype));
  MESHCOMM_RETURN_IF_ERROR(check_aligned(from, from_dtype));
  const CastArgs args{to, from, count, to_dtype, from_dtype};
  return on_gpu(device, [&](Gpu& gpu) { return gpu.check(gpu.api().launch_cast(args, stream), "queue a cast"); });
}

absl::Status copy_between(void* to, Device to_device, const void* from, Device from_device, int64_t bytes,
                          Stream stream) {
  const Device device = from_device.is_cuda() ? from_device : to_device;
  const cudaMemcpyKind kind = !from_device.is_cuda() ? cudaMemcpyHostToDevice
                              : to_device.is_cuda()  ? cudaMemcpyDeviceToDevice
                                                     : cudaMemcpyDeviceToHost;
  MESHCOMM_RETURN_IF_ERROR(on_gpu(device, [&](Gpu& gpu) -> absl::Status {
    MESHCOMM_ASSIGN_OR_RETURN(const StreamState state, gpu.inspect(stream));
    if (state.graph == nullptr) return gpu.check(gpu.api().memcpy_async(to, from, bytes, kind, stream), "copy");
    return absl::FailedPreconditionError(
        absl::StrCat("a copy from ", to_string(from_device), " to ", to_string(to_device),
                     " waits for the stream, so it cannot be captured in a graph. Make it before the capture."));
  }));
  return synchronize(device, stream);
}

absl::Status synchronize(Device device, Stream stream) {
  return on_gpu(device, [&](Gpu& gpu) -> absl::Status {
    MESHCOMM_RETURN_IF_ERROR(gpu.check(gpu.api().stream_synchronize(stream), "finish the queued work"));
    gpu.release_finished(true);
    return absl::OkStatus();
  });
}

absl::StatusOr<std::shared_ptr<CUstream_st>> make_stream(Device device) {
  constexpr int kAboveCompute = -1;
  MESHCOMM_ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::get(device));
  const DeviceScope scope(*gpu);
  MESHCOMM_RETURN_IF_ERROR(scope.status());
  const BesideCapture beside_capture(gpu->api());
  Stream stream = nullptr;
  MESHCOMM_RETURN_IF_ERROR(gpu->check(
      gpu->api().stream_create_with_priority(&stream, cudaStreamNonBlocking, kAboveCompute), "create a stream"));
  return std::shared_ptr<CUstream_st>(stream, [gpu, fork = ForkCheck()](Stream dropped) {
    if (fork.in_child()) return;
    const DeviceScope current(*gpu);
    gpu->api().stream_destroy(dropped);
  });
}

}  // namespace meshcomm::internal::cuda
