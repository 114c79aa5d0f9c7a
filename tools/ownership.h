// Who holds which part of a tensor, in a form that can be drawn.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "meshcomm/dtensor/layout.h"

namespace meshcomm::internal {

// A layout as a table of blocks. Two tensor dims run down and across it, and each block spans all the others.
struct Ownership {
  struct Axis {
    int dim = -1;                // -1 if the tensor has too few, which leaves one block with no bounds.
    std::vector<int64_t> edges;  // Where each block begins, and the last one ends.
    size_t blocks() const { return dim < 0 ? 1 : edges.size() - 1; }
  };
  Axis down, across;
  std::vector<std::vector<int>> holders;  // For each block, row-major: global ranks, sorted.

  // Nothing if the tensor is empty, is cut along more than two dims, or into more than `max_blocks` along one.
  static std::optional<Ownership> of(const Layout& layout, size_t max_blocks);

  std::string label(size_t row, size_t column) const;  // The holders, as "0-3", "0,4" or "0,8,..,56".
  std::string axes_text() const;                       // "dim 0 down, dim 1 across"
};

// The table in lines of text.
std::string draw(const Ownership& ownership);

}  // namespace meshcomm::internal
