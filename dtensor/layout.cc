#include "meshcomm/dtensor/layout.h"

#include <algorithm>
#include <ostream>
#include <set>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/dtensor/tiling.h"

namespace meshcomm {
namespace {

using internal::Cut;
using internal::Tiling;

absl::Status check_options(const Shard& shard, int parts) {
  if (shard.block < 1) return absl::InvalidArgumentError("block must be 1 or more.");
  if (shard.sizes.empty()) return absl::OkStatus();
  if (shard.block != 1 || !shard.segments.empty()) {
    return absl::InvalidArgumentError("sizes gives every length outright, so it cannot go with block or segments.");
  }
  if (std::ssize(shard.sizes) == parts) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("sizes has ", shard.sizes.size(), " entries, and needs one for each of ", parts, " ranks."));
}

// `lengths` are those that earlier cuts leave on different ranks.
absl::Status check_total(const Shard& shard, const std::set<int64_t>& lengths, bool cuts_first) {
  const char* const name = shard.sizes.empty() ? "segments" : "sizes";
  const std::vector<int64_t>& entries = shard.sizes.empty() ? shard.segments : shard.sizes;
  if (entries.empty()) return absl::OkStatus();
  int64_t total = 0;
  for (const int64_t entry : entries) {
    if (entry < 0 || __builtin_add_overflow(total, entry, &total)) {
      return absl::InvalidArgumentError(absl::StrCat(name, " cannot include ", entry, "."));
    }
  }
  for (const int64_t length : lengths) {
    if (length == total) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(name, " add up to ", total, ", but ",
                     cuts_first ? absl::StrCat("dim ", shard.dim, " has length ", length, ".")
                                : absl::StrCat("an earlier Shard of dim ", shard.dim, " leaves a length of ", length,
                                               ". Give this one the lower order, so that it cuts first.")));
  }
  return absl::OkStatus();
}

absl::Status blame(const absl::Status& status, const Placement& placement, const MeshDim& dim) {
  if (status.ok()) return status;
  return internal::with_context(status, absl::StrCat(to_string(placement), " on mesh dim \"", dim.name, "\""));
}

// Only a cut that comes before explicit lengths needs to be tried on every part.
absl::Status check_lengths(absl::Span<const MeshDim> dims, const Placements& placements, int dim, int64_t length) {
  std::vector<std::pair<int, int>> chain;  // Order and mesh dim.
  for (int mesh_dim = 0; mesh_dim < std::ssize(dims); ++mesh_dim) {
    const auto* shard = std::get_if<Shard>(&placements[mesh_dim]);
    if (shard && shard->dim == dim) chain.emplace_back(shard->order, mesh_dim);
  }
  std::sort(chain.begin(), chain.end());
  while (!chain.empty()) {
    const auto& last = std::get<Shard>(placements[chain.back().second]);
    if (!last.sizes.empty() || !last.segments.empty()) break;
    chain.pop_back();
  }
  std::set<int64_t> lengths = {length};
  for (size_t step = 0; step < chain.size(); ++step) {
    const int mesh_dim = chain[step].second;
    const auto& shard = std::get<Shard>(placements[mesh_dim]);
    MESHCOMM_RETURN_IF_ERROR(blame(check_total(shard, lengths, step == 0), placements[mesh_dim], dims[mesh_dim]));
    if (step + 1 == chain.size()) break;
    const Cut cut(mesh_dim, dims[mesh_dim].size, shard);
    std::set<int64_t> left;
    for (const int64_t before : lengths) {
      for (int part = 0; part < cut.parts(); ++part) left.insert(total_length(cut.runs(before, part)));
    }
    lengths = std::move(left);
  }
  return absl::OkStatus();
}

