#include "meshcomm/collectives/cuda_path.h"
#include "meshcomm/core/cuda/device_ops.h"

namespace meshcomm::internal {
namespace {

absl::Status not_built() { return absl::FailedPreconditionError(cuda::count_gpus().status().message()); }

}  // namespace

absl::StatusOr<std::unique_ptr<CudaPath>> make_cuda_path(Channel&) { return not_built(); }
absl::Status check_cuda_batch(const Batch&, absl::Span<const OpView>, Device) { return not_built(); }

}  // namespace meshcomm::internal
