#include "meshcomm/checkpoint/host_stage.h"

#include "meshcomm/dtensor/pieces.h"

namespace meshcomm::internal {

absl::StatusOr<std::byte*> HostStage::memory_for(Device device) {
  std::shared_ptr<void>& memory = device.is_cuda() ? pinned_ : pageable_;
  if (!memory) {
    MESHCOMM_ASSIGN_OR_RETURN(memory, device.is_cuda() ? cuda::borrow_pinned_stage(device) : allocate(kBytes, device));
  }
  return static_cast<std::byte*>(memory.get());
}

absl::Status HostStage::for_each_run(const Tensor& tensor, Stream stream,
                                     absl::FunctionRef<absl::Status(std::string_view)> consume) {
  if (tensor.numel() == 0) return absl::OkStatus();
  const Shape origin(tensor.shape().size());
  for (const Extent& block : split({origin, tensor.shape()}, kBytes / size_of(tensor.dtype()))) {
    MESHCOMM_ASSIGN_OR_RETURN(Tensor run, view_block(tensor, origin, block));
    if (!run.device().is_cpu() || !run.is_contiguous()) {
      MESHCOMM_ASSIGN_OR_RETURN(std::byte* const memory, memory_for(run.device()));
      MESHCOMM_ASSIGN_OR_RETURN(Tensor staged, Tensor::view(memory, run.shape(), run.dtype(), Device::cpu()));
      MESHCOMM_RETURN_IF_ERROR(staged.copy_from(run, {.stream = stream}));
      run = std::move(staged);
    }
    MESHCOMM_RETURN_IF_ERROR(consume({static_cast<const char*>(run.data()), static_cast<size_t>(run.nbytes())}));
  }
  return absl::OkStatus();
}

}  // namespace meshcomm::internal
