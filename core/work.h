#pragma once

#include <memory>

#include "absl/status/status.h"
#include "meshcomm/core/call_options.h"

namespace meshcomm {
namespace internal {
class WorkState;
}

// Operations in flight. Their tensors stay alive until they end, even if this is dropped. Any thread may wait.
class Work {
 public:
  Work() = default;
  explicit Work(std::shared_ptr<internal::WorkState> state) : state_(std::move(state)) {}

  bool done() const;                          // True once wait() would not block.
  absl::Status wait() const;                  // Blocks the host until the data is there.
  absl::Status wait_on(Stream stream) const;  // Orders a CUDA stream after it. For CPU tensors, the same as wait().

 private:
  std::shared_ptr<internal::WorkState> state_;
};

}  // namespace meshcomm
