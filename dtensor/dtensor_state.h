#pragma once

#include "meshcomm/dtensor/dtensor.h"
#include "meshcomm/mesh/mesh_state.h"

namespace meshcomm::internal {

// What a DTensor refers to.
struct DTensorState {
  DeviceMesh mesh;
  Layout layout;  // On the mesh's grid, except for the source of distribute(), which is on one of its ranks.
  DType dtype;
  Tensor local = {};  // Default-constructed on a rank outside the layout.

  // Null for a default-constructed DTensor.
  static const DTensorState* of(const DTensor& tensor) { return tensor.state_.get(); }
  static DTensor wrap(DTensorState state) {
    DTensor tensor;
    tensor.state_ = std::make_shared<const DTensorState>(std::move(state));
    return tensor;
  }
};

// From World::empty if `device` is the world's, since that memory moves fastest.
absl::StatusOr<Tensor> empty_on(const World& world, Device device, Dims shape, DType dtype, Stream stream);

// The same for memory that will be used on streams not yet known.
absl::StatusOr<Tensor> empty_for_any_stream(const World& world, Device device, Dims shape, DType dtype);

// Gives a meta tensor row-major storage, which every copy of its handle then has.
absl::Status give_storage(const Tensor& meta, const World& world, Device device, Stream stream);

}  // namespace meshcomm::internal
