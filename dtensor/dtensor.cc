#include "meshcomm/dtensor/dtensor.h"

#include <ostream>

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/tensor_state.h"
#include "meshcomm/dtensor/executor.h"
#include "meshcomm/dtensor/route.h"
#include "meshcomm/dtensor/verdict.h"

namespace meshcomm {
namespace {

using internal::DTensorState;
using internal::Grid;
using internal::MeshState;

const DTensorState& state_or_blank(const std::shared_ptr<const DTensorState>& state) {
  static const DTensorState* const blank = new DTensorState{{}, {}, DType::float32};
  return state ? *state : *blank;
}

// A DTensor whose local part, if it has one, is meta.
absl::StatusOr<DTensorState> describe(const DeviceMesh& mesh, Placements placements, Dims shape, DType dtype) {
  if (MeshState::of(mesh) == nullptr) return internal::empty_handle_error("DeviceMesh");
  MESHCOMM_ASSIGN_OR_RETURN(Layout layout, Layout::create(mesh.grid(), std::move(placements), shape));
  MESHCOMM_RETURN_IF_ERROR(internal::check_dtype(layout, dtype));
  DTensorState state{mesh, std::move(layout), dtype};
  if (MeshState::of(mesh)->position) {
    MESHCOMM_ASSIGN_OR_RETURN(const Shape local_shape, state.layout.local_shape(mesh.world().rank()));
    MESHCOMM_ASSIGN_OR_RETURN(state.local, Tensor::empty(local_shape, dtype, Device::meta()));
  }
  return state;
}

// For a call whose two meshes make no pair. Its peers may have been given either one twice.
absl::Status refuse_on_each(const char* name, const DeviceMesh& from, const DeviceMesh& to, const absl::Status& cause) {
  for (const DeviceMesh* mesh : {&from, &to}) {
    if (MeshState::of(*mesh) != nullptr) internal::refuse(name, *mesh, *mesh, cause).IgnoreError();
  }
  return internal::with_context(cause, name);
}

absl::Status check_same_world(const char* name, const DeviceMesh& from, const DeviceMesh& to) {
  if (internal::GroupAccess::same_world(from.world(), to.world())) return absl::OkStatus();
  return refuse_on_each(
      name, from, to,
      absl::InvalidArgumentError("the two meshes are of different worlds. Use a Transfer between them."));
}

absl::StatusOr<DTensorState> move_to(const char* name, const DTensorState& from, const DeviceMesh& mesh,
                                     Placements placements, const CallOptions& options) {
  if (MeshState::of(mesh) == nullptr)
    return refuse_on_each(name, from.mesh, mesh, internal::empty_handle_error("DeviceMesh"));
  MESHCOMM_RETURN_IF_ERROR(check_same_world(name, from.mesh, mesh));
  absl::StatusOr<DTensorState> to = describe(mesh, std::move(placements), from.layout.shape(), from.dtype);
  if (!to.ok()) return internal::refuse(name, from.mesh, mesh, to.status());
  MESHCOMM_RETURN_IF_ERROR(internal::execute({name, from, *to, /*is_new=*/true}, options));
  return to;
}

absl::StatusOr<GlobalRank> find_source(const RankGrid& grid, Rank source) {
  const absl::Span<const GlobalRank> ranks = grid.ranks();
  if (const auto* global = std::get_if<GlobalRank>(&source)) {
    if (Grid::of(grid).position(*global)) return *global;
  } else if (const int position = std::get<GroupRank>(source).value(); position >= 0 && position < std::ssize(ranks)) {
    return ranks[position];
  }
  return internal::with_context(internal::not_among(ranks, source, "source", "mesh"),
                                absl::StrCat("the mesh of global ranks ", internal::list_ranks(ranks)));
}

struct Distribution {
  DTensorState from, to;
};

// All of distribute() that can fail on one rank alone.
absl::StatusOr<Distribution> prepare_distribution(const Tensor& tensor, const DeviceMesh& mesh, Placements placements,
                                                  Rank source, const CallOptions& options) {
  if (internal::TensorAccess::state(tensor) == nullptr) return internal::empty_handle_error("Tensor");
  const World& world = mesh.world();
  MESHCOMM_ASSIGN_OR_RETURN(const GlobalRank owner, find_source(mesh.grid(), source));
  MESHCOMM_ASSIGN_OR_RETURN(DTensorState to, describe(mesh, std::move(placements), tensor.shape(), tensor.dtype()));
  MESHCOMM_ASSIGN_OR_RETURN(Layout whole, Layout::create(Grid::make({}, {owner}), {}, tensor.shape()));
  DTensorState from{mesh, std::move(whole), tensor.dtype()};
  if (owner == world.rank()) {
    if (tensor.device().is_meta()) {
      return absl::FailedPreconditionError("the source is a meta tensor, so it has no values to distribute.");
    }
    MESHCOMM_ASSIGN_OR_RETURN(from.local, tensor.to(world.device(), options));
  }
  if (MeshState::of(mesh)->position) {
    MESHCOMM_RETURN_IF_ERROR(internal::give_storage(to.local, world, world.device(), options.stream));
  }
  return Distribution{std::move(from), std::move(to)};
}

}  // namespace

absl::StatusOr<DTensor> DTensor::distribute(const Tensor& tensor, const DeviceMesh& mesh, Placements placements,
                                            Rank source, const CallOptions& options) {
  constexpr const char* kName = "DTensor::distribute";
  if (MeshState::of(mesh) == nullptr) return internal::empty_handle_error("DeviceMesh");
  absl::StatusOr<Distribution> mine = prepare_distribution(tensor, mesh, std::move(placements), source, options);
  absl::StatusOr<std::string> call = mine.status().ok() ? absl::StatusOr<std::string>("") : mine.status();
  if (mine.ok()) {
    call = absl::StrCat(to_string(tensor.dtype()), to_string(mine->to.layout), " from ",
                        to_string(mine->from.layout.grid()));
  }
  MESHCOMM_RETURN_IF_ERROR(internal::with_context(internal::agree_over(*MeshState::of(mesh), call, options), kName));
  MESHCOMM_RETURN_IF_ERROR(internal::execute({kName, mine->from, mine->to, /*is_new=*/true}, options));
  return DTensorState::wrap(std::move(mine->to));
}

absl::StatusOr<DTensor> DTensor::from_local(Tensor local, const DeviceMesh& mesh, Placements placements, Dims shape) {
  MESHCOMM_ASSIGN_OR_RETURN(DTensorState state, describe(mesh, std::move(placements), shape, local.dtype()));
  if (!MeshState::of(mesh)->position) return DTensorState::wrap(std::move(state));
  if (internal::TensorAccess::state(local) == nullptr) return internal::empty_handle_error("Tensor");
  if (local.shape() != state.local.shape()) {
    const bool sharded = !internal::Tiling::of(state.layout).sharding_dims().empty();
    return absl::InvalidArgumentError(absl::StrCat(
        "DTensor::from_local: global rank ", mesh.world().rank().value(), " passed shape ", to_string(local.shape()),
        ", but its part of ", to_string(state.layout), " has shape ", to_string(state.local.shape()), ".",
        sharded ? " If the shards are not torch.chunk's, give their lengths in Shard::sizes." : ""));
  }
  state.local = std::move(local);
  return DTensorState::wrap(std::move(state));
}

absl::StatusOr<DTensor> DTensor::empty(const DeviceMesh& mesh, Placements placements, Dims shape, DType dtype,
                                       Stream stream) {
  MESHCOMM_ASSIGN_OR_RETURN(DTensorState state, describe(mesh, std::move(placements), shape, dtype));
  if (MeshState::of(mesh)->position) {
    MESHCOMM_ASSIGN_OR_RETURN(state.local, mesh.world().empty(state.local.shape(), dtype, stream));
  }
  return DTensorState::wrap(std::move(state));
}

absl::StatusOr<DTensor> DTensor::meta(const DeviceMesh& mesh, Placements placements, Dims shape, DType dtype) {
  MESHCOMM_ASSIGN_OR_RETURN(DTensorState state, describe(mesh, std::move(placements), shape, dtype));
  return DTensorState::wrap(std::move(state));
}

const DeviceMesh& DTensor::mesh() const { return state_or_blank(state_).mesh; }
const Layout& DTensor::layout() const { return state_or_blank(state_).layout; }
const Shape& DTensor::shape() const { return layout().shape(); }
DType DTensor::dtype() const { return state_or_blank(state_).dtype; }

absl::StatusOr<Tensor> DTensor::to_local() const {
  if (!state_) return internal::empty_handle_error("DTensor");
  if (!MeshState::of(mesh())->position) return MeshState::of(mesh())->outside_error("DTensor::to_local");
  return state_->local;
}

absl::StatusOr<Tensor> DTensor::full_tensor(const CallOptions& options) const {
  constexpr const char* kName = "DTensor::full_tensor";
  if (!state_) return internal::empty_handle_error("DTensor");
  if (!MeshState::of(mesh())->position) return MeshState::of(mesh())->outside_error(kName);
  MESHCOMM_ASSIGN_OR_RETURN(DTensorState full,
                            move_to(kName, *state_, mesh(), Placements(mesh().grid().dims().size()), options));
  return std::move(full.local);
}

absl::StatusOr<DTensor> DTensor::redistribute(Placements placements, const CallOptions& options) const {
  return redistribute(mesh(), std::move(placements), options);
}

absl::StatusOr<DTensor> DTensor::redistribute(const DeviceMesh& to, Placements placements,
                                              const CallOptions& options) const {
  if (!state_) return internal::empty_handle_error("DTensor");
  MESHCOMM_ASSIGN_OR_RETURN(DTensorState result,
                            move_to("DTensor::redistribute", *state_, to, std::move(placements), options));
  return DTensorState::wrap(std::move(result));
}

absl::Status DTensor::copy_from(const DTensor& source, const CallOptions& options) const {
  constexpr const char* kName = "DTensor::copy_from";
  if (!state_ || !source.state_)
    return refuse_on_each(kName, source.mesh(), mesh(), internal::empty_handle_error("DTensor"));
  MESHCOMM_RETURN_IF_ERROR(check_same_world(kName, source.mesh(), mesh()));
  if (shape() != source.shape() || dtype() != source.dtype()) [[unlikely]] {
    const std::string message = absl::StrCat("cannot copy ", to_string(source), " into ", to_string(*this),
                                             ": shapes and dtypes must be equal.");
    return internal::refuse(kName, source.mesh(), mesh(), absl::InvalidArgumentError(message));
  }
  return internal::execute({kName, *source.state_, *state_, /*is_new=*/false}, options);
}

std::string to_string(const DTensor& tensor) {
  if (DTensorState::of(tensor) == nullptr) return "no tensor";
  return to_string(tensor.dtype()) + to_string(tensor.layout());
}

std::ostream& operator<<(std::ostream& out, const DTensor& tensor) { return out << to_string(tensor); }

}  // namespace meshcomm
