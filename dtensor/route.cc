// Chooses the stages between two layouts. Every choice depends on the layouts alone, so all ranks make the same one.
#include "meshcomm/dtensor/route.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/reduction.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/dtensor/pairing.h"
#include "meshcomm/dtensor/regrid.h"

namespace meshcomm::internal {
namespace {

using Stages = std::vector<Stage>;

Stages joined(Stages first, Stages second) {
  std::move(second.begin(), second.end(), std::back_inserter(first));
  return first;
}

// The cuts of the source that the target does not begin with too. The ranks that differ only along their mesh dims
// hold between them all that they need.
struct UndoneCuts {
  UndoneCuts(const Layout& from, const Layout& to) {
    for (size_t dim = 0; dim < from.shape().size(); ++dim) {
      const std::vector<Cut>& before = Tiling::of(from).cuts(dim);
      const std::vector<Cut>& after = Tiling::of(to).cuts(dim);
      const auto [undone, made] = std::mismatch(before.begin(), before.end(), after.begin(), after.end(),
                                                [](const Cut& a, const Cut& b) { return a.divides_like(b); });
      for (auto cut = undone; cut != before.end(); ++cut) dims.push_back(cut->mesh_dim());
      recut |= undone != before.end() && made != after.end();
    }
    std::sort(dims.begin(), dims.end());
  }

  MeshDims dims;
  bool recut = false;  // The target cuts one of the same tensor dims anew, so most of those ranks have nothing to swap.
};

class Planner {
 public:
  Planner(GlobalRank rank, const Surroundings& surroundings, bool on_source_mesh = false)
      : rank_(rank), surroundings_(surroundings), on_source_mesh_(on_source_mesh) {}

  Stages plan(const Layout& from, const Layout& to) const {
    const Roles roles(from, to);
    std::optional<Stages> stages = roles.same_grid ? as_collectives(from, to, roles) : between_meshes(from, to, roles);
    if (stages) return *std::move(stages);
    if (!roles.reduced.empty() && !roles.target_replicas.empty() && !to.shape().empty()) {
      const Layout scattered = without_replicas(from, to, roles);
      return joined(plan(from, scattered), plan(scattered, to));
    }
    return with_broadcasts(from, to, roles);
  }

 private:
  bool has_group(const Grid& grid, const MeshDims& dims) const {
    const bool has_whole =
        on_source_mesh_ ? surroundings_.source_has_whole_group : surroundings_.target_has_whole_group;
    return dims.size() == 1 || (has_whole && dims == grid.wide_dims());
  }

  // Two meshes have a group in common only if they are of the same ranks. A Partial target is left out, because what
  // each rank gets of one depends on whether the grid is the same.
  std::optional<Stages> between_meshes(const Layout& from, const Layout& to, const Roles& roles) const {
    if (Tiling::of(to).has_partial()) return std::nullopt;
    if (to.grid().ranks().size() == 1 || !have_same_ranks(Tiling::of(from).grid(), Tiling::of(to).grid()))
      return std::nullopt;
    const Planner on_source(rank_, surroundings_, true);
    std::optional<Stages> stages;
    if (const std::optional<Layout> before = on_finer_grid(from, to.grid()))
      stages = as_collectives(*before, to, Roles(*before, to));
    if (const std::optional<Layout> after = stages ? std::nullopt : on_finer_grid(to, from.grid())) {
      stages = on_source.as_collectives(from, *after, Roles(from, *after));
    }
    if (!stages && roles.reduced.empty()) stages = over_all_ranks(from, to, roles);
    return stages ? stages : on_source.over_all_ranks(from, to, roles);
  }

  // For two grids of the same ranks in any order. Only the source's own group adds its terms in the right order.
  std::optional<Stages> over_all_ranks(const Layout& from, const Layout& to, const Roles& roles) const {
    const Grid& grid = Tiling::of(on_source_mesh_ ? from : to).grid();
    const MeshDims dims = grid.wide_dims();
    const bool is_whole = Tiling::of(to).sharding_dims().empty();
    if (!has_group(grid, dims) || !roles.source_replicas.empty() || (!is_whole && !roles.target_replicas.empty())) {
      return std::nullopt;
    }
    if (!roles.reduced.empty()) {
      if (dims.size() > 1) return std::nullopt;
      return collective(is_whole ? Pattern::all_reduce : Pattern::reduce_scatter, from, to, dims);
    }
    for (size_t dim = 0; dim < from.shape().size(); ++dim) {
      if (!Tiling::of(from).cuts(dim).empty() && !Tiling::of(to).cuts(dim).empty()) return std::nullopt;
    }
    return collective(is_whole ? Pattern::all_gather : Pattern::all_to_all, from, to, dims);
  }

