#pragma once

#include <tuple>
#include <vector>

#include "meshcomm/core/shape.h"

namespace meshcomm::internal {

// A block of a tensor's elements.
struct Extent {
  Shape offset, size;

  int64_t numel() const;
  friend bool operator==(const Extent&, const Extent&) = default;
  friend bool operator<(const Extent& a, const Extent& b) {
    return std::tie(a.offset, a.size) < std::tie(b.offset, b.size);
  }
};

// Removes `taken` from `blocks`, which do not overlap each other, and returns the parts that it removed.
std::vector<Extent> carve(std::vector<Extent>& blocks, const Extent& taken);

// Cuts `block` along its outer dims into parts of at most `limit` elements, in row-major order.
std::vector<Extent> split(const Extent& block, int64_t limit);

// Answers by look-up what Tiling::cells_in answers by arithmetic, for cells that no placement describes.
class BoxIndex {
 public:
  explicit BoxIndex(std::vector<Extent> cells);

  // The indices of the cells that hold part of `block`.
  std::vector<int> cells_in(const Extent& block) const;

 private:
  std::vector<Extent> cells_;
  size_t dim_ = 0;              // The one that tells the cells apart best.
  std::vector<int> order_;      // By offset along dim_.
  std::vector<int64_t> reach_;  // How far the cells up to each place in order_ go along dim_.
};

}  // namespace meshcomm::internal