absl::Status check_partials(const Placements& placements) {
  const auto family = [](ReduceOp op) { return op == ReduceOp::avg ? ReduceOp::sum : op; };
  const Partial* first = nullptr;
  for (const Placement& placement : placements) {
    const auto* partial = std::get_if<Partial>(&placement);
    if (partial == nullptr) continue;
    if (partial->reduce < ReduceOp::sum || partial->reduce > ReduceOp::avg) {
      return absl::InvalidArgumentError(absl::StrCat(to_string(partial->reduce), " is not a reduce op."));
    }
    if (first == nullptr) first = partial;
    if (family(first->reduce) != family(partial->reduce)) {
      return absl::InvalidArgumentError(absl::StrCat("placements ", to_string(placements), " mix ",
                                                     to_string(first->reduce), " with ", to_string(partial->reduce),
                                                     ", whose order would matter. Only sum and avg can be mixed."));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Layout> Layout::create(RankGrid grid, Placements placements, Dims shape) {
  if (grid.ranks().empty()) return internal::empty_handle_error("RankGrid");
  MESHCOMM_RETURN_IF_ERROR(internal::checked_numel(shape).status());
  const absl::Span<const MeshDim> dims = grid.dims();
  if (placements.size() != dims.size()) {
    return absl::InvalidArgumentError(absl::StrCat("the mesh ", to_string(grid),
                                                   " needs one placement for each of its ", dims.size(), " dims, but ",
                                                   to_string(placements), " has ", placements.size(), "."));
  }
  MESHCOMM_RETURN_IF_ERROR(check_partials(placements));
  for (size_t mesh_dim = 0; mesh_dim < dims.size(); ++mesh_dim) {
    auto* shard = std::get_if<Shard>(&placements[mesh_dim]);
    if (shard == nullptr) continue;
    const absl::StatusOr<int> dim = internal::normalize_dim(shard->dim, shape);
    const absl::Status status = dim.ok() ? check_options(*shard, dims[mesh_dim].size) : dim.status();
    MESHCOMM_RETURN_IF_ERROR(blame(status, placements[mesh_dim], dims[mesh_dim]));
    shard->dim = *dim;
  }
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    MESHCOMM_RETURN_IF_ERROR(check_lengths(dims, placements, dim, shape[dim]));
  }
  Layout layout;
  layout.tiling_ =
      std::make_shared<const Tiling>(std::move(grid), std::move(placements), Shape(shape.begin(), shape.end()));
  return layout;
}

const RankGrid& Layout::grid() const { return Tiling::of(*this).rank_grid_; }
const Placements& Layout::placements() const { return Tiling::of(*this).placements_; }
const Shape& Layout::shape() const { return Tiling::of(*this).shape_; }

absl::StatusOr<Shape> Layout::local_shape(GlobalRank rank) const {
  if (!tiling_) return internal::empty_handle_error("Layout");
  const std::optional<int> position = tiling_->grid().position(rank);
  if (position) return internal::shape_of(tiling_->region(*position));
  return absl::InvalidArgumentError(absl::StrCat(to_string(rank), " is not in the mesh ", to_string(grid()), "."));
}

std::vector<Box> Layout::boxes(GlobalRank rank) const {
  const Tiling& tiling = Tiling::of(*this);
  const std::optional<int> position = tiling.grid().position(rank);
  return position ? internal::boxes_of(tiling.region(*position)) : std::vector<Box>();
}

bool Layout::is_primary(GlobalRank rank) const {
  const internal::Grid& grid = Tiling::of(*this).grid();
  const std::optional<int> position = grid.position(rank);
  if (!position) return false;
  for (int dim = 0; dim < grid.dim_count(); ++dim) {
    if (std::holds_alternative<Replicate>(placements()[dim]) && grid.coordinate(*position, dim) != 0) return false;
  }
  return true;
}

bool Layout::operator==(const Layout& other) const {
  return shape() == other.shape() && placements() == other.placements() && grid() == other.grid();
}

std::string to_string(const Box& box) {
  std::string text = "[";
  for (size_t dim = 0; dim < std::min(box.offset.size(), box.size.size()); ++dim) {
    absl::StrAppend(&text, dim == 0 ? "" : ",", box.offset[dim], ":", box.offset[dim] + box.size[dim]);
  }
  return text + "]";
}

std::string to_string(const Layout& layout) {
  const std::string placements = layout.placements().empty() ? "" : " as " + to_string(layout.placements());
  return absl::StrCat(to_string(layout.shape()), placements, " on ", to_string(layout.grid()));
}

std::ostream& operator<<(std::ostream& out, const Box& box) { return out << to_string(box); }
std::ostream& operator<<(std::ostream& out, const Layout& layout) { return out << to_string(layout); }

}  // namespace meshcomm
