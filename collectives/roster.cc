#include "meshcomm/collectives/roster.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace meshcomm::internal {
namespace {

std::string list_of(absl::Span<const GlobalRank> ranks) {
  constexpr size_t kLongest = 16;
  if (ranks.size() > kLongest) {
    return absl::StrCat(list_of(ranks.first(8)), ",...,", ranks.back().value(), "; ", ranks.size(), " in all");
  }
  return absl::StrJoin(ranks, ",", [](std::string* out, GlobalRank rank) { absl::StrAppend(out, rank.value()); });
}

}  // namespace

absl::StatusOr<Roster> Roster::create(std::vector<GlobalRank> members, GlobalRank self, int world_size,
                                      std::string name) {
  Roster roster;
  roster.members_ = std::move(members);
  roster.name_ = std::move(name);
  const auto refuse = [&](GlobalRank rank, const std::string& problem) {
    return absl::InvalidArgumentError(absl::StrCat("making ", roster.describe(), ": ", to_string(rank), problem));
  };
  for (int position = 0; position < roster.size(); ++position) {
    const GlobalRank member = roster.members_[position];
    if (member.value() < 0 || member.value() >= world_size) {
      return refuse(member, absl::StrCat(" is out of range for a world of ", world_size, "."));
    }
    if (!roster.positions_.emplace(member, GroupRank(position)).second) return refuse(member, " is listed twice.");
  }
  const std::optional<GroupRank> rank = roster.find(self);
  if (!rank) return refuse(self, ", the caller, is not listed. Only a group's members make it.");
  roster.rank_ = *rank;
  return roster;
}

absl::Status Roster::not_a_member(Rank rank, const char* role) const {
  const bool is_global = std::holds_alternative<GlobalRank>(rank);
  const int value = std::visit([](auto either) { return either.value(); }, rank);
  std::string message = absl::StrCat(role, " ", to_string(rank));
  absl::StrAppend(&message,
                  is_global ? " is not a member." : absl::StrCat(" is out of range for a group of ", size(), "."));

  const Rank other_kind = is_global ? Rank(GroupRank(value)) : Rank(GlobalRank(value));
  if (const std::optional<GroupRank> meant = find(other_kind)) {
    absl::StrAppend(&message, " Did you mean ", to_string(other_kind), ", which is ",
                    is_global ? to_string(member(*meant)) : to_string(*meant), " here?");
  }
  return absl::InvalidArgumentError(message);
}

std::string Roster::describe() const { return absl::StrCat(name_, " (global ranks ", list_of(members_), ")"); }

}  // namespace meshcomm::internal
