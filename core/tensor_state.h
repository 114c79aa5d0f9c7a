#pragma once

#include <cstddef>
#include <memory>

#include "meshcomm/core/tensor.h"

namespace meshcomm::internal {

// What all copies of a Tensor handle share. What a small call needs is worked out once, when the view is made.
struct TensorState {
  std::byte* data = nullptr;
  int64_t numel = 0;
  int64_t span_bytes = 0;  // From `data` to the end of the last element.
  uint64_t shape_hash = 0;
  DType dtype = DType::float32;
  Device device = Device::meta();
  bool contiguous = true;
  bool overlaps_itself = false;
  Shape shape, strides;
  std::shared_ptr<void> owner;
};

struct TensorAccess {
  // Null for a default-constructed Tensor.
  static TensorState* state(const Tensor& tensor) { return tensor.state_.get(); }
  static Tensor wrap(std::shared_ptr<TensorState> state) {
    Tensor tensor;
    tensor.state_ = std::move(state);
    return tensor;
  }
};

// The size of a row-major tensor, or why there can be none.
absl::StatusOr<int64_t> checked_nbytes(Dims shape, DType dtype);

}  // namespace meshcomm::internal
