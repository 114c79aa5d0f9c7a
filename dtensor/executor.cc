#include "meshcomm/dtensor/executor.h"

#include <algorithm>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/refusal_ledger.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/core/local_ops.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/dtensor/lowering.h"
#include "meshcomm/dtensor/verdict.h"

namespace meshcomm::internal {
namespace {

uint64_t fingerprint_of(const DeviceMesh& mesh) { return Grid::of(mesh.grid()).fingerprint(); }

uint64_t fingerprint_of(const DeviceMesh& from, const DeviceMesh& to) {
  return mix(fingerprint_of(from), fingerprint_of(to));
}

// The group that has every rank of both meshes. It is default-constructed outside a mesh that is both.
ProcessGroup exchange_group(const DeviceMesh& from, const DeviceMesh& to) {
  return fingerprint_of(from) == fingerprint_of(to) ? MeshState::of(to)->transfers
                                                    : GroupAccess::transfer_group(to.world());
}

// Forgets the entry that was used longest ago.
template <typename Value, size_t kCapacity>
class RecentlyUsed {
 public:
  Value& operator[](uint64_t key) {
    if (entries_.size() == kCapacity && !entries_.contains(key)) {
      entries_.erase(std::min_element(entries_.begin(), entries_.end(),
                                      [](const auto& a, const auto& b) { return a.second.use < b.second.use; }));
    }
    Entry& entry = entries_[key];
    entry.use = ++uses_;
    return entry.value;
  }

 private:
  struct Entry {
    Value value;
    uint64_t use = 0;
  };
  absl::flat_hash_map<uint64_t, Entry> entries_;
  uint64_t uses_ = 0;
};

// What a mesh and its slices remember between calls.
struct Memory {
  static Memory& of(const DeviceMesh& mesh) {
    MeshState::Attachment& attachment = *MeshState::of(mesh)->attachment;
    std::call_once(attachment.made, [&] { attachment.object = std::make_shared<Memory>(mesh.world()); });
    return *static_cast<Memory*>(attachment.object.get());
  }

  explicit Memory(const World& world) : hosts(GroupAccess::hosts(world)) {}

  const Hosts hosts;
  std::mutex mutex;                                          // Guards the rest.
  RecentlyUsed<std::shared_ptr<LoweredRoute>, 1024> routes;  // By layouts, dtype, device and strides.
  RecentlyUsed<Tensor, 8> scratch;                           // By slice, device and stream.
};

uint64_t strides_key(const TensorState* local) {
  return local == nullptr || local->contiguous ? 0 : hash_dims(local->strides);
}

class Execution {
 public:
  Execution(const Move& move, const CallOptions& options)
      : move_(move),
        options_(options),
        mesh_(*MeshState::of(move.to.mesh)),
        memory_(Memory::of(move.to.mesh)),
        source_(TensorAccess::state(move.from.local)),
        target_(TensorAccess::state(move.to.local)),
        meshes_(fingerprint_of(move.from.mesh, move.to.mesh)),
        origin_{move.name, mix(Tiling::of(move.from.layout).fingerprint(), Tiling::of(move.to.layout).fingerprint())} {}

  absl::Status run() {
    if (source_ == nullptr && target_ == nullptr) return absl::OkStatus();
    device_ = choose_device();
    absl::Status status = prepare_tensors();
    const std::shared_ptr<LoweredRoute> route = find_route();
    Tensor scratch;
    if (status.ok() && route->scratch_bytes > 0) status = find_scratch(route->scratch_bytes, scratch);
    const ProcessGroup exchanges = exchange_group(move_.from.mesh, move_.to.mesh);
    const Groups groups{MeshState::of(move_.from.mesh), &mesh_, &exchanges};
    RefusalLedger& ledger = RefusalLedger::of(exchanges);
    if (!status.ok()) [[unlikely]] {
      route->program.tell_peers(groups, ledger.note_refusal(meshes_, as_peers_see_it(status)));
      return with_context(status, move_.name);
    }
    const absl::StatusOr<uint64_t> refusals = ledger.note_call(meshes_);
    if (!refusals.ok()) [[unlikely]] {
      route->program.abandon(groups, refusals.status());
      return refusals.status();
    }
    origin_.fingerprint = mix(origin_.fingerprint, *refusals);
    std::byte* const buffers[] = {source_ ? source_->data : nullptr, target_ ? target_->data : nullptr,
                                  scratch_data(scratch)};
    status = route->program.run(buffers, options_, groups, origin_);
    if (device_.is_cuda()) status.Update(keep_until_done({source_tensor(), move_.to.local, scratch}, options_.stream));
    return status;
  }

 private:
  static std::byte* scratch_data(const Tensor& scratch) {
    const TensorState* const state = TensorAccess::state(scratch);
    return state ? state->data : nullptr;
  }

  const Tensor& source_tensor() const { return TensorAccess::state(moved_source_) ? moved_source_ : move_.from.local; }

