// Tensors that hold a block of a larger one.
#pragma once

#include "meshcomm/dtensor/box_index.h"
#include "meshcomm/dtensor/state_dict.h"

namespace meshcomm::internal {

// Whether `piece` can be a part of `whole`.
absl::Status check_piece(const Pieces::Piece& piece, const Pieces& whole);

// Whether the elements that two pieces of one tensor have in common lie at the same addresses.
bool coincide(const Pieces::Piece& a, const Pieces::Piece& b);

// The view of `block`, given a tensor that holds it and that tensor's corner in the whole.
absl::StatusOr<Tensor> view_block(const Tensor& tensor, Dims corner, const Extent& block);
inline absl::StatusOr<Tensor> view_box(const Tensor& local, const Box& box) {
  return view_block(local, Shape(box.size.size()), {box.local_offset, box.size});
}

}  // namespace meshcomm::internal
