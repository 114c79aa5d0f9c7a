#include "meshcomm/core/local_ops.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/cuda/device_ops.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/tensor_state.h"

namespace meshcomm::internal {

absl::Status check_reducible(DType dtype, ReduceOp op, int inputs) {
  if (op < ReduceOp::sum || op > ReduceOp::avg) {
    return absl::InvalidArgumentError(absl::StrCat(to_string(op), " is not a reduce op."));
  }
  if (is_complex(dtype) && (op == ReduceOp::min || op == ReduceOp::max)) {
    return absl::InvalidArgumentError(
        absl::StrCat(to_string(op), " has no meaning for ", to_string(dtype), ", whose values have no order."));
  }
  if (dtype == DType::boolean && op == ReduceOp::avg && inputs > 1) {
    return absl::InvalidArgumentError("avg has no meaning for booleans. Use sum for \"or\", or product for \"and\".");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<void>> allocate(int64_t bytes, Device device, std::optional<Stream> stream) {
  if (device.is_meta()) return std::shared_ptr<void>();
  if (device.is_cuda()) return cuda::allocate(bytes, device, stream);
  // Huge pages spare a large tensor most of its page faults.
  constexpr int64_t kCacheLine = 64, kHugePage = 2 << 20;
  const int64_t alignment = bytes >= 4 * kHugePage ? kHugePage : kCacheLine;
  void* const memory = std::aligned_alloc(alignment, round_up(std::max<int64_t>(bytes, 1), alignment));
  if (memory == nullptr) return resource_error(absl::StrCat("allocate ", bytes, " bytes"), ENOMEM);
  if (alignment == kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
  return std::shared_ptr<void>(memory, std::free);
}

absl::StatusOr<Tensor> empty_for_stream(Dims shape, DType dtype, Device device, Stream stream) {
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t bytes, checked_nbytes(shape, dtype));
  MESHCOMM_ASSIGN_OR_RETURN(const std::shared_ptr<void> storage, allocate(bytes, device, stream));
  return Tensor::view(storage.get(), shape, dtype, device, {}, storage);
}

absl::Status keep_until_done(absl::Span<const Tensor> tensors, Stream stream) {
  cuda::Owners owners;
  Device device = Device::cpu();
  for (const Tensor& tensor : tensors) {
    const TensorState* const state = TensorAccess::state(tensor);
    if (state == nullptr || !state->device.is_cuda() || state->owner.use_count() == 0) continue;
    owners.push_back(state->owner);
    device = state->device;
  }
  return owners.empty() ? absl::OkStatus() : cuda::keep_until_done(std::move(owners), device, stream);
}

absl::Status copy_boxes(absl::Span<const BoxCopy> copies, Device device, Stream stream) {
  if (device.is_cuda()) return cuda::copy_boxes(copies, device, stream);
  copy_all_on_cpu(copies);
  return absl::OkStatus();
}

absl::Status reduce_buffers(const Reduction& reduction, Device device, Stream stream) {
  if (device.is_cuda()) return cuda::reduce_buffers(reduction, device, stream);
  reduce_on_cpu(reduction);
  return absl::OkStatus();
}

absl::Status fill_buffer(std::byte* to, absl::Span<const std::byte> element, int64_t count, Device device,
                         Stream stream) {
  if (device.is_cuda()) return cuda::fill_buffer(to, element, count, device, stream);
  copy_on_cpu(plan_copy(to, {1}, element.data(), {0}, {count}, static_cast<int64_t>(element.size())));
  return absl::OkStatus();
}

absl::Status cast_buffer(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype, int64_t count,
                         Device device, Stream stream) {
  if (device.is_cuda()) return cuda::cast_buffer(to, to_dtype, from, from_dtype, count, device, stream);
  cast_on_cpu(to, to_dtype, from, from_dtype, count);
  return absl::OkStatus();
}

}  // namespace meshcomm::internal
