#pragma once

#include <iosfwd>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/status/statusor.h"
#include "meshcomm/core/shape.h"
#include "meshcomm/dtensor/placement.h"
#include "meshcomm/mesh/rank_grid.h"

namespace meshcomm {
namespace internal {
class Tiling;
}

// A block of elements that one rank holds.
struct Box {
  Shape offset, size, local_offset;  // `offset` is in the whole tensor, `local_offset` in the rank's local one.

  friend bool operator==(const Box&, const Box&) = default;
  template <typename H>
  friend H AbslHashValue(H state, const Box& box) {
    return H::combine(std::move(state), box.offset, box.size, box.local_offset);
  }
};

// Which rank holds which elements. Pure arithmetic, and the only place where it is done. It never changes, and copies
// are cheap.
class Layout {
 public:
  Layout() = default;  // Of a grid with no ranks.

  static absl::StatusOr<Layout> create(RankGrid grid, Placements placements, Dims shape);

  const RankGrid& grid() const;
  const Placements& placements() const;  // With every Shard::dim counted from the front.
  const Shape& shape() const;
  absl::StatusOr<Shape> local_shape(GlobalRank rank) const;
  // They tile the local tensor, in row-major order, and none is empty. None outside the grid.
  std::vector<Box> boxes(GlobalRank rank) const;
  // True for one of each set of replicas. The terms of a Partial are not replicas.
  bool is_primary(GlobalRank rank) const;

  bool operator==(const Layout& other) const;
  template <typename H>
  friend H AbslHashValue(H state, const Layout& layout) {
    return H::combine(std::move(state), layout.grid(), layout.placements(), layout.shape());
  }

 private:
  friend class internal::Tiling;
  std::shared_ptr<const internal::Tiling> tiling_;
};

std::string to_string(const Box& box);        // "[4:8,0:3]"
std::string to_string(const Layout& layout);  // "[8,3] as R,S(0) on dp=2,tp=2"
std::ostream& operator<<(std::ostream& out, const Box& box);
std::ostream& operator<<(std::ostream& out, const Layout& layout);

}  // namespace meshcomm

template <>
struct std::hash<meshcomm::Box> : absl::Hash<meshcomm::Box> {};
template <>
struct std::hash<meshcomm::Layout> : absl::Hash<meshcomm::Layout> {};
