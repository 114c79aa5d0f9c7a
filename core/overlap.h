// Whether views share memory.
#pragma once

#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "meshcomm/core/tensor_state.h"

namespace meshcomm::internal {

// False when each dim steps past all that the finer dims cover, as in any view made by narrow, transpose and
// reshape. Other strides count as overlapping.
bool overlaps_itself(Dims shape, Dims strides);
absl::Status self_overlap_error(const TensorState& output);

// Whether the two name the same elements in the same order.
bool same_view(const TensorState& a, const TensorState& b);

bool interleaved_views_overlap(const TensorState& a, const TensorState& b);

// Whether two tensors on one device share a byte. Two column ranges of one matrix do not.
inline bool overlap(const TensorState& a, const TensorState& b) {
  if (a.numel == 0 || b.numel == 0) return false;
  if (a.data + a.span_bytes <= b.data || b.data + b.span_bytes <= a.data) return false;
  return (a.contiguous && b.contiguous) || interleaved_views_overlap(a, b);
}

struct MemoryUse {
  const TensorState* tensor;
  bool writes;
};

// The indices, lower first, of two uses that share memory which one of them writes, and that `may_share` does not
// excuse. It is asked only about uses whose spans meet.
std::optional<std::pair<size_t, size_t>> find_conflict(absl::Span<const MemoryUse> uses,
                                                       absl::FunctionRef<bool(size_t, size_t)> may_share);

}  // namespace meshcomm::internal
