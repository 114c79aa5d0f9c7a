#include "meshcomm/collectives/roster.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/core/rank_lists.h"

namespace meshcomm::internal {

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

GroupRank Roster::translate(GlobalRank rank) const {
  const auto found = positions_.find(rank);
  return found == positions_.end() ? GroupRank(-1) : found->second;
}

absl::Status Roster::not_a_member(Rank rank, const char* role) const {
  return not_among(members_, rank, role, "group");
}

std::string Roster::describe() const { return absl::StrCat(name_, " (global ranks ", list_ranks(members_), ")"); }

}  // namespace meshcomm::internal
