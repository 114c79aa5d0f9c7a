// broadcast_state takes two exchanges before any data moves, and an error in either reaches every member:
//  1. The root lists its entries, and which of their tensors are tied.
//  2. Each member says that it has the same entries, and the memory for them.
// The tensors then go as a series of broadcasts of bytes.
#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/dtensor/bundles.h"
#include "meshcomm/dtensor/dtensor_state.h"
#include "meshcomm/dtensor/pieces.h"
#include "meshcomm/dtensor/state_dict.h"
#include "meshcomm/dtensor/verdict.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm {
namespace internal {
namespace {

constexpr const char* kBroadcastState = "broadcast_state";
constexpr int64_t kBucketBytes = 32 << 20;  // The most in one broadcast.

// What a member holds of one entry.
struct LocalPart {
  std::string description;  // Members that hold the same elements, in the same tensors, describe them alike.
  std::vector<Tensor> tensors = {};
};

std::string describe_part(DType dtype, const Shape& shape, const std::vector<std::vector<Box>>& tensors) {
  std::vector<std::string> texts;
  texts.reserve(tensors.size());
  for (const std::vector<Box>& boxes : tensors) {
    texts.push_back(absl::StrJoin(boxes, "+", [](std::string* out, const Box& box) { *out += to_string(box); }));
  }
  std::string whole = to_string(dtype) + to_string(shape);
  if (tensors.size() == 1 && tensors[0].size() == 1 && tensors[0][0].size == shape) return whole;
  return absl::StrCat("{", absl::StrJoin(texts, ", "), "} of ", whole);
}

absl::StatusOr<LocalPart> local_part(const Tensor& tensor) {
  if (TensorAccess::state(tensor) == nullptr) return empty_handle_error("Tensor");
  return LocalPart{to_string(tensor.dtype()) + to_string(tensor.shape()), {tensor}};
}

absl::StatusOr<LocalPart> local_part(const Pieces& whole) {
  std::vector<std::vector<Box>> boxes;
  std::vector<Tensor> tensors;
  for (const Pieces::Piece& piece : whole.pieces) {
    MESHCOMM_RETURN_IF_ERROR(check_piece(piece, whole));
    boxes.push_back({{piece.offset, piece.tensor.shape()}});
    tensors.push_back(piece.tensor);
  }
  return LocalPart{describe_part(whole.dtype, whole.shape, boxes), std::move(tensors)};
}

absl::StatusOr<LocalPart> local_part(const DTensor& tensor) {
  if (DTensorState::of(tensor) == nullptr) return empty_handle_error("DTensor");
  const std::optional<std::vector<int>> coordinate = tensor.mesh().coordinate();
  if (!coordinate)
    return LocalPart{to_string(tensor.dtype()) + to_string(tensor.shape()) + " on a mesh of other ranks"};
  const Layout& layout = tensor.layout();
  LocalPart part{describe_part(tensor.dtype(), tensor.shape(), {layout.boxes(tensor.mesh().world().rank())}),
                 {DTensorState::of(tensor)->local}};
  for (const int dim : Tiling::of(layout).grid().wide_dims()) {
    if (!std::holds_alternative<Partial>(layout.placements()[dim])) continue;
    absl::StrAppend(&part.description, ", term ", (*coordinate)[dim], " of a ", to_string(layout.placements()[dim]));
  }
  return part;
}

std::string quoted_entry(const std::string& name) { return absl::StrCat("entry \"", name, "\""); }

class StateBroadcast {
 public:
  StateBroadcast(const ProcessGroup& group, const CallOptions& options)
      : group_(group), world_(GroupAccess::world_of(group)), options_(options) {}

  absl::Status run(const StateDict& state, Rank root) {
    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> listings,
                              gather_or_fail(group_, take_stock(state, root), options_));
    MESHCOMM_RETURN_IF_ERROR(check_roots(listings));
    const absl::Status ready = prepare(listings[root_.value()]);
    MESHCOMM_RETURN_IF_ERROR(
        gather_or_fail(group_, ready.ok() ? absl::StatusOr<std::string>("") : ready, options_).status());
    for (const std::vector<Tensor>& message : messages_) {
      if (const absl::Status status = broadcast(message); !status.ok()) return GroupAccess::fail(group_, status);
    }
    return is_root() ? absl::OkStatus() : finish();
  }

 private:
  // One of the entries' tensors. Two are tied if they have the same first slot.
  struct Slot {
    const std::string* name;
    Tensor given;
    size_t first_here, first_on_root = 0;
    Tensor storage = given;
  };

  bool is_root() const { return root_ == group_.rank(); }
  std::string name_of(size_t member) const { return name_rank(world_, group_.members()[member]); }

