#include "meshcomm/core/rank.h"

#include <ostream>

#include "absl/strings/str_cat.h"

namespace meshcomm {

std::string to_string(Rank rank) {
  if (const auto* global = std::get_if<GlobalRank>(&rank)) return absl::StrCat("GlobalRank(", global->value(), ")");
  return absl::StrCat("GroupRank(", std::get<GroupRank>(rank).value(), ")");
}

std::ostream& operator<<(std::ostream& out, Rank rank) { return out << to_string(rank); }

}  // namespace meshcomm