  absl::Status as_peers_see_it(const absl::Status& refusal) const {
    return absl::FailedPreconditionError(absl::StrCat(move_.name, " was refused on ",
                                                      name_rank(mesh_.world, mesh_.world.rank()),
                                                      ", and not on every rank: ", refusal.message()));
  }

  Device choose_device() const {
    if (target_ && !target_->device.is_meta()) return target_->device;
    const bool follows_source = move_.is_new ? move_.from.layout.grid() == mesh_.grid : target_ == nullptr;
    return follows_source && !source_->device.is_meta() ? source_->device : mesh_.world.device();
  }

  absl::Status prepare_tensors() {
    if (source_ && source_->device.is_meta()) {
      return absl::FailedPreconditionError(absl::StrCat("the source is a meta tensor on global rank ",
                                                        mesh_.world.rank().value(), ", so it has no values."));
    }
    if (source_ && source_->device != device_) {
      MESHCOMM_ASSIGN_OR_RETURN(moved_source_, move_.from.local.to(device_, options_));
      source_ = TensorAccess::state(moved_source_);
    }
    if (target_ == nullptr) return absl::OkStatus();
    if (target_->device.is_meta()) return give_storage(move_.to.local, mesh_.world, device_, options_.stream);
    if (target_->overlaps_itself) return self_overlap_error(*target_);
    aliased_ = source_ && overlap(*source_, *target_);
    return absl::OkStatus();
  }

  bool source_spans_transfers() const { return MeshState::of(move_.from.mesh)->spans_transfers; }
  uint64_t device_key() const { return std::hash<Device>()(device_); }

  std::shared_ptr<LoweredRoute> find_route() {
    const uint64_t kind = device_key() << 8 | static_cast<uint64_t>(move_.to.dtype) << 3 | (aliased_ ? 1 : 0) |
                          (source_spans_transfers() ? 2 : 0) | (mesh_.spans_transfers ? 4 : 0);
    const uint64_t key =
        mix(mix(mix(origin_.fingerprint, meshes_), kind), mix(strides_key(source_), strides_key(target_)));
    const std::scoped_lock lock(memory_.mutex);
    std::shared_ptr<LoweredRoute>& route = memory_.routes[key];
    if (!route) [[unlikely]]
      route = std::make_shared<LoweredRoute>(plan());
    return route;
  }

  LoweredRoute plan() const {
    const GlobalRank rank = mesh_.world.rank();
    const Surroundings surroundings{memory_.hosts, source_spans_transfers(), mesh_.spans_transfers};
    const Route route{rank, move_.to.dtype, plan_stages(move_.from.layout, move_.to.layout, rank, surroundings)};
    return lower(route,
                 {device_, source_ ? source_->strides : Shape(), target_ ? target_->strides : Shape(), aliased_});
  }

  absl::Status find_scratch(int64_t bytes, Tensor& scratch) {
    const auto allocate = [&] { return empty_on(mesh_.world, device_, {bytes}, DType::uint8, options_.stream); };
    if (move_.is_new) {
      MESHCOMM_ASSIGN_OR_RETURN(scratch, allocate());
      return absl::OkStatus();
    }
    const std::scoped_lock lock(memory_.mutex);
    const auto stream = reinterpret_cast<uintptr_t>(options_.stream);
    Tensor& kept = memory_.scratch[mix(mix(fingerprint_of(move_.to.mesh), device_key()), stream)];
    if (kept.numel() < bytes) {
      kept = Tensor();
      MESHCOMM_ASSIGN_OR_RETURN(kept, allocate());
    }
    scratch = kept;
    return absl::OkStatus();
  }

  const Move& move_;
  const CallOptions& options_;
  const MeshState& mesh_;
  Memory& memory_;
  const TensorState* source_;
  const TensorState* const target_;
  const uint64_t meshes_;
  Origin origin_;
  Device device_ = Device::cpu();
  Tensor moved_source_;
  bool aliased_ = false;
};

}  // namespace

absl::StatusOr<Tensor> empty_on(const World& world, Device device, Dims shape, DType dtype, Stream stream) {
  return device == world.device() ? world.empty(shape, dtype, stream) : empty_for_stream(shape, dtype, device, stream);
}

absl::StatusOr<Tensor> empty_for_any_stream(const World& world, Device device, Dims shape, DType dtype) {
  return device.is_cuda() ? Tensor::empty(shape, dtype, device) : empty_on(world, device, shape, dtype, nullptr);
}

absl::Status give_storage(const Tensor& meta, const World& world, Device device, Stream stream) {
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor real, empty_on(world, device, meta.shape(), meta.dtype(), stream));
  *TensorAccess::state(meta) = *TensorAccess::state(real);
  return absl::OkStatus();
}

absl::Status execute(const Move& move, const CallOptions& options) { return Execution(move, options).run(); }

absl::Status refuse(const char* name, const DeviceMesh& from, const DeviceMesh& to, const absl::Status& cause) {
  if (MeshState::of(from)->position || MeshState::of(to)->position) {
    RefusalLedger::of(exchange_group(from, to)).note_refusal(fingerprint_of(from, to), cause);
  }
  return with_context(cause, name);
}

}  // namespace meshcomm::internal