  absl::StatusOr<std::string> take_stock(const StateDict& state, Rank root) {
    MESHCOMM_ASSIGN_OR_RETURN(root_, group_.to_group_rank(root));
    std::map<std::tuple<const void*, DType, Shape, Shape>, size_t> firsts;
    for (const auto& [name, entry] : state) {
      absl::StatusOr<LocalPart> part = std::visit([](const auto& kind) { return local_part(kind); }, entry);
      if (!part.ok()) return with_context(part.status(), quoted_entry(name));
      descriptions_[name] = std::move(part->description);
      for (const Tensor& tensor : part->tensors) {
        const bool is_meta = tensor.device().is_meta();
        if (is_meta && is_root()) {
          return absl::FailedPreconditionError(quoted_entry(name) +
                                               " is a meta tensor at the root, so it has no values.");
        }
        const std::tuple key(is_meta ? TensorAccess::state(tensor) : tensor.data(), tensor.dtype(), tensor.shape(),
                             tensor.strides());
        const size_t first = tensor.numel() == 0 ? slots_.size() : firsts.emplace(key, slots_.size()).first->second;
        slots_.push_back({&name, tensor, first});
      }
    }
    Encoder listing;
    listing.number(root_.value());
    if (!is_root()) return listing.take();
    listing.number(descriptions_.size());
    for (const auto& [name, description] : descriptions_) listing.text(name).text(description);
    for (const Slot& slot : slots_) listing.number(slot.first_here);
    return listing.take();
  }

  absl::Status check_roots(const std::vector<std::string>& listings) const {
    const auto root_of = [&](size_t member) { return Decoder(listings[member]).number(); };
    for (size_t member = 1; member < listings.size(); ++member) {
      if (root_of(member) == root_of(0)) continue;
      return absl::FailedPreconditionError(absl::StrCat("the root is GroupRank(", root_of(0), ") for ", name_of(0),
                                                        ", but GroupRank(", root_of(member), ") for ", name_of(member),
                                                        "."));
    }
    return absl::OkStatus();
  }

  absl::Status prepare(const std::string& listing) {
    MESHCOMM_RETURN_IF_ERROR(compare_with_root(listing));
    if (!is_root()) MESHCOMM_RETURN_IF_ERROR(find_storage());
    if (group_.size() == 1) return absl::OkStatus();
    MESHCOMM_RETURN_IF_ERROR(plan_messages());
    int64_t staged = 0;
    for (const std::vector<Tensor>& message : messages_) {
      if (!is_direct(message)) staged = std::max(staged, bytes_in(message));
    }
    MESHCOMM_ASSIGN_OR_RETURN(bucket_, world_.empty({staged}, DType::uint8, options_.stream));
    return absl::OkStatus();
  }

  absl::Status compare_with_root(const std::string& listing) {
    Decoder decoder(listing);
    decoder.number();
    std::map<std::string, std::string> theirs;
    for (uint64_t left = decoder.number(listing.size()); left > 0; --left) {
      std::string& description = theirs[decoder.text()];
      description = decoder.text();
    }
    for (const auto* const names : {&theirs, &descriptions_}) {
      for (const auto& entry : *names) {
        const auto on = [&](const auto& side) { return side.contains(entry.first) ? side.at(entry.first) : "absent"; };
        if (on(descriptions_) == on(theirs)) continue;
        return absl::FailedPreconditionError(absl::StrCat(quoted_entry(entry.first), " is ", on(descriptions_),
                                                          " here, but ", on(theirs), " at the root, ",
                                                          name_of(root_.value()), "."));
      }
    }
    for (size_t at = 0; at < slots_.size(); ++at) {
      Slot& slot = slots_[at];
      slot.first_on_root = decoder.number(at);
      if (slot.first_on_root == slots_[slot.first_here].first_on_root) continue;
      return absl::FailedPreconditionError(absl::StrCat(quoted_entry(*slot.name), " is tied to ",
                                                        quoted_entry(*slots_[slot.first_here].name),
                                                        " here, but not at the root, ", name_of(root_.value()),
                                                        ". Tie them there too, or give each its own tensor."));
    }
    return absl::OkStatus();
  }

  absl::Status find_storage() {
    std::vector<MemoryUse> uses;
    std::vector<const std::string*> names;  // Of each use.
    for (size_t at = 0; at < slots_.size(); ++at) {
      Slot& slot = slots_[at];
      const TensorState* const state = TensorAccess::state(slot.given);
      if (slot.first_here != at) continue;
      if (!state->device.is_meta()) {
        if (state->overlaps_itself) return with_context(self_overlap_error(*state), quoted_entry(*slot.name));
        uses.push_back({state, true});
        names.push_back(slot.name);
      } else if (const Tensor& twin = slots_[slot.first_on_root].storage; twin.device() == world_.device()) {
        slot.storage = twin;
      } else {
        MESHCOMM_ASSIGN_OR_RETURN(slot.storage, world_.empty(state->shape, state->dtype, options_.stream));
      }
    }
    const auto conflict = find_conflict(uses, [](size_t, size_t) { return false; });
    if (!conflict) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(quoted_entry(*names[conflict->first]), " and ",
                                                   quoted_entry(*names[conflict->second]),
                                                   " share memory without being tied. Give each its own."));
  }

