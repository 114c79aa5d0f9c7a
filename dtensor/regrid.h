// Two grids of the same ranks.
#pragma once

#include <optional>

#include "meshcomm/dtensor/tiling.h"

namespace meshcomm::internal {

bool have_same_ranks(const Grid& a, const Grid& b);

// A layout on `finer` under which each rank has what it has under `layout`. `finer` is of the same ranks. There is one
// if each dim of the layout's grid is one dim of `finer`, or several merged whose placement can be repeated along
// each: Replicate, or a plain Shard that divides evenly.
std::optional<Layout> on_finer_grid(const Layout& layout, const RankGrid& finer);

}  // namespace meshcomm::internal
