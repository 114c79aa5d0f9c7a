#include "meshcomm/mesh/device_mesh.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/mesh/mesh_state.h"

namespace meshcomm {
namespace {

using internal::Grid;
using internal::GroupAccess;
using internal::MeshDims;
using internal::MeshState;

MeshState unconnected(const World& world, const RankGrid& grid) {
  return {world, grid, Grid::of(grid).position(world.rank()), std::vector<ProcessGroup>(grid.dims().size())};
}

// Makes the groups that `mesh` lacks. The one over all ranks comes first, so that ranks that disagree about the grid
// hear of it before they wait for each other in different lines.
absl::StatusOr<DeviceMesh> connect(MeshState mesh, const MeshDims& new_dims) {
  if (!mesh.position) return MeshState::wrap(std::move(mesh));
  const Grid& grid = Grid::of(mesh.grid);
  std::string name = "mesh";
  for (const MeshDim& dim : grid.dims()) absl::StrAppend(&name, name == "mesh" ? " " : ",", to_string(dim));
  MESHCOMM_ASSIGN_OR_RETURN(mesh.transfers, GroupAccess::new_group(mesh.world, grid.ranks(), name, grid.fingerprint()));
  mesh.spans_transfers = true;
  for (const int dim : new_dims) {
    MESHCOMM_ASSIGN_OR_RETURN(mesh.lines[dim],
                              GroupAccess::new_group(mesh.world, grid.ranks_along({dim}, *mesh.position),
                                                     absl::StrCat("mesh dim \"", grid.dims()[dim].name, "\"")));
  }
  return MeshState::wrap(std::move(mesh));
}

// The ranks that differ from `position` along `kept` only, with the parent's groups.
DeviceMesh submesh(const MeshState& parent, const MeshDims& kept, int position) {
  const Grid& grid = Grid::of(parent.grid);
  std::vector<MeshDim> dims;
  for (const int dim : kept) dims.push_back(grid.dims()[dim]);
  MeshState mesh = unconnected(parent.world, Grid::make(std::move(dims), grid.ranks_along(kept, position)));
  mesh.attachment = parent.attachment;
  if (mesh.position) {
    for (size_t at = 0; at < kept.size(); ++at) mesh.lines[at] = parent.lines[kept[at]];
    mesh.transfers = parent.transfers;
    mesh.spans_transfers = parent.transfers.members() == mesh.grid.ranks();
  }
  return MeshState::wrap(std::move(mesh));
}

}  // namespace

DeviceMesh MeshState::wrap(MeshState state) {
  DeviceMesh mesh;
  mesh.state_ = std::make_shared<const MeshState>(std::move(state));
  return mesh;
}

absl::Status MeshState::outside_error(const std::string& call) const {
  return absl::FailedPreconditionError(absl::StrCat(call, ": global rank ", world.rank().value(),
                                                    " is outside the mesh ", to_string(grid),
                                                    ". Check DeviceMesh::coordinate() first."));
}

absl::StatusOr<DeviceMesh> DeviceMesh::create(const World& world, std::vector<MeshDim> dims,
                                              std::vector<GlobalRank> ranks) {
  if (!GroupAccess::is_valid(world)) return internal::empty_handle_error("World");
  for (const GlobalRank rank : ranks) {
    if (rank.value() >= 0 && rank.value() < world.size()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("DeviceMesh::create: ", to_string(rank), " is out of range for a world of ", world.size(), "."));
  }
  if (ranks.empty()) {
    for (int rank = 0; rank < world.size(); ++rank) ranks.emplace_back(rank);
  }
  MESHCOMM_ASSIGN_OR_RETURN(const RankGrid grid, RankGrid::create(std::move(dims), std::move(ranks)));
  MeshDims all;
  for (int dim = 0; dim < std::ssize(grid.dims()); ++dim) all.push_back(dim);
  return connect(unconnected(world, grid), all);
}

const World& DeviceMesh::world() const {
  static const World* const blank = new World;
  return state_ ? state_->world : *blank;
}

const RankGrid& DeviceMesh::grid() const {
  static const RankGrid* const blank = new RankGrid;
  return state_ ? state_->grid : *blank;
}

std::optional<std::vector<int>> DeviceMesh::coordinate() const {
  return state_ ? state_->grid.coordinate(state_->world.rank()) : std::nullopt;
}

absl::StatusOr<ProcessGroup> DeviceMesh::group(std::string_view dim) const {
  if (!state_) return internal::empty_handle_error("DeviceMesh");
  MESHCOMM_ASSIGN_OR_RETURN(const int index, Grid::of(grid()).find_dim(dim));
  if (!state_->position) return state_->outside_error("DeviceMesh::group");
  return state_->lines[index];
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is public.
absl::StatusOr<DeviceMesh> DeviceMesh::slice(std::vector<std::string> dims) const {
  if (!state_) return internal::empty_handle_error("DeviceMesh");
  const Grid& whole = Grid::of(grid());
  MESHCOMM_ASSIGN_OR_RETURN(const MeshDims kept, whole.find_dims(dims));
  const bool keeps_every_rank = whole.count(kept) == std::ssize(whole.ranks());
  if (!state_->position && !keeps_every_rank) return state_->outside_error("DeviceMesh::slice");
  return submesh(*state_, kept, state_->position.value_or(0));
}

absl::StatusOr<DeviceMesh> DeviceMesh::select(std::string_view dim, int index) const {
  if (!state_) return internal::empty_handle_error("DeviceMesh");
  const Grid& whole = Grid::of(grid());
  MESHCOMM_ASSIGN_OR_RETURN(const int fixed, whole.find_dim(dim));
  if (index < 0 || index >= whole.size(fixed)) {
    return absl::InvalidArgumentError(absl::StrCat("DeviceMesh::select: index ", index, " is out of range for dim ",
                                                   to_string(whole.dims()[fixed]), "."));
  }
  MeshDims kept;
  for (int other = 0; other < whole.dim_count(); ++other) {
    if (other != fixed) kept.push_back(other);
  }
  return submesh(*state_, kept, index * whole.stride(fixed));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is public.
absl::StatusOr<DeviceMesh> DeviceMesh::flatten(std::vector<std::string> dims, std::string name) const {
  if (!state_) return internal::empty_handle_error("DeviceMesh");
  const Grid& old = Grid::of(grid());
  MESHCOMM_ASSIGN_OR_RETURN(const MeshDims merged, old.find_dims(dims));
  std::vector<MeshDim> new_dims;
  std::vector<ProcessGroup> lines;
  MeshDims order;  // The old dims, as the new grid goes through them.
  int merged_at = 0;
  for (int dim = 0; dim < old.dim_count(); ++dim) {
    if (dim == merged[0]) {
      merged_at = static_cast<int>(new_dims.size());
      new_dims.push_back({name, old.count(merged)});
      lines.emplace_back();
      order.insert(order.end(), merged.begin(), merged.end());
    } else if (!internal::contains(merged, dim)) {
      new_dims.push_back(old.dims()[dim]);
      lines.push_back(state_->lines[dim]);
      order.push_back(dim);
    }
  }
  MESHCOMM_ASSIGN_OR_RETURN(const RankGrid flat, RankGrid::create(std::move(new_dims), old.ranks_along(order, 0)));
  MeshState mesh = unconnected(state_->world, flat);
  mesh.lines = std::move(lines);
  return connect(std::move(mesh), {merged_at});
}

}  // namespace meshcomm
