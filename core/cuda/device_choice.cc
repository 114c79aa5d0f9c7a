#include "meshcomm/core/cuda/device_choice.h"

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/cuda/device_ops.h"

namespace meshcomm::internal {
namespace {

constexpr char kUseTheCpu[] = "set MESHCOMM_DEVICE=cpu to run on the CPU.";

std::string first_word(const std::filesystem::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

// Asks the kernel, which knows even when there is no driver.
bool has_nvidia_gpu() {
  std::error_code ignored;
  for (const auto& slot : std::filesystem::directory_iterator("/sys/bus/pci/devices", ignored)) {
    const bool is_nvidia = first_word(slot.path() / "vendor") == "0x10de";
    if (is_nvidia && first_word(slot.path() / "class").starts_with("0x03")) return true;
  }
  return std::filesystem::exists("/dev/nvidiactl", ignored);
}

absl::StatusOr<Device> gpu_for_rank(int gpus, int local_rank, int local_size) {
  // A launcher may show each rank only its own GPU. With NCCL_HOSTID, ranks may pose as hosts and share one.
  const bool is_arranged = (gpus == 1 && read_variable("CUDA_VISIBLE_DEVICES")) || read_variable("NCCL_HOSTID");
  if (local_size <= gpus || is_arranged) return Device::cuda(local_rank % gpus);
  return absl::FailedPreconditionError(
      absl::StrCat("this host has ", local_size, " ranks but ", gpus, gpus == 1 ? " GPU" : " GPUs",
                   ", and NCCL needs one for each rank. Start fewer ranks, or ", kUseTheCpu));
}

}  // namespace

absl::StatusOr<Device> choose_device(std::optional<Device> wanted, const Settings& settings, int local_rank,
                                     int local_size, const Log& log) {
  if (wanted && wanted->is_meta())
    return absl::InvalidArgumentError("a world's device cannot be meta, which has no storage.");
  if (wanted ? wanted->is_cpu() : settings.device == DeviceKind::cpu) return Device::cpu();

  const absl::StatusOr<int> gpus = cuda::count_gpus();
  if (!gpus.ok()) {
    const std::string reason(gpus.status().message());
    if (wanted) return absl::FailedPreconditionError(absl::StrCat("cannot use ", to_string(*wanted), ": ", reason));
    if (settings.device || !absl::IsNotFound(gpus.status())) {
      return absl::FailedPreconditionError(absl::StrCat("cannot use a GPU: ", reason, " Or ", kUseTheCpu));
    }
    if (local_rank == 0 && has_nvidia_gpu()) {
      log.write(LogLevel::warning, absl::StrCat("this machine has a GPU, but the job runs on the CPU: ", reason,
                                                " Set MESHCOMM_DEVICE=cpu to silence this."));
    }
    return Device::cpu();
  }
  if (!wanted) return gpu_for_rank(*gpus, local_rank, local_size);
  if (wanted->index() >= 0 && wanted->index() < *gpus) return *wanted;
  return absl::InvalidArgumentError(
      absl::StrCat("there is no ", to_string(*wanted), ": this process sees GPUs 0 to ", *gpus - 1, "."));
}

}  // namespace meshcomm::internal
