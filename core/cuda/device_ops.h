// The GPU half of local_ops.h. In a build without the CUDA toolkit each of these gives an error that says so.
// All leave the caller's current device as it was.
#pragma once

#include "meshcomm/core/local_ops.h"

namespace meshcomm::internal::cuda {

using Owners = absl::InlinedVector<std::shared_ptr<void>, 4>;

// NotFound, with the reason, when there is no driver or no GPU to be seen. Any other error means that the machine has a
// driver which cannot be used.
absl::StatusOr<int> count_gpus();

absl::StatusOr<std::shared_ptr<void>> allocate(int64_t bytes, Device device, std::optional<Stream> stream);
// Pinned host memory of kPinnedStageBytes, through which copies to and from `device` go at the bus's full speed.
inline constexpr int64_t kPinnedStageBytes = 4 << 20;
absl::StatusOr<std::shared_ptr<void>> borrow_pinned_stage(Device device);
absl::Status keep_until_done(Owners owners, Device device, Stream stream);

absl::Status copy_boxes(absl::Span<const BoxCopy> copies, Device device, Stream stream);
absl::Status reduce_buffers(const Reduction& reduction, Device device, Stream stream);
absl::Status fill_buffer(std::byte* to, absl::Span<const std::byte> element, int64_t count, Device device,
                         Stream stream);
absl::Status cast_buffer(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype, int64_t count,
                         Device device, Stream stream);

// A flat copy between two devices, after the work on `stream`, which is the source's if both are GPUs. It is done when
// the call returns.
absl::Status copy_between(void* to, Device to_device, const void* from, Device from_device, int64_t bytes,
                          Stream stream);
absl::Status synchronize(Device device, Stream stream);

// A stream for work that communication waits for: it runs ahead of compute. It may be dropped with work on it.
absl::StatusOr<std::shared_ptr<CUstream_st>> make_stream(Device device);

}  // namespace meshcomm::internal::cuda
