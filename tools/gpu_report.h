// What `meshcomm doctor` says of the GPUs. The build picks gpu_report.cc, or no_gpu_report.cc with no CUDA toolkit.
#pragma once

#include <string>
#include <vector>

namespace meshcomm::internal {

struct Finding {
  std::string subject, text;
};

// The driver, each GPU and NCCL. It starts CUDA, so this process's later forks cannot use it.
std::vector<Finding> describe_gpus();

}  // namespace meshcomm::internal
