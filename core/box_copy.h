#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "meshcomm/core/bulk_copy.h"
#include "meshcomm/core/tensor.h"

namespace meshcomm::internal {

// A copy between two strided views that do not overlap, in its simplest form: gapless runs, repeated along axes.
struct BoxCopy {
  using Axis = CopyAxis;
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  int64_t run_bytes = 0;              // 0 when there is nothing to copy.
  absl::InlinedVector<Axis, 6> axes;  // The target's finest first. None for a flat copy.

  int64_t bytes() const;
};

// Strides count elements. The axes depend only on the shape and strides, so a plan can be given new pointers.
BoxCopy plan_copy(void* to, Dims to_strides, const void* from, Dims from_strides, Dims shape, int64_t element_bytes);
BoxCopy plan_copy(const Tensor& to, const Tensor& from);

// Visits copies of at most `most_bytes` that together are `copy`. A run is cut at multiples of `most_bytes`.
void for_each_part(const BoxCopy& copy, int64_t most_bytes, absl::FunctionRef<void(const BoxCopy&)> visit);

void copy_on_cpu(const BoxCopy& copy);
// The same for many. If they come to more than a cache holds, long stretches are written past it.
void copy_all_on_cpu(absl::Span<const BoxCopy> copies);

}  // namespace meshcomm::internal
