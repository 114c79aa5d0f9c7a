#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "meshcomm/core/shape.h"
#include "meshcomm/dtensor/placement.h"

namespace meshcomm::internal {

// Consecutive indices along one tensor dim: from `offset` in a whole, and from `local_offset` in a part of it.
struct Run {
  int64_t offset, length, local_offset;

  int64_t end() const { return offset + length; }
};
using Runs = absl::InlinedVector<Run, 1>;  // None is empty, and both offsets increase.

inline int64_t total_length(const Runs& runs) {
  int64_t total = 0;
  for (const Run& run : runs) total += run.length;
  return total;
}

// How one Shard divides a dim's `length` indices among the parts of a mesh dim.
class Cut {
 public:
  // `shard` arrives already checked.
  Cut(int mesh_dim, int parts, Shard shard);

  int mesh_dim() const { return mesh_dim_; }
  int parts() const { return parts_; }
  const Shard& shard() const { return shard_; }
  bool divides_like(const Cut& other) const;

  Runs runs(int64_t length, int part) const;
  // Calls `visit` for the parts that have any of the indices from `begin` to `end`, perhaps more than once for each.
  void find_parts(int64_t length, int64_t begin, int64_t end, absl::FunctionRef<void(int)> visit) const;

 private:
  int64_t chunk_length(int64_t length) const;

  int mesh_dim_;
  int parts_;
  Shard shard_;
  std::vector<int64_t> ends_;  // Where each of Shard::sizes or Shard::segments ends.
};

// Calls `visit(a, b, offset, length)` for each stretch of offsets that a run of each list has, in order.
template <typename Visit>
void for_each_common(const Runs& first, const Runs& second, const Visit& visit) {
  for (const Run *a = first.begin(), *b = second.begin(); a != first.end() && b != second.end();) {
    const int64_t begin = std::max(a->offset, b->offset);
    const int64_t end = std::min(a->end(), b->end());
    if (begin < end) visit(*a, *b, begin, end - begin);
    ++(a->end() == end ? a : b);
  }
}

// Adds `run`, joined to the last one if it continues it on both sides.
void append(Runs& runs, Run run);

}  // namespace meshcomm::internal
