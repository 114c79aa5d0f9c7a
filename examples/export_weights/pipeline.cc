#include "pipeline.h"

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/program.h"

namespace export_weights {
namespace {

using namespace meshcomm;

absl::StatusOr<AnyTensor> without_storage(const Weight& weight, const DeviceMesh& tp_mesh) {
  if (weight.split) return DTensor::meta(tp_mesh, {*weight.split}, weight.shape, weight.dtype);
  return Tensor::empty(weight.shape, weight.dtype, Device::meta());
}

// On a GPU a call returns once its work is queued, and a copy to the host waits for that work.
absl::Status wait_for(const Tensor& tensor) {
  if (!tensor.device().is_cuda() || tensor.numel() == 0) return absl::OkStatus();
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor flat, tensor.reshape({-1}));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor first, flat.narrow(0, 0, 1));
  return first.to(Device::cpu()).status();
}

absl::Status check(const Weight& weight, const Tensor& whole, const StoredBytes& stored) {
  if (whole.shape() != weight.shape || whole.dtype() != weight.dtype) {
    return absl::DataLossError(absl::StrCat(weight.name, " arrived as ", to_string(whole), "."));
  }
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor on_host, whole.to(Device::cpu()));
  return stored.compare(weight.name, on_host);
}

}  // namespace

absl::StatusOr<StateDict> load_stage(const DeviceMesh& mesh, const std::vector<Weight>& weights,
                                     const std::filesystem::path& model) {
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh tp_mesh, mesh.slice({"tp"}));
  MESHCOMM_ASSIGN_OR_RETURN(const ProcessGroup stages, mesh.group("pp"));
  StateDict stage;
  for (const Weight& weight : weights) {
    if (GroupRank(weight.stage) != stages.rank()) continue;
    MESHCOMM_ASSIGN_OR_RETURN(stage[weight.name], without_storage(weight, tp_mesh));
  }
  MESHCOMM_RETURN_IF_ERROR(checkpoint::load(mesh.world().group(), model, stage).status());
  return stage;
}

absl::StatusOr<Exported> export_all(const DeviceMesh& mesh, const std::vector<Weight>& weights, const StateDict& stage,
                                    const StoredBytes& stored, const std::function<void(size_t)>& on_progress) {
  const World& world = mesh.world();
  MESHCOMM_ASSIGN_OR_RETURN(const ProcessGroup stages, mesh.group("pp"));
  const int tp_size = world.size() / stages.size();

  Exported exported;
  size_t done = 0;
  for (const Weight& weight : weights) {
    std::optional<AnyTensor> mine;
    if (const auto held = stage.find(weight.name); held != stage.end()) mine = held->second;

    const absl::Time start = absl::Now();
    // The owning stage gathers its shards over tp, and then each of its ranks broadcasts along pp.
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor whole, broadcast_from_owner(stages, mine, {.label = weight.name}));
    MESHCOMM_RETURN_IF_ERROR(wait_for(whole));
    MESHCOMM_RETURN_IF_ERROR(world.group().barrier());
    exported.time += absl::Now() - start;

    const int copies_held = weight.split ? 1 : tp_size;
    exported.bytes_moved += whole.nbytes() * (world.size() - copies_held);
    MESHCOMM_RETURN_IF_ERROR(world.group().agree(check(weight, whole, stored)));
    on_progress(++done);
  }
  return exported;
}

}  // namespace export_weights
