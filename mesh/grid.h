#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "meshcomm/core/rank_lists.h"
#include "meshcomm/mesh/rank_grid.h"

namespace meshcomm::internal {

using MeshDims = absl::InlinedVector<int, 4>;  // Indices into a grid's dims.

inline bool contains(const MeshDims& dims, int dim) { return std::find(dims.begin(), dims.end(), dim) != dims.end(); }

// What a RankGrid refers to. A position is an index into ranks(): the sum of each coordinate times its dim's stride.
class Grid {
 public:
  // The arguments arrive already checked. With no dims, the grid is one rank.
  Grid(std::vector<MeshDim> dims, std::vector<GlobalRank> ranks);
  static RankGrid make(std::vector<MeshDim> dims, std::vector<GlobalRank> ranks);
  static const Grid& of(const RankGrid& grid);

  const std::vector<MeshDim>& dims() const { return dims_; }
  const std::vector<GlobalRank>& ranks() const { return ranks_; }
  uint64_t fingerprint() const { return fingerprint_; }
  int dim_count() const { return static_cast<int>(dims_.size()); }
  int size(int dim) const { return dims_[dim].size; }
  int stride(int dim) const { return strides_[dim]; }
  int coordinate(int position, int dim) const { return position / strides_[dim] % dims_[dim].size; }
  std::optional<int> position(GlobalRank rank) const;

  absl::StatusOr<int> find_dim(std::string_view name) const;
  absl::StatusOr<MeshDims> find_dims(const std::vector<std::string>& names) const;  // One or more, all different.
  MeshDims wide_dims() const;                                                       // Those with more than one rank.

  // The positions that differ along `dims` only are numbered row-major, in the order that `dims` gives.
  int count(const MeshDims& dims) const;
  int index(int position, const MeshDims& dims) const;
  int offset(int index, const MeshDims& dims) const;  // From the first of those positions.
  int first(int position, const MeshDims& dims) const { return position - offset(index(position, dims), dims); }
  std::vector<GlobalRank> ranks_along(const MeshDims& dims, int position) const;

 private:
  std::vector<MeshDim> dims_;
  std::vector<GlobalRank> ranks_;
  std::vector<int> strides_;
  uint64_t fingerprint_ = 0;
  std::vector<int> positions_;  // By rank, from the lowest; -1 in a gap.
  int lowest_rank_ = 0;
};

}  // namespace meshcomm::internal
