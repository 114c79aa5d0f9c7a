#include "meshcomm/tools/gpu_report.h"

namespace meshcomm::internal {

std::vector<Finding> describe_gpus() { return {{"GPUs", "not looked for: this build has no CUDA and no NCCL."}}; }

}  // namespace meshcomm::internal
