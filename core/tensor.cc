#include "meshcomm/core/tensor.h"

#include <ostream>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/core/local_ops.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/tensor_state.h"

namespace meshcomm {
namespace {

using internal::TensorState;

const TensorState& state_or_blank(const std::shared_ptr<TensorState>& state) {
  static const TensorState* const blank = new TensorState;
  return state ? *state : *blank;
}

bool is_row_major(Dims shape, Dims strides) {
  int64_t expected = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] != 1 && strides[dim] != expected) return false;
    expected *= shape[dim];
  }
  return true;
}

absl::StatusOr<int64_t> span_bytes(Dims shape, Dims strides, DType dtype) {
  int64_t span = 1;
  bool overflow = false;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (strides[dim] < 0) {
      return absl::InvalidArgumentError(absl::StrCat("strides ", to_string(strides), " have a negative entry."));
    }
    int64_t reach = 0;
    overflow |= __builtin_mul_overflow(std::max<int64_t>(shape[dim] - 1, 0), strides[dim], &reach);
    overflow |= __builtin_add_overflow(span, reach, &span);
  }
  if (overflow || __builtin_mul_overflow(span, size_of(dtype), &span)) {
    return absl::InvalidArgumentError(
        absl::StrCat("strides ", to_string(strides), " reach past the end of the address space."));
  }
  return span;
}

// Replaces a length of -1 by what is left of `numel`.
absl::StatusOr<Shape> complete_shape(Dims wanted, int64_t numel) {
  Shape shape(wanted.begin(), wanted.end());
  auto* const open = std::find(shape.begin(), shape.end(), -1);
  if (open == shape.end()) return shape;
  *open = 1;
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t known, internal::checked_numel(shape));
  if (known == 0) return absl::InvalidArgumentError(absl::StrCat("the -1 in ", to_string(wanted), " is ambiguous."));
  *open = numel / known;
  return shape;
}

// Strides that show the same elements, in the same order, under `shape`. Each new dim has to lie within one
// stretch of old dims that step through memory evenly.
std::optional<Shape> restride(const TensorState& old, Dims shape) {
  if (old.contiguous) return internal::row_major_strides(shape);
  Shape strides(shape.size(), 1);
  size_t old_dim = old.shape.size();
  int64_t left = 1;  // Elements of the current stretch that no new dim has taken.
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    while (left % shape[dim] != 0) {
      --old_dim;
      if (old.shape[old_dim] == 1) continue;
      if (left == 1) stride = old.strides[old_dim];
      if (old.strides[old_dim] != stride * left) return std::nullopt;
      left *= old.shape[old_dim];
    }
    strides[dim] = stride;
    stride *= shape[dim];
    left /= shape[dim];
  }
  return strides;
}

}  // namespace

absl::StatusOr<int64_t> internal::checked_nbytes(Dims shape, DType dtype) {
  if (size_of(dtype) == 0) return absl::InvalidArgumentError(absl::StrCat(to_string(dtype), " is not a dtype."));
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t numel, checked_numel(shape));
  return numel * size_of(dtype);
}

absl::StatusOr<Tensor> Tensor::empty(Dims shape, DType dtype, Device device) {
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t bytes, internal::checked_nbytes(shape, dtype));
  MESHCOMM_ASSIGN_OR_RETURN(const std::shared_ptr<void> storage, internal::allocate(bytes, device));
  return view(storage.get(), shape, dtype, device, {}, storage);
}

absl::StatusOr<Tensor> Tensor::view(void* data, Dims shape, DType dtype, Device device, Dims strides,
                                    std::shared_ptr<void> owner) {
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t bytes, internal::checked_nbytes(shape, dtype));
  if (!strides.empty() && strides.size() != shape.size()) {
    return absl::InvalidArgumentError(absl::StrCat("strides ", to_string(strides), " do not fit shape ",
                                                   to_string(shape), ": give one for each dim, or none."));
  }
  if (data == nullptr && bytes > 0 && !device.is_meta()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a view of shape ", to_string(shape), " has null data. For a tensor with no storage, use Device::meta()."));
  }
  if (device.index() < 0) return absl::InvalidArgumentError(absl::StrCat(to_string(device), " is not a device."));

  auto state = std::make_shared<TensorState>();
  state->data = device.is_meta() ? nullptr : static_cast<std::byte*>(data);
  state->numel = bytes / size_of(dtype);
  state->shape_hash = internal::hash_dims(shape);
  state->dtype = dtype;
  state->device = device;
  state->shape.assign(shape.begin(), shape.end());
  state->strides = strides.empty() ? internal::row_major_strides(shape) : Shape(strides.begin(), strides.end());
  state->owner = std::move(owner);
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t span, span_bytes(shape, state->strides, dtype));
  state->span_bytes = bytes == 0 ? 0 : span;
  state->contiguous = bytes == 0 || is_row_major(shape, state->strides);
  state->overlaps_itself = !state->contiguous && internal::overlaps_itself(shape, state->strides);
  return internal::TensorAccess::wrap(std::move(state));
}