  // The layouts are on one grid.
  std::optional<Stages> as_collectives(const Layout& from, const Layout& to, const Roles& roles) const {
    if (roles.blank) return std::nullopt;
    const UndoneCuts undone(from, to);
    const auto all_in = [](const MeshDims& dims, const MeshDims& set) {
      return std::all_of(dims.begin(), dims.end(), [&](int dim) { return contains(set, dim); });
    };
    if (roles.reduced.empty()) {
      if (undone.dims.empty() || undone.recut || !has_group(Tiling::of(to).grid(), undone.dims)) return std::nullopt;
      if (all_in(undone.dims, roles.target_replicas)) return collective(Pattern::all_gather, from, to, undone.dims);
      if (!all_in(undone.dims, Tiling::of(to).sharding_dims())) return std::nullopt;
      return collective(Pattern::all_to_all, from, to, undone.dims);
    }
    if (!undone.dims.empty()) return std::nullopt;
    if (roles.reduced.size() > 1) return one_partial_at_a_time(from, to, roles);
    const bool replicates = all_in(roles.reduced, roles.target_replicas);
    return collective(replicates ? Pattern::all_reduce : Pattern::reduce_scatter, from, to, roles.reduced);
  }

  std::optional<Stages> one_partial_at_a_time(const Layout& from, const Layout& to, const Roles& roles) const {
    Placements placements = to.placements();
    for (const int dim : absl::MakeSpan(roles.reduced).subspan(1)) placements[dim] = from.placements()[dim];
    const absl::StatusOr<Layout> between = Layout::create(to.grid(), std::move(placements), to.shape());
    if (!between.ok()) return std::nullopt;
    std::optional<Stages> rest = as_collectives(*between, to, Roles(*between, to));
    std::optional<Stages> first = rest ? as_collectives(from, *between, Roles(from, *between)) : std::nullopt;
    if (!first) return std::nullopt;
    return joined(*std::move(first), *std::move(rest));
  }

  Stages collective(Pattern pattern, const Layout& from, const Layout& to, const MeshDims& dims) const {
    const auto region = [](const Layout& layout, GlobalRank rank) {
      return Tiling::of(layout).region(*Tiling::of(layout).grid().position(rank));
    };
    Stages stages = {{.pattern = pattern, .from = from, .to = to, .dims = dims, .on_source_mesh = on_source_mesh_}};
    Stage& stage = stages[0];
    const Grid& grid = stage.grid();
    const std::optional<int> position = grid.position(rank_);
    if (!position) return {};
    const Region held = region(from, rank_);
    const Region wanted = region(to, rank_);
    const bool sends_to_each = pattern == Pattern::all_to_all || pattern == Pattern::reduce_scatter;
    const bool receives_from_each = pattern == Pattern::all_to_all || pattern == Pattern::all_gather;
    if (!sends_to_each) stage.sends.push_back({rank_, Overlap(held, wanted).at_sender});
    if (!receives_from_each) {
      stage.receives.push_back({rank_, Overlap(held, wanted).at_receiver});
      stage.folds = folds_of(from, dims);
    }
    if (!sends_to_each && !receives_from_each) return stages;
    const int first = grid.first(*position, dims);
    for (int index = 0; index < grid.count(dims); ++index) {
      const GlobalRank peer = grid.ranks()[first + grid.offset(index, dims)];
      if (sends_to_each) stage.sends.push_back({peer, Overlap(held, region(to, peer)).at_sender});
      if (receives_from_each) stage.receives.push_back({peer, Overlap(region(from, peer), wanted).at_receiver});
    }
    return stages;
  }

