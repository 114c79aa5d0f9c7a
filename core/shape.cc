#include "meshcomm/core/shape.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm {

std::string to_string(Dims shape) { return absl::StrCat("[", absl::StrJoin(shape, ","), "]"); }

namespace internal {

absl::StatusOr<int64_t> checked_numel(Dims shape) {
  constexpr int64_t kMaxElements = int64_t{1} << 58;
  if (shape.size() > kMaxDims) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a shape of ", shape.size(), " dims is past the limit of ", kMaxDims, "."));
  }
  // Zeros are skipped, so that the strides of an empty tensor cannot overflow either.
  int64_t product = 1;
  bool empty = false;
  for (const int64_t length : shape) {
    if (length < 0) {
      return absl::InvalidArgumentError(absl::StrCat("shape ", to_string(shape), " has a negative length."));
    }
    empty |= length == 0;
    if (__builtin_mul_overflow(product, std::max<int64_t>(length, 1), &product) || product > kMaxElements) {
      return absl::ResourceExhaustedError(
          absl::StrCat("shape ", to_string(shape), " is past the limit of 2^58 elements."));
    }
  }
  return empty ? 0 : product;
}

Shape row_major_strides(Dims shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

absl::StatusOr<int> normalize_dim(int dim, Dims shape) {
  const int count = static_cast<int>(shape.size());
  if (dim < -count || dim >= count) {
    return absl::InvalidArgumentError(absl::StrCat("dim ", dim, " is out of range for shape ", to_string(shape), "."));
  }
  return dim < 0 ? dim + count : dim;
}

}  // namespace internal
}  // namespace meshcomm
