#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "meshcomm/core/rank.h"

namespace meshcomm::internal::tiered {

// Which members share a host. Hosts are numbered in the order of their first members, who lead them.
class Topology {
 public:
  // `labels` has one for each member, equal on one host.
  Topology(GroupRank rank, absl::Span<const int> labels) : rank_(rank.value()) {
    absl::flat_hash_map<int, int> numbers;
    for (int member = 0; member < std::ssize(labels); ++member) {
      const int host = numbers.try_emplace(labels[member], hosts()).first->second;
      if (host == hosts()) members_.emplace_back();
      seats_.push_back({host, static_cast<int>(members_[host].size())});
      members_[host].push_back(member);
    }
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(seats_.size()); }
  int hosts() const { return static_cast<int>(members_.size()); }

  int host_of(int member) const { return seats_[member].host; }
  GroupRank local_rank(int member) const { return GroupRank(seats_[member].local_rank); }
  absl::Span<const int> members_on(int host) const { return members_[host]; }
  int leader_of(int host) const { return members_[host][0]; }

  int own_host() const { return host_of(rank_); }
  absl::Span<const int> local_members() const { return members_on(own_host()); }

 private:
  struct Seat {
    int host, local_rank;
  };

  int rank_;
  std::vector<Seat> seats_;
  std::vector<std::vector<int>> members_;
};

}  // namespace meshcomm::internal::tiered
