#include "meshcomm/dtensor/inventory.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/dtensor/dtensor_state.h"
#include "meshcomm/dtensor/pairing.h"
#include "meshcomm/dtensor/pieces.h"

namespace meshcomm::internal {
namespace {

using Piece = Pieces::Piece;
using PieceKey = std::tuple<void*, DType, Shape, Shape, Shape>;

PieceKey key_of(const Piece& piece) {
  return {piece.tensor.data(), piece.tensor.dtype(), piece.tensor.shape(), piece.tensor.strides(), piece.offset};
}

class Stocktaker {
 public:
  explicit Stocktaker(const World& world) : world_(world) {}

  absl::StatusOr<Inventory> take(const StateDict& from, const StateDict& to) && {
    for (const bool is_target : {false, true}) {
      for (const auto& [name, tensor] : is_target ? to : from) {
        const absl::Status status = add(name, tensor, is_target);
        if (!status.ok()) return with_context(status, absl::StrCat(is_target ? "target \"" : "source \"", name, "\""));
      }
    }
    MESHCOMM_RETURN_IF_ERROR(check_apart());
    return std::move(inventory_);
  }

 private:
  absl::Status add(const std::string& name, const AnyTensor& tensor, bool is_target) {
    is_target_ = is_target;
    Entry entry{name};
    const auto* const spread = std::get_if<DTensor>(&tensor);
    if (spread && DTensorState::of(*spread) && !spread->mesh().coordinate()) return absl::OkStatus();
    MESHCOMM_RETURN_IF_ERROR(std::visit([&](const auto& kind) { return take_apart(kind, entry); }, tensor));
    if (!is_target) {
      std::vector<PieceKey> keys;
      keys.reserve(entry.pieces.size());
      for (const int piece : entry.pieces) keys.push_back(key_of(inventory_.pieces[piece]));
      const auto tie = std::tuple(std::move(keys), entry.shape, entry.term.layout);
      entry.tied_to = entry.pieces.empty() ? name : first_names_.emplace(tie, name).first->second;
    }
    (is_target ? inventory_.targets : inventory_.sources).push_back(std::move(entry));
    return absl::OkStatus();
  }

  absl::Status take_apart(const Tensor& tensor, Entry& entry) {
    return take_apart(Pieces{tensor.shape(), tensor.dtype(), {{Shape(tensor.shape().size(), 0), tensor}}}, entry);
  }

  absl::Status take_apart(const Pieces& whole, Entry& entry) {
    MESHCOMM_RETURN_IF_ERROR(checked_nbytes(whole.shape, whole.dtype).status());
    entry.shape = whole.shape;
    entry.dtype = whole.dtype;
    for (const Piece& piece : whole.pieces) {
      MESHCOMM_RETURN_IF_ERROR(check_piece(piece, whole));
      MESHCOMM_ASSIGN_OR_RETURN(Tensor storage, storage_of(piece.tensor));
      add_piece({piece.offset, std::move(storage)}, entry);
    }
    return absl::OkStatus();
  }

