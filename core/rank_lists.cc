#include "meshcomm/core/rank_lists.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace meshcomm::internal {

std::string list_ranks(absl::Span<const GlobalRank> ranks) {
  constexpr size_t kLongest = 16;
  if (ranks.size() > kLongest) {
    return absl::StrCat(list_ranks(ranks.first(8)), ",...,", ranks.back().value(), "; ", ranks.size(), " in all");
  }
  return absl::StrJoin(ranks, ",", [](std::string* out, GlobalRank rank) { absl::StrAppend(out, rank.value()); });
}

absl::Status not_among(absl::Span<const GlobalRank> members, Rank rank, const char* role, const char* whole) {
  const int value = std::visit([](auto either) { return either.value(); }, rank);
  std::string message = absl::StrCat(role, " ", to_string(rank));
  const auto suggest = [&](Rank meant, Rank synonym) {
    absl::StrAppend(&message, " Did you mean ", to_string(meant), ", which is ", to_string(synonym), " here?");
  };
  if (std::holds_alternative<GlobalRank>(rank)) {
    message += " is not a member.";
    if (value >= 0 && value < std::ssize(members)) suggest(GroupRank(value), members[value]);
  } else {
    absl::StrAppend(&message, " is out of range for a ", whole, " of ", members.size(), ".");
    const auto* const found = std::find(members.begin(), members.end(), GlobalRank(value));
    if (found != members.end()) suggest(*found, GroupRank(static_cast<int>(found - members.begin())));
  }
  return absl::InvalidArgumentError(message);
}

}  // namespace meshcomm::internal
