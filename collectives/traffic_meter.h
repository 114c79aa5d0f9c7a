#pragma once

#include <numeric>

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/collectives/group_access.h"

namespace meshcomm::internal {

// Counts what one member's operations move. A call only adds to a tally, and the rest is worked out on request.
class TrafficMeter {
 public:
  TrafficMeter(GroupRank rank, int members) : rank_(rank), members_(members) {}

  void add(const FlatOp& op) {
    Tally& tally = tallies_[static_cast<int>(op.kind)][op.peer == rank_];
    const int64_t own = op.count * size_of(op.dtype);
    const auto of_all = [&](Dims counts) {
      return counts.empty() ? own * members_
                            : std::accumulate(counts.begin(), counts.end(), int64_t{0}) * size_of(op.dtype);
    };
    ++tally.operations;
    tally.own += own;
    if (op.kind == OpKind::all_reduce) tally.reduced += 2 * own * (members_ - 1) / members_;
    tally.all_in += of_all(op.in_counts);
    tally.all_out += of_all(op.out_counts);
  }

  Traffic total() const {
    Traffic traffic;
    for (int index = 0; index < kKinds; ++index) {
      for (const bool is_root : {false, true}) {
        const auto kind = static_cast<OpKind>(index);
        const Tally& tally = tallies_[index][is_root];
        const auto [sent, received] = moved(kind, is_root, tally);
        traffic.bytes_sent += sent;
        traffic.bytes_received += received;
        (is_point_to_point(kind) ? traffic.point_to_point : traffic.collectives) += tally.operations;
      }
    }
    return traffic;
  }

 private:
  static constexpr int kKinds = static_cast<int>(OpKind::barrier) + 1;

  struct Tally {
    int64_t operations = 0;
    int64_t own = 0, all_in = 0, all_out = 0;  // Bytes in this member's piece, and in all members' pieces.
    int64_t reduced = 0;                       // What an all_reduce moves each way: a reduce_scatter and an all_gather.
  };

  std::pair<int64_t, int64_t> moved(OpKind kind, bool is_root, const Tally& tally) const {
    const int64_t to_peers = tally.all_in - tally.own;
    const int64_t from_peers = tally.all_out - tally.own;
    const bool spreads = kind == OpKind::broadcast || kind == OpKind::scatter;
    if (kind == OpKind::all_reduce) return {tally.reduced, tally.reduced};
    if (has_root(kind) && is_root) return {spreads ? to_peers : 0, spreads ? 0 : from_peers};
    if (spreads || kind == OpKind::recv) return {0, tally.own};
    if (has_root(kind) || kind == OpKind::send) return {tally.own, 0};
    return {to_peers, from_peers};
  }

  const GroupRank rank_;
  const int members_;
  Tally tallies_[kKinds][2];
};

}  // namespace meshcomm::internal
