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

// The elements that two blocks have in common, which may be none.
Extent common(const Extent& a, const Extent& b);

bool lies_within(const Extent& block, Dims shape);

struct Cover {
  struct Portion {
    int cell;
    Extent block;
  };
  std::vector<Portion> portions;
  std::vector<Extent> gaps;  // What no cell holds.
};

// Gives each element of `block` to the first of `cells` that holds it, in time near to linear in their number.
Cover cover(const Extent& block, absl::Span<const Extent> cells);

// Cuts `block` along its outer dims into parts of at most `limit` elements, in row-major order.
std::vector<Extent> split(const Extent& block, int64_t limit);

// The elements of `block` from `begin` to `end`, counted row-major, as a few blocks in that order.
std::vector<Extent> elements_of(const Extent& block, int64_t begin, int64_t end);

// Answers by look-up what Tiling::cells_in answers by arithmetic, for cells that no placement describes.
class BoxIndex {
 public:
  explicit BoxIndex(std::vector<Extent> cells);

  // The indices of the cells that hold part of `block`, in order.
  std::vector<int> cells_in(const Extent& block) const;

 private:
  // A node of the tree is a range of order_, and its children are the two halves. Those of node n are 2n+1 and 2n+2.
  void build(size_t node, absl::Span<int> range);
  void search(size_t node, absl::Span<const int> range, const Extent& block, std::vector<int>& found) const;

  std::vector<Extent> cells_;
  std::vector<int> order_;
  std::vector<Extent> bounds_;  // Of the cells under each node that has children.
};

}  // namespace meshcomm::internal
