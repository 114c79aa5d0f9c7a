#include "bench/perf/raw_gpu.h"

namespace meshcomm::bench {

absl::StatusOr<std::unique_ptr<RawGpu>> RawGpu::create(Device) {
  return absl::FailedPreconditionError("this build has no GPU backend. Build it where CUDA and NCCL are installed.");
}

}  // namespace meshcomm::bench
