#pragma once

#include <iosfwd>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "meshcomm/core/tensor.h"
#include "meshcomm/dtensor/layout.h"
#include "meshcomm/mesh/device_mesh.h"

namespace meshcomm {
namespace internal {
struct DTensorState;
}

// A tensor spread over a mesh: a Layout, and this rank's part. Copies share the storage. A result may share its
// source's only where that is said.
class DTensor {
 public:
  DTensor() = default;

  // Collective over the mesh. Only `source` needs the values, on any device; the others may pass a meta tensor of the
  // same shape and dtype. A GroupRank counts through the mesh row-major. The shards land on the world's device.
  static absl::StatusOr<DTensor> distribute(const Tensor& tensor, const DeviceMesh& mesh, Placements placements,
                                            Rank source = GroupRank(0), const CallOptions& options = {});
  // These three never communicate. A rank outside the mesh gets a DTensor with no local part. `local` is not copied.
  static absl::StatusOr<DTensor> from_local(Tensor local, const DeviceMesh& mesh, Placements placements, Dims shape);
  static absl::StatusOr<DTensor> empty(const DeviceMesh& mesh, Placements placements, Dims shape, DType dtype,
                                       Stream stream = nullptr);
  static absl::StatusOr<DTensor> meta(const DeviceMesh& mesh, Placements placements, Dims shape, DType dtype);

  const DeviceMesh& mesh() const;
  const Layout& layout() const;
  const Shape& shape() const;
  DType dtype() const;
  absl::StatusOr<Tensor> to_local() const;  // The storage itself. An error outside the mesh.

  // Collective over the mesh. Any placements can be reached, Partial included.
  absl::StatusOr<Tensor> full_tensor(const CallOptions& options = {}) const;
  absl::StatusOr<DTensor> redistribute(Placements placements, const CallOptions& options = {}) const;
  // Collective over both meshes, which are of one world and may overlap or not. Shards travel straight to their new
  // owners. copy_from writes into existing storage and, once warm, allocates nothing; a meta target gets storage.
  absl::StatusOr<DTensor> redistribute(const DeviceMesh& to, Placements placements,
                                       const CallOptions& options = {}) const;
  absl::Status copy_from(const DTensor& source, const CallOptions& options = {}) const;

  // Declared so that the compiler's error quotes the advice.
  template <typename call_full_tensor_or_redistribute_first = void>
  operator Tensor() const = delete;  // A DTensor is not a Tensor: call full_tensor() or redistribute() first.

 private:
  friend struct internal::DTensorState;
  std::shared_ptr<const internal::DTensorState> state_;
};

std::string to_string(const DTensor& tensor);  // "float32[8,3] as R,S(0) on dp=2,tp=2"
std::ostream& operator<<(std::ostream& out, const DTensor& tensor);

}  // namespace meshcomm
