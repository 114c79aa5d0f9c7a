#include "meshcomm/dtensor/pieces.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/core/tensor_state.h"

namespace meshcomm::internal {

absl::Status check_piece(const Pieces::Piece& piece, const Pieces& whole) {
  if (TensorAccess::state(piece.tensor) == nullptr) return empty_handle_error("Tensor");
  if (piece.tensor.dtype() == whole.dtype && lies_within({piece.offset, piece.tensor.shape()}, whole.shape)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("the piece ", to_string(piece.tensor), " at offset ",
                                                 to_string(piece.offset), " does not fit in ", to_string(whole.dtype),
                                                 to_string(whole.shape), "."));
}

bool coincide(const Pieces::Piece& a, const Pieces::Piece& b) {
  if (a.tensor.dtype() != b.tensor.dtype() || a.tensor.strides() != b.tensor.strides()) return false;
  int64_t elements = 0;
  for (size_t dim = 0; dim < a.offset.size(); ++dim)
    elements += (b.offset[dim] - a.offset[dim]) * a.tensor.strides()[dim];
  return static_cast<std::byte*>(b.tensor.data()) - static_cast<std::byte*>(a.tensor.data()) ==
         elements * size_of(a.tensor.dtype());
}

absl::StatusOr<Tensor> view_block(const Tensor& tensor, Dims corner, const Extent& block) {
  Tensor view = tensor;
  for (int dim = 0; dim < std::ssize(corner); ++dim) {
    if (block.size[dim] == tensor.shape()[dim]) continue;
    MESHCOMM_ASSIGN_OR_RETURN(view, view.narrow(dim, block.offset[dim] - corner[dim], block.size[dim]));
  }
  return view;
}

}  // namespace meshcomm::internal
