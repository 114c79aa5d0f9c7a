#pragma once

#include <vector>

#include "absl/types/span.h"
#include "meshcomm/core/rank.h"

namespace meshcomm::internal {

// Which ranks share a host. Default-constructed, it takes all ranks to be on one.
class Hosts {
 public:
  Hosts() = default;
  // For each global rank, the lowest rank on its host.
  explicit Hosts(absl::Span<const int> lowest) : lowest_(lowest.begin(), lowest.end()), members_(lowest.size()) {
    for (int rank = 0; rank < std::ssize(lowest); ++rank) members_[lowest[rank]].emplace_back(rank);
    if (!members_.empty() && members_[0].size() == lowest.size()) *this = Hosts();
  }

  bool together(GlobalRank a, GlobalRank b) const {
    return lowest_.empty() || lowest_[a.value()] == lowest_[b.value()];
  }
  // The ranks on `rank`'s host, in order. None when there is only one host, and so nothing to prefer.
  absl::Span<const GlobalRank> neighbours(GlobalRank rank) const {
    return lowest_.empty() ? absl::Span<const GlobalRank>() : members_[lowest_[rank.value()]];
  }

 private:
  std::vector<int> lowest_;
  std::vector<std::vector<GlobalRank>> members_;  // By lowest rank.
};

}  // namespace meshcomm::internal
