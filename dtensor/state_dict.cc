#include "meshcomm/dtensor/state_dict.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/tensor_state.h"
#include "meshcomm/dtensor/verdict.h"

namespace meshcomm {
namespace {

using internal::GroupAccess;

// An owner announces its tensor as the lengths and then the dtype. The other members announce nothing.
std::string announce(const Tensor& tensor) {
  Shape words = tensor.shape();
  words.push_back(static_cast<int64_t>(tensor.dtype()));
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

std::pair<Shape, DType> read_announcement(const std::string& text) {
  Shape shape(std::max<size_t>(text.size() / sizeof(int64_t), 1));
  std::memcpy(shape.data(), text.data(), std::min(text.size(), shape.size() * sizeof(int64_t)));
  const auto dtype = static_cast<DType>(shape.back());
  shape.pop_back();
  return {shape, dtype};
}

// What this member would send, on the world's device.
absl::StatusOr<std::optional<Tensor>> offer(const World& world, const std::optional<AnyTensor>& mine,
                                            const CallOptions& options) {
  if (!mine) return std::nullopt;
  const auto* const spread = std::get_if<DTensor>(&*mine);
  if (spread && !spread->mesh().grid().ranks().empty() && !spread->mesh().coordinate()) return std::nullopt;
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor whole, full_tensor(*mine, options));
  if (internal::TensorAccess::state(whole) == nullptr) return internal::empty_handle_error("Tensor");
  if (whole.device().is_meta()) {
    return absl::FailedPreconditionError("it passed a meta tensor, which has no values. To receive, pass nothing.");
  }
  return whole.to(world.device(), options);
}

absl::StatusOr<GroupRank> find_owner(const ProcessGroup& group, const std::vector<std::string>& announcements) {
  const auto describe = [&](int member) {
    const auto [shape, dtype] = read_announcement(announcements[member]);
    return absl::StrCat("\n  ", internal::name_rank(GroupAccess::world_of(group), group.members()[member]), ": ",
                        to_string(dtype), to_string(shape));
  };
  std::optional<int> owner;
  for (int member = 0; member < group.size(); ++member) {
    if (announcements[member].empty()) continue;
    if (!owner) owner = member;
    if (announcements[member] == announcements[*owner]) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("two members passed tensors that are not copies.", describe(*owner), describe(member)));
  }
  if (owner) return GroupRank(*owner);
  return absl::NotFoundError(
      absl::StrCat("no member (global ranks ", internal::list_ranks(group.members()), ") passed a tensor."));
}

}  // namespace

absl::StatusOr<Tensor> full_tensor(const AnyTensor& tensor, const CallOptions& options) {
  if (const auto* plain = std::get_if<Tensor>(&tensor)) return *plain;
  if (const auto* spread = std::get_if<DTensor>(&tensor)) return spread->full_tensor(options);
  return absl::InvalidArgumentError("full_tensor: Pieces have no mesh to gather over. Use a Transfer.");
}

absl::StatusOr<Tensor> broadcast_from_owner(const ProcessGroup& group, const std::optional<AnyTensor>& mine,
                                            const CallOptions& options) {
  constexpr const char* kName = "broadcast_from_owner";
  if (GroupAccess::channel(group) == nullptr) return internal::empty_handle_error("ProcessGroup");
  const World world = GroupAccess::world_of(group);
  const absl::StatusOr<std::optional<Tensor>> offered = offer(world, mine, options);
  absl::StatusOr<std::string> announcement = std::string();
  if (!offered.ok()) {
    announcement = offered.status();
  } else if (*offered) {
    announcement = announce(**offered);
  }
  const auto announcements = internal::gather_or_fail(group, announcement, options);
  const absl::StatusOr<GroupRank> owner =
      announcements.ok() ? find_owner(group, *announcements) : announcements.status();
  if (!owner.ok()) return internal::with_context(owner.status(), kName);

  const auto [shape, dtype] = read_announcement((*announcements)[owner->value()]);
  absl::StatusOr<Tensor> result = *owner == group.rank() ? **offered : world.empty(shape, dtype, options.stream);
  if (!result.ok()) return GroupAccess::fail(group, internal::with_context(result.status(), kName));
  const Op broadcast = op::Broadcast{*result, *owner};
  MESHCOMM_RETURN_IF_ERROR(GroupAccess::run(group, {&broadcast, 1}, options, {kName}));
  return result;
}

}  // namespace meshcomm