absl::StatusOr<Tensor> Tensor::adopt(void* data, size_t count, Dims shape, DType dtype, std::shared_ptr<void> owner) {
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t numel, internal::checked_numel(shape));
  if (static_cast<size_t>(numel) != count) {
    return absl::InvalidArgumentError(
        absl::StrCat("from_vector: shape ", to_string(shape), " holds ", numel, " values, not ", count, "."));
  }
  return view(data, shape, dtype, Device::cpu(), {}, std::move(owner));
}

const Shape& Tensor::shape() const { return state_or_blank(state_).shape; }
const Shape& Tensor::strides() const { return state_or_blank(state_).strides; }
DType Tensor::dtype() const { return state_or_blank(state_).dtype; }
Device Tensor::device() const { return state_or_blank(state_).device; }
int64_t Tensor::numel() const { return state_or_blank(state_).numel; }
int64_t Tensor::nbytes() const { return numel() * size_of(dtype()); }
void* Tensor::data() const { return state_or_blank(state_).data; }
bool Tensor::is_contiguous() const { return state_or_blank(state_).contiguous; }

absl::StatusOr<Tensor> Tensor::narrow(int dim, int64_t start, int64_t length) const {
  if (!state_) return internal::empty_handle_error("Tensor");
  MESHCOMM_ASSIGN_OR_RETURN(dim, internal::normalize_dim(dim, shape()));
  if (start < 0 || length < 0 || length > shape()[dim] - start) {
    return absl::InvalidArgumentError(absl::StrCat("narrow: ", length, " entries from ", start, " do not fit dim ", dim,
                                                   " of shape ", to_string(shape()), "."));
  }
  Shape narrowed = shape();
  narrowed[dim] = length;
  const bool has_elements = state_->data != nullptr && numel() > 0 && length > 0;
  const int64_t offset = has_elements ? start * strides()[dim] * size_of(dtype()) : 0;
  return view(state_->data + offset, narrowed, dtype(), device(), strides(), state_->owner);
}

absl::StatusOr<Tensor> Tensor::transpose(int dim0, int dim1) const {
  if (!state_) return internal::empty_handle_error("Tensor");
  MESHCOMM_ASSIGN_OR_RETURN(dim0, internal::normalize_dim(dim0, shape()));
  MESHCOMM_ASSIGN_OR_RETURN(dim1, internal::normalize_dim(dim1, shape()));
  Shape swapped_shape = shape();
  Shape swapped_strides = strides();
  std::swap(swapped_shape[dim0], swapped_shape[dim1]);
  std::swap(swapped_strides[dim0], swapped_strides[dim1]);
  return view(data(), swapped_shape, dtype(), device(), swapped_strides, state_->owner);
}

absl::StatusOr<Tensor> Tensor::reshape(Dims shape) const {
  if (!state_) return internal::empty_handle_error("Tensor");
  MESHCOMM_ASSIGN_OR_RETURN(const Shape complete, complete_shape(shape, numel()));
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t count, internal::checked_numel(complete));
  if (count != numel()) {
    return absl::InvalidArgumentError(absl::StrCat("reshape: the ", numel(), " elements of ", to_string(state_->shape),
                                                   " do not fill ", to_string(shape), "."));
  }
  const std::optional<Shape> new_strides = restride(*state_, complete);
  if (!new_strides) {
    return absl::InvalidArgumentError(absl::StrCat("reshape: shape ", to_string(state_->shape), " with strides ",
                                                   to_string(strides()), " cannot be viewed as ", to_string(shape),
                                                   ". Copy it into a Tensor::empty first."));
  }
  return view(data(), complete, dtype(), device(), *new_strides, state_->owner);
}

std::string to_string(const Tensor& tensor) {
  if (internal::TensorAccess::state(tensor) == nullptr) return "no tensor";
  return absl::StrCat(to_string(tensor.dtype()), to_string(tensor.shape()), " on ", to_string(tensor.device()));
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) { return out << to_string(tensor); }

}  // namespace meshcomm
