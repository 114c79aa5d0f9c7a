// Random layouts, and a model of them that deals out indices one at a time.
#pragma once

#include <random>
#include <string_view>
#include <vector>

#include "meshcomm/dtensor/layout.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {

using Random = std::mt19937_64;

int pick(Random& random, int lowest, int highest);
Shape random_shape(Random& random);
// Some or all of the world's ranks, in any order, on one to three dims.
RankGrid random_grid(Random& random, int world_size);
// Any of Shard's refinements may appear, and so may a Partial with one of `ops`.
Layout random_layout(Random& random, const RankGrid& grid, Dims shape, const std::vector<ReduceOp>& ops = {});

struct Held {
  Shape shape;
  Ints elements;  // For each local element, its row-major index in the whole tensor.
};
// A rank outside the grid has no elements.
Held held_by(const Layout& layout, GlobalRank rank);
// How many elements `rank` has in `to` and not in `from`.
int64_t count_lacking(const Layout& from, const Layout& to, GlobalRank rank);

int64_t product(Dims shape);
Placements placed(std::string_view text);
Layout layout_of(std::string_view mesh, std::string_view placements, Dims shape, const std::vector<int>& ranks = {});

}  // namespace meshcomm::test
