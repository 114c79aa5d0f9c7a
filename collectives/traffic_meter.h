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
    const auto add_unevenness = [&](Dims counts, int64_t& bytes) {
      if (counts.empty()) return;
      bytes += std::accumulate(counts.begin(), counts.end(), -op.count * members_) * size_of(op.dtype);
    };
    ++tally.operations;
    const int64_t own = op.bytes();
    tally.own += own;
    // Rounded for each call, so that a call counts the same whatever came before it.
    if (op.kind == OpKind::all_reduce) tally.reduced += 2 * own * (members_ - 1) / members_;
    add_unevenness(op.in_counts, tally.uneven_in);
    add_unevenness(op.out_counts, tally.uneven_out);
  }

  Traffic total() const {
    Traffic traffic;
    for (int index = 0; index < kOpKinds; ++index) {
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
  struct Tally {
    int64_t operations = 0;
    int64_t own = 0;                        // Bytes in this member's piece.
    int64_t uneven_in = 0, uneven_out = 0;  // How many more all the pieces had than if each were like its own.
    int64_t reduced = 0;                    // What an all_reduce moves each way: a reduce_scatter and an all_gather.
  };

  std::pair<int64_t, int64_t> moved(OpKind kind, bool is_root, const Tally& tally) const {
    const int64_t to_peers = tally.own * (members_ - 1) + tally.uneven_in;
    const int64_t from_peers = tally.own * (members_ - 1) + tally.uneven_out;
    const bool spreads = is_from_root(kind);
    if (kind == OpKind::all_reduce) return {tally.reduced, tally.reduced};
    if (has_root(kind) && is_root) return {spreads ? to_peers : 0, spreads ? 0 : from_peers};
    if (spreads || kind == OpKind::recv) return {0, tally.own};
    if (has_root(kind) || kind == OpKind::send) return {tally.own, 0};
    return {to_peers, from_peers};
  }

  const GroupRank rank_;
  const int members_;
  Tally tallies_[kOpKinds][2];
};

}  // namespace meshcomm::internal
