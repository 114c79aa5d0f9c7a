#include "meshcomm/core/cuda/device_ops.h"

namespace meshcomm::internal::cuda {
namespace {

constexpr char kNotBuilt[] =
    "this meshcomm was built without CUDA. Install the CUDA toolkit and NCCL, and build it again.";

absl::Status not_built() { return absl::FailedPreconditionError(kNotBuilt); }

}  // namespace

absl::StatusOr<int> count_gpus() { return absl::NotFoundError(kNotBuilt); }
absl::StatusOr<std::shared_ptr<void>> allocate(int64_t, Device, std::optional<Stream>) { return not_built(); }
absl::StatusOr<std::shared_ptr<void>> borrow_pinned_stage(Device) { return not_built(); }
absl::Status keep_until_done(Owners, Device, Stream) { return not_built(); }  // NOLINT(performance-*)
absl::Status copy_boxes(absl::Span<const BoxCopy>, Device, Stream) { return not_built(); }
absl::Status reduce_buffers(const Reduction&, Device, Stream) { return not_built(); }
absl::Status fill_buffer(std::byte*, absl::Span<const std::byte>, int64_t, Device, Stream) { return not_built(); }
absl::Status cast_buffer(std::byte*, DType, const std::byte*, DType, int64_t, Device, Stream) { return not_built(); }
absl::Status copy_between(void*, Device, const void*, Device, int64_t, Stream) { return not_built(); }
absl::Status synchronize(Device, Stream) { return not_built(); }
absl::StatusOr<std::shared_ptr<CUstream_st>> make_stream(Device) { return not_built(); }

}  // namespace meshcomm::internal::cuda
