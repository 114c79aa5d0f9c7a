#include "meshcomm/checkpoint/holdings.h"

#include "meshcomm/core/errors.h"
#include "meshcomm/core/tensor_state.h"
#include "meshcomm/dtensor/dtensor_state.h"

namespace meshcomm::internal {
namespace {

Holding::Part part_at(const Tensor& tensor, const Shape& offset) {
  return {tensor, {{offset, tensor.shape(), Shape(offset.size())}}};
}

absl::StatusOr<Holding> holding_of(const Tensor& tensor) {
  if (TensorAccess::state(tensor) == nullptr) return empty_handle_error("Tensor");
  return Holding{tensor.shape(), tensor.dtype(), {part_at(tensor, Shape(tensor.shape().size()))}};
}

absl::StatusOr<Holding> holding_of(const DTensor& tensor) {
  const DTensorState* const state = DTensorState::of(tensor);
  if (state == nullptr) return empty_handle_error("DTensor");
  if (!tensor.mesh().coordinate()) return Holding{tensor.shape(), tensor.dtype(), {}, state};
  return Holding{tensor.shape(), tensor.dtype(), {{state->local, tensor.layout().boxes(tensor.mesh().world().rank())}}};
}

absl::StatusOr<Holding> holding_of(const Pieces& pieces) {
  MESHCOMM_RETURN_IF_ERROR(checked_nbytes(pieces.shape, pieces.dtype).status());
  Holding holding{pieces.shape, pieces.dtype, {}, pieces.pieces.empty() ? &pieces : nullptr};
  for (const Pieces::Piece& piece : pieces.pieces) {
    MESHCOMM_RETURN_IF_ERROR(check_piece(piece, pieces));
    holding.parts.push_back(part_at(piece.tensor, piece.offset));
  }
  return holding;
}

}  // namespace

absl::StatusOr<Holding> Holding::of(const AnyTensor& entry) {
  return std::visit([](const auto& tensor) { return holding_of(tensor); }, entry);
}

Holding::TieKey Holding::tie_key() const {
  TieKey key = {reinterpret_cast<intptr_t>(handle), static_cast<int64_t>(dtype)};
  const auto append = [&](Dims values) {
    key.push_back(std::ssize(values));
    key.insert(key.end(), values.begin(), values.end());
  };
  append(shape);
  for (const auto& [tensor, boxes] : parts) {
    const void* const memory = tensor.data() != nullptr ? tensor.data() : TensorAccess::state(tensor);
    append({reinterpret_cast<intptr_t>(memory), tensor.device().is_cuda(), tensor.device().index(), std::ssize(boxes)});
    append(tensor.shape());
    if (!tensor.is_contiguous()) append(tensor.strides());
    for (const Box& box : boxes) {
      append(box.offset);
      append(box.size);
    }
  }
  return key;
}

}  // namespace meshcomm::internal
