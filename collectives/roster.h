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

  bool has(GroupRank rank) const { return rank.value() >= 0 && rank.value() < size(); }
  // Out of range for one who is no member. An optional would stall the processor, which shows in a small call.
  GroupRank position_of(Rank rank) const {
    const auto* const position = std::get_if<GroupRank>(&rank);
    return position != nullptr ? *position : translate(*std::get_if<GlobalRank>(&rank));
  }
  std::optional<GroupRank> find(Rank rank) const {
    const GroupRank position = position_of(rank);
    return has(position) ? std::optional(position) : std::nullopt;
  }
  // Why find() gave nothing. `role` is what the rank was given as, such as "root".
  [[gnu::cold]] absl::Status not_a_member(Rank rank, const char* role) const;

  std::string describe() const;  // mesh dim "tp" (global ranks 4,5,6,7)

 private:
  Roster() = default;
  GroupRank translate(GlobalRank rank) const;

  std::vector<GlobalRank> members_;
  absl::flat_hash_map<GlobalRank, GroupRank> positions_;
  GroupRank rank_{0};
  std::string name_;
};

}  // namespace meshcomm::internal
