#pragma once

#include <cstdint>
#include <vector>

#include "meshcomm/dtensor/cut.h"
#include "meshcomm/dtensor/layout.h"
#include "meshcomm/mesh/grid.h"

namespace meshcomm::internal {

// The elements whose index along each tensor dim lies in that dim's runs. What a rank holds always has this form, and
// so has what two ranks hold in common.
using Region = absl::InlinedVector<Runs, 3>;

Shape shape_of(const Region& region);
int64_t numel_of(const Region& region);
// One for each choice of a run along every dim, in row-major order.
std::vector<Box> boxes_of(const Region& region);

// What a Layout refers to. It answers the two questions of all planning, what a rank holds and who holds a region, in
// time that grows with the answer and not with the grid.
//
// A cell is the set of grid positions that hold one region. They differ only along mesh dims that do not shard, and
// the cell is named by the first of them.
class Tiling {
 public:
  // The arguments arrive already checked.
  Tiling(RankGrid grid, Placements placements, Shape shape);
  static const Tiling& of(const Layout& layout);

  const Grid& grid() const { return *grid_; }
  uint64_t fingerprint() const { return fingerprint_; }
  // The cuts of one tensor dim, the first to cut first.
  const std::vector<Cut>& cuts(size_t dim) const { return cuts_[dim]; }
  // Whether they are plain, and leave every rank the same length.
  bool divides_evenly(size_t dim) const;
  bool has_partial() const;
  // The mesh dims that cut. Counting through them row-major goes through the tensor roughly in order.
  const MeshDims& sharding_dims() const { return sharding_dims_; }

  Region region(int position) const;
  // The cells that hold part of `region`, in order. Along `fixed_dims` they have the coordinates of `position`.
  std::vector<int> cells_in(const Region& region, const MeshDims& fixed_dims, int position) const;

 private:
  friend class meshcomm::Layout;
  struct Search;

  RankGrid rank_grid_;
  const Grid* grid_;
  Placements placements_;
  Shape shape_;
  std::vector<std::vector<Cut>> cuts_;  // Without those of one part, which change nothing.
  MeshDims sharding_dims_;
  uint64_t fingerprint_;
};

}  // namespace meshcomm::internal
