// What one member holds of an entry of a StateDict, of whichever kind, for saving and for loading. Unlike a Transfer's
// Inventory, the entries may be on any mix of devices.
#pragma once

#include <cstdint>
#include <vector>

#include "meshcomm/dtensor/box_index.h"
#include "meshcomm/dtensor/state_dict.h"

namespace meshcomm::internal {

struct Holding {
  // One of this member's tensors, and the boxes of the whole that it holds.
  struct Part {
    Tensor tensor;
    std::vector<Box> boxes;
  };

  Shape shape;
  DType dtype;
  std::vector<Part> parts;
  const void* handle = nullptr;  // Tells apart the entries of which this member holds nothing.

  static absl::StatusOr<Holding> of(const AnyTensor& entry);

  // Equal for tied entries, which hold the same boxes in the same memory, or in the same meta tensor.
  using TieKey = std::vector<int64_t>;
  TieKey tie_key() const;
};

// The view of `block`, given a tensor that holds it and that tensor's corner in the whole.
absl::StatusOr<Tensor> view_block(const Tensor& tensor, Dims corner, const Extent& block);
inline absl::StatusOr<Tensor> view_box(const Tensor& local, const Box& box) {
  return view_block(local, Shape(box.size.size()), {box.local_offset, box.size});
}

}  // namespace meshcomm::internal
