#include "meshcomm/dtensor/regrid.h"

#include <algorithm>

namespace meshcomm::internal {
namespace {

// For each dim of `coarse`, the dims of `fine` that it goes through, the slowest first.
std::optional<std::vector<MeshDims>> parts_of_dims(const Grid& coarse, const Grid& fine) {
  MeshDims order = fine.wide_dims();
  const auto step = [&](int dim) { return *coarse.position(fine.ranks()[fine.stride(dim)]); };
  std::sort(order.begin(), order.end(), [&](int a, int b) { return step(a) > step(b); });
  std::vector<MeshDims> parts(coarse.dim_count());
  const int* next = order.begin();
  for (int dim = 0; dim < coarse.dim_count(); ++dim) {
    while (fine.count(parts[dim]) < coarse.size(dim)) parts[dim].push_back(*next++);
    if (fine.count(parts[dim]) != coarse.size(dim)) return std::nullopt;
  }
  const bool in_order = std::is_sorted(order.begin(), order.end());
  if (in_order ? fine.ranks() != coarse.ranks() : fine.ranks_along(order, 0) != coarse.ranks()) return std::nullopt;
  return parts;
}

}  // namespace

bool have_same_ranks(const Grid& a, const Grid& b) {
  const auto is_in_b = [&](GlobalRank rank) { return b.position(rank).has_value(); };
  return a.ranks().size() == b.ranks().size() && std::all_of(a.ranks().begin(), a.ranks().end(), is_in_b);
}

std::optional<Layout> on_finer_grid(const Layout& layout, const RankGrid& finer) {
  const Tiling& tiling = Tiling::of(layout);
  const std::optional<std::vector<MeshDims>> parts = parts_of_dims(tiling.grid(), Grid::of(finer));
  if (!parts) return std::nullopt;
  Placements placements(finer.dims().size());
  // Partial dims reduce left to right, so they may be neither split nor reordered.
  for (int last = -1; const int dim : tiling.grid().wide_dims()) {
    if (!std::holds_alternative<Partial>(layout.placements()[dim])) continue;
    if ((*parts)[dim].size() > 1 || (*parts)[dim][0] < last) return std::nullopt;
    last = (*parts)[dim][0];
    placements[last] = layout.placements()[dim];
  }
  for (size_t dim = 0; dim < layout.shape().size(); ++dim) {
    for (int order = 0; const Cut& cut : tiling.cuts(dim)) {
      const MeshDims& fine_dims = (*parts)[cut.mesh_dim()];
      if (fine_dims.size() > 1 && !tiling.divides_evenly(dim)) return std::nullopt;
      Shard shard = cut.shard();
      for (const int fine_dim : fine_dims) {
        shard.order = order++;
        placements[fine_dim] = shard;
      }
    }
  }
  return *Layout::create(finer, std::move(placements), layout.shape());  // The cuts are those of a valid layout.
}

}  // namespace meshcomm::internal