  // `to` with each replica cut down to a part of its own, so that an element is reduced once and then gathered. Where
  // the source shards along the same mesh dim its cut is copied, which leaves the terms near where they are.
  static Layout without_replicas(const Layout& from, const Layout& to, const Roles& roles) {
    const Tiling& target = Tiling::of(to);
    const Shape& shape = to.shape();
    Placements placements = to.placements();
    for (Placement& placement : placements) {
      if (std::holds_alternative<Shard>(placement)) placement = Replicate{};
    }
    int order = 0;
    for (const int dim : target.sharding_dims()) {
      placements[dim] = to.placements()[dim];
      std::get<Shard>(placements[dim]).order = order++;
    }
    const MeshDims source_shards = roles.same_grid ? Tiling::of(from).sharding_dims() : MeshDims();
    for (const int dim : source_shards) {
      if (!contains(roles.target_replicas, dim)) continue;
      placements[dim] = Shard{.dim = std::get<Shard>(from.placements()[dim]).dim, .order = order++};
    }
    const auto longest = static_cast<int>(std::max_element(shape.begin(), shape.end()) - shape.begin());
    for (const int dim : roles.target_replicas) {
      if (contains(source_shards, dim)) continue;
      placements[dim] = Shard{.dim = shape[0] >= std::ssize(target.grid().ranks()) ? 0 : longest, .order = order++};
    }
    return *Layout::create(to.grid(), std::move(placements), shape);  // Plain cuts that come last are always valid.
  }

  // The target's replicated dims along which all the source's ranks are in one place, and a position in that place.
  // The other places hold nothing, so they need a whole copy each.
  static std::pair<MeshDims, int> broadcast_dims(const Grid& source, const Grid& target, const Roles& roles) {
    if (roles.same_grid || roles.blank) return {};
    const int root = target.position(source.ranks()[0]).value_or(0);
    MeshDims dims = roles.target_replicas;
    if (source.ranks().size() == 1) return {dims, root};
    for (auto rank = source.ranks().rbegin(); rank != source.ranks().rend() && !dims.empty(); ++rank) {
      const std::optional<int> position = target.position(*rank);
      if (!position) return {};
      const auto differs = [&](int dim) { return target.coordinate(*position, dim) != target.coordinate(root, dim); };
      dims.erase(std::remove_if(dims.begin(), dims.end(), differs), dims.end());
    }
    return {dims, root};
  }

  Stages with_broadcasts(const Layout& from, const Layout& to, Roles roles) const {
    const Grid& grid = Tiling::of(to).grid();
    auto [waiting, root] = broadcast_dims(Tiling::of(from).grid(), grid, roles);
    if (!waiting.empty()) {
      MeshDims others;
      for (const int dim : roles.target_replicas) {
        if (!contains(waiting, dim)) others.push_back(dim);
      }
      roles.target_replicas = others;
      roles.pinned = waiting;
      roles.pin = root;
    }
    Stages stages;
    stages.push_back(plan_exchange(from, to, roles, rank_, surroundings_.hosts));

    const std::optional<int> position = grid.position(rank_);
    while (position && !waiting.empty()) {
      const MeshDims dims = has_group(grid, waiting) ? waiting : MeshDims{waiting[0]};
      waiting.erase(waiting.begin(), waiting.begin() + dims.size());
      if (grid.index(*position, waiting) != grid.index(root, waiting)) continue;
      const GlobalRank sender = grid.ranks()[grid.first(*position, dims) + root - grid.first(root, dims)];
      stages.push_back({Pattern::broadcast, to, to, dims, {}, {{sender, Tiling::of(to).region(*position)}}});
    }
    return stages;
  }

  const GlobalRank rank_;
  const Surroundings& surroundings_;
  const bool on_source_mesh_;  // Whose groups its collectives use.
};

}  // namespace

absl::Status check_dtype(const Layout& layout, DType dtype) {
  if (size_of(dtype) == 0) return absl::InvalidArgumentError(absl::StrCat(to_string(dtype), " is not a dtype."));
  for (size_t dim = 0; dim < layout.placements().size(); ++dim) {
    const auto* partial = std::get_if<Partial>(&layout.placements()[dim]);
    if (partial == nullptr) continue;
    const int terms = layout.grid().dims()[dim].size;
    MESHCOMM_RETURN_IF_ERROR(check_reducible(dtype, partial->reduce, terms));
    if (partial->reduce == ReduceOp::avg && terms > 1 && !is_floating(dtype) && !is_complex(dtype)) {
      return absl::InvalidArgumentError(
          absl::StrCat("P(avg) of ", to_string(dtype), " would be rounded. Use P(sum), or a floating-point dtype."));
    }
  }
  return absl::OkStatus();
}

std::vector<Stage> plan_stages(const Layout& from, const Layout& to, GlobalRank rank,
                               const Surroundings& surroundings) {
  return Planner(rank, surroundings).plan(from, to);
}

}  // namespace meshcomm::internal
