#pragma once

#include "absl/status/statusor.h"
#include "meshcomm/core/shape.h"

namespace meshcomm::internal {

inline constexpr size_t kMaxDims = 64;

// The number of elements, or why no tensor can have this shape. Sixteen times the result fits an int64_t.
absl::StatusOr<int64_t> checked_numel(Dims shape);

Shape row_major_strides(Dims shape);

// `dim` counted from the front, where a negative one counts from the end.
absl::StatusOr<int> normalize_dim(int dim, Dims shape);

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

}  // namespace meshcomm::internal
