// The real entries of CudaApi that need nvcc.
#pragma once

#include <cuda_runtime_api.h>

#include "meshcomm/core/cuda/kernel_args.h"

namespace meshcomm::internal::cuda {

cudaError_t load_kernels();
cudaError_t launch_copy(const CopyArgs& args, cudaStream_t stream);
cudaError_t launch_reduce(const ReduceArgs& args, cudaStream_t stream);
cudaError_t launch_fill(const FillArgs& args, cudaStream_t stream);
cudaError_t launch_cast(const CastArgs& args, cudaStream_t stream);

}  // namespace meshcomm::internal::cuda
