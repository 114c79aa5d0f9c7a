#include "meshcomm/dtensor/tiling.h"

#include <algorithm>

#include "meshcomm/core/hash.h"

namespace meshcomm::internal {
namespace {

void sort_and_drop_repeats(std::vector<int>& values) {
  if (!std::is_sorted(values.begin(), values.end())) std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

uint64_t hash_placement(const Placement& placement) {
  if (const auto* partial = std::get_if<Partial>(&placement)) return mix(1, static_cast<uint64_t>(partial->reduce));
  const auto* shard = std::get_if<Shard>(&placement);
  if (shard == nullptr) return 0;
  return mix(mix(hash_dims({shard->dim, shard->block, shard->order}), hash_dims(shard->sizes)),
             hash_dims(shard->segments));
}

// Where the indices that `inner` takes from the local side of `outer` lie in the whole.
Runs compose(const Runs& outer, const Runs& inner) {
  Runs turned = outer;
  for (Run& run : turned) std::swap(run.offset, run.local_offset);
  Runs composed;
  for_each_common(turned, inner, [&](const Run& a, const Run& b, int64_t offset, int64_t length) {
    append(composed, {a.local_offset + offset - a.offset, length, b.local_offset + offset - b.offset});
  });
  return composed;
}

}  // namespace

Shape shape_of(const Region& region) {
  Shape shape;
  for (const Runs& runs : region) shape.push_back(total_length(runs));
  return shape;
}

int64_t numel_of(const Region& region) {
  int64_t numel = 1;
  for (const Runs& runs : region) numel *= total_length(runs);
  return numel;
}

std::vector<Box> boxes_of(const Region& region) {
  size_t count = 1;
  for (const Runs& runs : region) count *= runs.size();
  const Shape blank(region.size());
  std::vector<Box> boxes(count, {blank, blank, blank});
  for (size_t index = 0; index < count; ++index) {
    size_t rest = index;
    for (size_t dim = region.size(); dim-- > 0; rest /= region[dim].size()) {
      const Run& run = region[dim][rest % region[dim].size()];
      boxes[index].offset[dim] = run.offset;
      boxes[index].size[dim] = run.length;
      boxes[index].local_offset[dim] = run.local_offset;
    }
  }
  return boxes;
}

Tiling::Tiling(RankGrid grid, Placements placements, Shape shape)
    : rank_grid_(std::move(grid)),
      grid_(&Grid::of(rank_grid_)),
      placements_(std::move(placements)),
      shape_(std::move(shape)),
      cuts_(shape_.size()),
      fingerprint_(mix(grid_->fingerprint(), hash_dims(shape_))) {
  for (int mesh_dim = 0; mesh_dim < grid_->dim_count(); ++mesh_dim) {
    fingerprint_ = mix(fingerprint_, hash_placement(placements_[mesh_dim]));
    const auto* shard = std::get_if<Shard>(&placements_[mesh_dim]);
    if (shard && grid_->size(mesh_dim) > 1) cuts_[shard->dim].emplace_back(mesh_dim, grid_->size(mesh_dim), *shard);
  }
  for (std::vector<Cut>& cuts : cuts_) {
    std::sort(cuts.begin(), cuts.end(), [](const Cut& a, const Cut& b) {
      return std::pair(a.shard().order, a.mesh_dim()) < std::pair(b.shard().order, b.mesh_dim());
    });
    for (const Cut& cut : cuts) sharding_dims_.push_back(cut.mesh_dim());
  }
}

const Tiling& Tiling::of(const Layout& layout) {
  static const Tiling* const blank = new Tiling({}, {}, {});
  return layout.tiling_ ? *layout.tiling_ : *blank;
}

bool Tiling::divides_evenly(size_t dim) const {
  int64_t parts = 1;
  for (const Cut& cut : cuts_[dim]) {
    if (!cut.divides_like(Cut(cut.mesh_dim(), cut.parts(), {}))) return false;
    parts *= cut.parts();
  }
  return shape_[dim] % parts == 0;
}

bool Tiling::has_partial() const {
  const auto is_partial = [](const Placement& placement) { return std::holds_alternative<Partial>(placement); };
  return std::any_of(placements_.begin(), placements_.end(), is_partial);
}

Region Tiling::region(int position) const {
  Region region(shape_.size());
  for (size_t dim = 0; dim < shape_.size(); ++dim) {
    Runs& runs = region[dim];
    append(runs, {0, shape_[dim], 0});
    for (const Cut& cut : cuts_[dim]) {
      runs = compose(runs, cut.runs(total_length(runs), grid_->coordinate(position, cut.mesh_dim())));
    }
  }
  return region;
}

// Follows some indices of one tensor dim down through its cuts.
struct Tiling::Search {
  const Grid& grid;
  const MeshDims& fixed_dims;
  int position;
  std::vector<int> found = {};  // What each path through the cuts adds to a cell's name.

  void descend(absl::Span<const Cut> cuts, int64_t length, const Runs& wanted, int cell) {
    if (wanted.empty()) return;
    if (cuts.empty()) return found.push_back(cell);
    const Cut& cut = cuts[0];
    for (const int part : candidate_parts(cut, length, wanted)) {
      const Runs held = cut.runs(length, part);
      Runs inside;
      for_each_common(wanted, held, [&](const Run&, const Run& run, int64_t offset, int64_t count) {
        const int64_t local_offset = run.local_offset + offset - run.offset;
        append(inside, {local_offset, count, local_offset});
      });
      descend(cuts.subspan(1), total_length(held), inside, cell + part * grid.stride(cut.mesh_dim()));
    }
  }

  std::vector<int> candidate_parts(const Cut& cut, int64_t length, const Runs& wanted) const {
    if (contains(fixed_dims, cut.mesh_dim())) {
      return {grid.coordinate(position, cut.mesh_dim())};
    }
    std::vector<int> parts;
    for (const Run& run : wanted) cut.find_parts(length, run.offset, run.end(), [&](int at) { parts.push_back(at); });
    sort_and_drop_repeats(parts);
    return parts;
  }
};

std::vector<int> Tiling::cells_in(const Region& region, const MeshDims& fixed_dims, int position) const {
  if (numel_of(region) == 0) return {};
  std::vector<int> cells = {0};
  for (size_t dim = 0; dim < shape_.size(); ++dim) {
    Search search{*grid_, fixed_dims, position};
    search.descend(cuts_[dim], shape_[dim], region[dim], 0);
    std::vector<int> crossed;
    crossed.reserve(cells.size() * search.found.size());
    for (const int cell : cells) {
      for (const int step : search.found) crossed.push_back(cell + step);
    }
    cells = std::move(crossed);
  }
  sort_and_drop_repeats(cells);
  return cells;
}

}  // namespace meshcomm::internal
