#include <algorithm>

#include "meshcomm/core/cuda/kernel_code.h"
#include "meshcomm/core/cuda/kernels.h"

namespace meshcomm::internal::cuda {
namespace {

// A launch costs more the larger its parameters are, and most plans have few boxes.
using FewCopies = CopyArgsFor<16, 32>;

template <class Args>
__global__ void __launch_bounds__(kThreadsPerBlock) kernel(const __grid_constant__ Args args) {
  run_thread(args, blockIdx.x, threadIdx.x);
}

// A grid has room for 2^31 blocks of at least half a kilobyte each, which is more than any GPU's memory.
template <class Args>
cudaError_t launch(const Args& args, cudaStream_t stream) {
  void* parameters[] = {const_cast<Args*>(&args)};
  return cudaLaunchKernel(kernel<Args>, static_cast<unsigned>(block_count(args)), kThreadsPerBlock, parameters, 0,
                          stream);
}

template <class... Args>
cudaError_t load() {
  cudaFuncAttributes attributes;
  for (const cudaError_t error : {cudaFuncGetAttributes(&attributes, kernel<Args>)...}) {
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t load_kernels() { return load<FewCopies, CopyArgs, ReduceArgs, FillArgs, CastArgs>(); }

cudaError_t launch_copy(const CopyArgs& args, cudaStream_t stream) {
  if (args.box_count > FewCopies::kMaxBoxes || args.axis_count > FewCopies::kMaxAxes) return launch(args, stream);
  FewCopies few{args.box_count, args.axis_count, args.tiles};
  std::copy_n(args.boxes, args.box_count, few.boxes);
  std::copy_n(args.axes, args.axis_count, few.axes);
  return launch(few, stream);
}

cudaError_t launch_reduce(const ReduceArgs& args, cudaStream_t stream) { return launch(args, stream); }
cudaError_t launch_fill(const FillArgs& args, cudaStream_t stream) { return launch(args, stream); }
cudaError_t launch_cast(const CastArgs& args, cudaStream_t stream) { return launch(args, stream); }

}  // namespace meshcomm::internal::cuda
