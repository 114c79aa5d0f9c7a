#include "meshcomm/core/cuda/device_ops.h"

namespace meshcomm::internal::cuda {
namespace {

absl::Status not_built() {
  return absl::FailedPreconditionError(
      "this meshcomm was built without CUDA. Install the CUDA toolkit and NCCL, and build it again.");
}

}  // namespace

absl::StatusOr<std::shared_ptr<void>> allocate(int64_t, Device) { return not_built(); }
absl::Status copy_boxes(absl::Span<const BoxCopy>, Device, Stream) { return not_built(); }
absl::Status reduce_buffers(const Reduction&, Device, Stream) { return not_built(); }
absl::Status fill_buffer(std::byte*, absl::Span<const std::byte>, int64_t, Device, Stream) { return not_built(); }
absl::Status cast_buffer(std::byte*, DType, const std::byte*, DType, int64_t, Device, Stream) { return not_built(); }
absl::Status copy_between(void*, Device, const void*, Device, int64_t, Stream) { return not_built(); }

}  // namespace meshcomm::internal::cuda
