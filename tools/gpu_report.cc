#include "meshcomm/tools/gpu_report.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"
#include "meshcomm/backends/nccl/nccl_api.h"
#include "meshcomm/core/cuda/cuda_api.h"
#include "meshcomm/core/cuda/device_ops.h"

namespace meshcomm::internal {
namespace {

std::string describe_driver(const cuda::CudaApi& api) {
  const auto text = [](int version) { return absl::StrCat("CUDA ", version / 1000, ".", version % 1000 / 10); };
  int version = 0;
  api.driver_get_version(&version);
  return absl::StrCat(version == 0 ? "none" : "for " + text(version), "; this build uses ", text(CUDART_VERSION));
}

std::string describe_gpu(const cuda::CudaApi& api, int index) {
  cudaDeviceProp gpu{};
  if (const cudaError_t error = api.get_device_properties(&gpu, index)) return api.get_error_string(error);
  return absl::StrCat(gpu.name, ", sm_", gpu.major, gpu.minor, ", ", gpu.totalGlobalMem >> 20, " MiB");
}

std::string describe_nccl() {
  const absl::StatusOr<const nccl::NcclApi*> api = nccl::load_nccl_api();
  if (!api.ok()) return std::string(api.status().message());
  Dl_info library{};
  dladdr(reinterpret_cast<void*>((*api)->get_unique_id), &library);
  return absl::StrCat(nccl::version_text((*api)->version), ", from ", library.dli_fname);
}

}  // namespace

std::vector<Finding> describe_gpus() {
  const absl::StatusOr<const cuda::CudaApi*> api = cuda::load_cuda_api();
  if (!api.ok()) return {{"GPUs", std::string(api.status().message())}};
  const absl::StatusOr<int> count = cuda::count_gpus();
  std::vector<Finding> findings = {
      {"Driver", describe_driver(**api)},
      {"GPUs", count.ok() ? absl::StrCat(*count) : absl::StrCat("none: ", count.status().message())}};
  for (int index = 0; index < count.value_or(0); ++index) {
    findings.push_back({absl::StrCat("  cuda:", index), describe_gpu(**api, index)});
  }
  findings.push_back({"NCCL", describe_nccl()});
  return findings;
}

}  // namespace meshcomm::internal
