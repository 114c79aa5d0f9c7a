// Turns copies and reductions into kernel launches. The GPU must be the current device.
#pragma once

#include "meshcomm/core/cuda/gpu.h"

namespace meshcomm::internal::cuda {

// Refuses what would be a misaligned access, a fault that ends all work on the device.
absl::Status check_aligned(const void* data, DType dtype);

// One launch, or as few as will hold the boxes.
absl::Status launch_copies(Gpu& gpu, absl::Span<const BoxCopy> copies, Stream stream);

// Sets args.is_aligned, and launches unless there are no elements.
absl::Status launch_reduction(Gpu& gpu, ReduceArgs& args, Stream stream);

}  // namespace meshcomm::internal::cuda
