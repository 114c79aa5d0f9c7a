// What one member holds of an entry of a StateDict, of whichever kind, for saving and for loading. Unlike a Transfer's
// Inventory, the entries may be on any mix of devices.
#pragma once

#include <cstdint>
#include <vector>

#include "meshcomm/dtensor/pieces.h"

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

}  // namespace meshcomm::internal