  // It goes by sizes alone, so all members make the same messages.
  absl::Status plan_messages() {
    // With the widest elements first, each tensor in a bucket is aligned with no padding.
    std::map<int64_t, std::vector<Tensor>, std::greater<>> small;
    for (size_t at = 0; at < slots_.size(); ++at) {
      const Tensor& tensor = slots_[at].storage;
      if (slots_[at].first_on_root != at || tensor.numel() == 0) continue;
      const Extent whole{Shape(tensor.shape().size(), 0), tensor.shape()};
      for (const Extent& block : split(whole, kBucketBytes / size_of(tensor.dtype()))) {
        MESHCOMM_ASSIGN_OR_RETURN(Tensor part, view_block(tensor, whole.offset, block));
        (part.nbytes() < kOwnCollectiveBytes ? small[size_of(tensor.dtype())] : messages_.emplace_back())
            .push_back(std::move(part));
      }
    }
    for (int64_t room = 0; const auto& [width, parts] : small) {
      for (const Tensor& part : parts) {
        if (part.nbytes() > room) {
          messages_.emplace_back();
          room = kBucketBytes;
        }
        room -= part.nbytes();
        messages_.back().push_back(part);
      }
    }
    return absl::OkStatus();
  }

  static int64_t bytes_in(const std::vector<Tensor>& message) {
    int64_t bytes = 0;
    for (const Tensor& part : message) bytes += part.nbytes();
    return bytes;
  }

  bool is_direct(const std::vector<Tensor>& message) const {
    return message.size() == 1 && message[0].is_contiguous() && message[0].device() == world_.device();
  }

  static absl::StatusOr<Tensor> view_into(const Tensor& memory, int64_t offset, Dims shape, DType dtype) {
    const TensorState& state = *TensorAccess::state(memory);
    return Tensor::view(state.data + offset, shape, dtype, state.device, {}, state.owner);
  }

  absl::Status broadcast(const std::vector<Tensor>& message) const {
    const bool direct = is_direct(message);
    if (!direct && is_root()) MESHCOMM_RETURN_IF_ERROR(copy_through_bucket(message));
    MESHCOMM_ASSIGN_OR_RETURN(Tensor bytes,
                              view_into(direct ? message[0] : bucket_, 0, {bytes_in(message)}, DType::uint8));
    const Op op = op::Broadcast{std::move(bytes), root_};
    MESHCOMM_RETURN_IF_ERROR(GroupAccess::run(group_, {&op, 1}, options_, {kBroadcastState}));
    return direct || is_root() ? absl::OkStatus() : copy_through_bucket(message);
  }

  absl::Status copy_through_bucket(const std::vector<Tensor>& message) const {
    for (int64_t offset = 0; const Tensor& part : message) {
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor staged, view_into(bucket_, offset, part.shape(), part.dtype()));
      MESHCOMM_RETURN_IF_ERROR(is_root() ? staged.copy_from(part, options_) : part.copy_from(staged, options_));
      offset += part.nbytes();
    }
    return absl::OkStatus();
  }

  // Fills what is tied only at the root, and lets the meta tensors' handles see their storage.
  absl::Status finish() const {
    for (size_t at = 0; at < slots_.size(); ++at) {
      const Slot& slot = slots_[at];
      if (slot.first_here != at) continue;
      MESHCOMM_RETURN_IF_ERROR(slot.storage.copy_from(slots_[slot.first_on_root].storage, options_));
      if (slot.given.device().is_meta()) *TensorAccess::state(slot.given) = *TensorAccess::state(slot.storage);
    }
    return absl::OkStatus();
  }

  const ProcessGroup& group_;
  const World world_;
  const CallOptions& options_;
  GroupRank root_{0};
  std::map<std::string, std::string> descriptions_;  // By name.
  std::vector<Slot> slots_;
  std::vector<std::vector<Tensor>> messages_;  // The tensors, or parts of them, in each broadcast.
  Tensor bucket_;
};

}  // namespace
}  // namespace internal

absl::Status broadcast_state(const ProcessGroup& group, StateDict& state, Rank root, const CallOptions& options) {
  if (internal::GroupAccess::channel(group) == nullptr) return internal::empty_handle_error("ProcessGroup");
  return internal::with_context(internal::StateBroadcast(group, options).run(state, root), internal::kBroadcastState);
}

}  // namespace meshcomm
