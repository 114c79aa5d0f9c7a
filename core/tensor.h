#pragma once

#include <algorithm>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "meshcomm/core/call_options.h"
#include "meshcomm/core/device.h"
#include "meshcomm/core/dtype.h"
#include "meshcomm/core/shape.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm {
namespace internal {
struct TensorState;
struct TensorAccess;
}  // namespace internal

// A strided view of memory. It does no arithmetic. Copies of a Tensor share its storage.
class Tensor {
 public:
  Tensor() = default;

  // Row-major and uninitialised.
  static absl::StatusOr<Tensor> empty(Dims shape, DType dtype, Device device = Device::cpu());
  // Strides count elements, row-major when empty. `owner` lives as long as the view or a call on it.
  static absl::StatusOr<Tensor> view(void* data, Dims shape, DType dtype, Device device, Dims strides = {},
                                     std::shared_ptr<void> owner = {});
  // A CPU tensor that owns `values`. T is bool, an integer, float, double or a std::complex.
  template <typename T>
  static absl::StatusOr<Tensor> from_vector(std::vector<T> values, Dims shape);

  const Shape& shape() const;
  const Shape& strides() const;
  DType dtype() const;
  Device device() const;
  int64_t numel() const;
  int64_t nbytes() const;  // numel() times the element's size, whatever the strides.
  void* data() const;
  bool is_contiguous() const;  // Row-major with no gaps.

  // Views of the same storage. A negative dim counts from the end.
  absl::StatusOr<Tensor> narrow(int dim, int64_t start, int64_t length) const;
  absl::StatusOr<Tensor> transpose(int dim0, int dim1) const;
  absl::StatusOr<Tensor> reshape(Dims shape) const;  // A view, or an error; never a copy. One length may be -1.

  // Shapes and dtypes must be equal. A copy that involves the host is done when the call returns; one within
  // a GPU is queued on the stream.
  absl::Status copy_from(const Tensor& source, const CallOptions& options = {}) const;
  // This tensor itself if it is on `device`, otherwise a row-major copy there.
  absl::StatusOr<Tensor> to(Device device, const CallOptions& options = {}) const;
  template <typename T>
  absl::StatusOr<std::vector<T>> to_vector(const CallOptions& options = {}) const;  // Row-major.

 private:
  friend struct internal::TensorAccess;
  static absl::StatusOr<Tensor> adopt(void* data, size_t count, Dims shape, DType dtype, std::shared_ptr<void> owner);
  absl::Status check_readable_as(DType dtype) const;
  absl::Status read_into(void* values, const CallOptions& options) const;

  std::shared_ptr<internal::TensorState> state_;
};

std::string to_string(const Tensor& tensor);  // "float32[2,3] on cpu"
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

template <typename T>
absl::StatusOr<Tensor> Tensor::from_vector(std::vector<T> values, Dims shape) {
  using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;  // std::vector<bool> packs bits.
  auto owner = std::make_shared<std::vector<Stored>>();
  if constexpr (std::is_same_v<T, bool>) {
    owner->assign(values.begin(), values.end());
  } else {
    *owner = std::move(values);
  }
  return adopt(owner->data(), owner->size(), shape, internal::dtype_of<T>(), owner);
}

template <typename T>
absl::StatusOr<std::vector<T>> Tensor::to_vector(const CallOptions& options) const {
  MESHCOMM_RETURN_IF_ERROR(check_readable_as(internal::dtype_of<T>()));
  std::vector<std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>> values(numel());
  MESHCOMM_RETURN_IF_ERROR(read_into(values.data(), options));
  if constexpr (std::is_same_v<T, bool>) {
    return std::vector<bool>(values.begin(), values.end());
  } else {
    return values;
  }
}

}  // namespace meshcomm
