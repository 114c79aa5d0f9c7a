#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "meshcomm/core/rank.h"

namespace meshcomm::internal {

// A group's members, and the one place where a Rank is translated.
class Roster {
 public:
  // Refuses a list that repeats a rank, leaves the world or lacks `self`.
  static absl::StatusOr<Roster> create(std::vector<GlobalRank> members, GlobalRank self, int world_size,
                                       std::string name);

  GroupRank rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  absl::Span<const GlobalRank> members() const { return members_; }
  GlobalRank member(GroupRank rank) const { return members_[rank.value()]; }

  std::optional<GroupRank> find(Rank rank) const {
    if (const auto* position = std::get_if<GroupRank>(&rank)) {
      return position->value() >= 0 && position->value() < size() ? std::optional(*position) : std::nullopt;
    }
    const auto found = positions_.find(std::get<GlobalRank>(rank));
    return found == positions_.end() ? std::nullopt : std::optional(found->second);
  }
  // Why find() gave nothing. `role` is what the rank was given as, such as "root".
  [[gnu::cold]] absl::Status not_a_member(Rank rank, const char* role) const;

  std::string describe() const;  // mesh dim "tp" (global ranks 4,5,6,7)

 private:
  Roster() = default;

  std::vector<GlobalRank> members_;
  absl::flat_hash_map<GlobalRank, GroupRank> positions_;
  GroupRank rank_{0};
  std::string name_;
};

}  // namespace meshcomm::internal
