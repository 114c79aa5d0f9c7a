#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/status/statusor.h"
#include "meshcomm/core/dtype.h"

namespace meshcomm {

// Every rank along the mesh dim holds the same values.
struct Replicate {
  friend bool operator==(Replicate, Replicate) = default;
  template <typename H>
  friend H AbslHashValue(H state, Replicate) {
    return state;
  }
};

// The tensor is what reducing over the mesh dim would give. A layout has one op, or sum mixed with avg.
struct Partial {
  ReduceOp reduce = ReduceOp::sum;

  friend bool operator==(Partial, Partial) = default;
  template <typename H>
  friend H AbslHashValue(H state, Partial partial) {
    return H::combine(std::move(state), partial.reduce);
  }
};

// Splits tensor dimension `dim` as torch.chunk does. Each Shard cuts the local tensor that the earlier ones leave, and
// a rank's pieces lie one after another in its local tensor.
struct Shard {
  int dim = 0;                         // Negative counts from the end.
  std::vector<int64_t> sizes = {};     // Each rank's length, given outright; excludes block and segments.
  int64_t block = 1;                   // Cut only at multiples of this (heads, quantisation blocks).
  std::vector<int64_t> segments = {};  // Fused weights (Q, K, V): each segment is split on its own.
  int order = 0;                       // Among shards of one dim, lower cuts first; ties go left to right.

  friend bool operator==(const Shard&, const Shard&) = default;
  template <typename H>
  friend H AbslHashValue(H state, const Shard& shard) {
    return H::combine(std::move(state), shard.dim, shard.sizes, shard.block, shard.segments, shard.order);
  }
};

using Placement = std::variant<Replicate, Shard, Partial>;  // It may gain alternatives.
using Placements = std::vector<Placement>;                  // One for each mesh dimension.

// Reads what to_string gives, and PyTorch's "(Shard(dim=0), Replicate())", in any case and with any spaces.
absl::StatusOr<Placements> parse_placements(std::string_view text);

std::string to_string(const Placement& placement);    // "S(0,block=128,segments=[8,4,4])"
std::string to_string(const Placements& placements);  // "S(0,order=1),S(0),R,P(sum)"
std::ostream& operator<<(std::ostream& out, const Placement& placement);
std::ostream& operator<<(std::ostream& out, const Placements& placements);

}  // namespace meshcomm

template <>
struct std::hash<meshcomm::Replicate> : absl::Hash<meshcomm::Replicate> {};
template <>
struct std::hash<meshcomm::Partial> : absl::Hash<meshcomm::Partial> {};
template <>
struct std::hash<meshcomm::Shard> : absl::Hash<meshcomm::Shard> {};
