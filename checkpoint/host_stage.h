#pragma once

#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "meshcomm/core/cuda/device_ops.h"
#include "meshcomm/core/tensor.h"

namespace meshcomm::internal {

// Host memory that a tensor's elements pass through when they cannot be used where they lie. For a GPU it is pinned.
class HostStage {
 public:
  static constexpr int64_t kBytes = cuda::kPinnedStageBytes;

  absl::StatusOr<std::byte*> memory_for(Device device);

  // Shows `consume` the tensor's elements, row-major, in runs of at most kBytes. Each is valid until it returns.
  absl::Status for_each_run(const Tensor& tensor, Stream stream,
                            absl::FunctionRef<absl::Status(std::string_view)> consume);

 private:
  std::shared_ptr<void> pageable_, pinned_;  // Each is allocated when it is first needed.
};

}  // namespace meshcomm::internal