  absl::Status take_apart(const DTensor& tensor, Entry& entry) {
    MESHCOMM_ASSIGN_OR_RETURN(Tensor local, tensor.to_local());
    MESHCOMM_ASSIGN_OR_RETURN(local, storage_of(local));
    entry.shape = tensor.shape();
    entry.dtype = tensor.dtype();
    const Layout& layout = tensor.layout();
    const Grid& grid = Tiling::of(layout).grid();
    // to_local() has checked it.
    const int position = *MeshState::of(tensor.mesh())->position;
    // The other end is on no grid that this rank knows.
    if (is_target_) {
      spread_targets_.insert(entry.name);
      const Roles roles({}, layout);
      if (grid.index(position, roles.pinned) != 0) {
        const Piece whole{{}, local};
        if (!target_keys_.insert(key_of(whole)).second) return absl::OkStatus();
        // Pinned dims come with a blank.
        inventory_.blanks.emplace_back(local, *roles.blank);
        blanked_.emplace_back(Entry{entry.name}, whole);
        return absl::OkStatus();
      }
    } else if (const MeshDims reduced = Roles(layout, {}).reduced; !reduced.empty()) {
      entry.term = {folds_of(layout, reduced), grid.index(position, MeshDims(reduced.rbegin(), reduced.rend())),
                    mix(Tiling::of(layout).fingerprint(), GroupAccess::identity(tensor.mesh().world()))};
    }
    for (const Box& box : layout.boxes(tensor.mesh().world().rank())) {
      MESHCOMM_ASSIGN_OR_RETURN(Tensor view, view_box(local, box));
      add_piece({box.offset, std::move(view)}, entry);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> storage_of(Tensor tensor) {
    const TensorState* const state = TensorAccess::state(tensor);
    if (state->device.is_meta()) {
      if (!is_target_) return absl::FailedPreconditionError("it is a meta tensor, so it has no values.");
      auto& [meta, storage] = inventory_.new_storage[state];
      if (TensorAccess::state(meta) == nullptr) {
        MESHCOMM_ASSIGN_OR_RETURN(storage,
                                  empty_for_any_stream(world_, world_.device(), tensor.shape(), tensor.dtype()));
        meta = tensor;
      }
      tensor = storage;
    } else if (is_target_ && state->overlaps_itself) {
      return self_overlap_error(*state);
    }
    if (!inventory_.device) inventory_.device = tensor.device();
    if (inventory_.device == tensor.device()) return tensor;
    return absl::InvalidArgumentError(absl::StrCat("it is on ", to_string(tensor.device()), " and an earlier one on ",
                                                   to_string(*inventory_.device),
                                                   ". Make a Transfer for each device."));
  }

  void add_piece(Piece piece, Entry& entry) {
    if (piece.tensor.numel() == 0 || (is_target_ && !target_keys_.insert(key_of(piece)).second)) return;
    entry.pieces.push_back(static_cast<int>(inventory_.pieces.size()));
    inventory_.pieces.push_back(std::move(piece));
  }

  // A target may share memory only with its own source, and only where it would receive what is already there.
  absl::Status check_apart() const {
    std::vector<MemoryUse> uses;  // The sources come first, so the second of two in conflict is a target.
    std::vector<std::pair<const Entry*, const Piece*>> users;
    const auto add_use = [&](const Entry& entry, const Piece& piece, bool writes) {
      uses.push_back({TensorAccess::state(piece.tensor), writes});
      users.emplace_back(&entry, &piece);
    };
    for (const bool writes : {false, true}) {
      for (const Entry& entry : writes ? inventory_.targets : inventory_.sources) {
        for (const int index : entry.pieces) add_use(entry, inventory_.pieces[index], writes);
      }
    }
    for (const auto& [entry, piece] : blanked_) add_use(entry, piece, true);
    const auto conflict = find_conflict(uses, [&](size_t a, size_t b) {
      const Entry& other = *users[a].first;
      const Entry& target = *users[b].first;
      if (uses[a].writes) return &other == &target && spread_targets_.contains(target.name);
      const bool is_blanked = target.pieces.empty();
      return !is_blanked && other.term.folds.empty() && other.tied_to == tied_to(target.name) &&
             coincide(*users[a].second, *users[b].second);
    });
    if (!conflict) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("target \"", users[conflict->second].first->name, "\" shares memory with ",
                     uses[conflict->first].writes ? "target \"" : "source \"", users[conflict->first].first->name,
                     "\". Give it storage of its own."));
  }

  std::optional<std::string> tied_to(const std::string& name) const {
    const auto found = std::partition_point(inventory_.sources.begin(), inventory_.sources.end(),
                                            [&](const Entry& entry) { return entry.name < name; });
    return found != inventory_.sources.end() && found->name == name ? std::optional(found->tied_to) : std::nullopt;
  }

  const World& world_;
  Inventory inventory_;
  bool is_target_ = false;  // Of the entry being added.
  std::set<PieceKey> target_keys_;
  std::vector<std::pair<Entry, Piece>> blanked_;
  std::set<std::string> spread_targets_;  // DTensors, whose boxes cannot overlap each other.
  std::map<std::tuple<std::vector<PieceKey>, Shape, uint64_t>, std::string> first_names_;
};

}  // namespace

absl::StatusOr<Inventory> Inventory::take(const World& world, const StateDict& from, const StateDict& to) {
  return Stocktaker(world).take(from, to);
}

void Inventory::commit() const {
  for (const auto& [state, pair] : new_storage) *TensorAccess::state(pair.first) = *TensorAccess::state(pair.second);
}

}  // namespace meshcomm::internal
