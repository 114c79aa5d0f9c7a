// Who sends what to whom, where no named collective fits.
//
// A share is one term of one cell of the source; its replicas are the ranks that hold it. A receiver takes a share
// from itself if it can. Otherwise the receivers are numbered and dealt out over the replicas in turn, and one whose
// replica is on another host takes a replica on its own if there is one. Pairing::supplier is that rule. A sender does
// not ask it about every rank: it inverts the dealing, and adds the ranks of its own host.
#include "meshcomm/dtensor/pairing.h"

#include <algorithm>
#include <numeric>

namespace meshcomm::internal {
namespace {

MeshDims joined(MeshDims first, const MeshDims& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class Pairing {
 public:
  Pairing(const Tiling& from, const Tiling& to, const Roles& roles, const Hosts& hosts)
      : from_(from),
        to_(to),
        source_(from.grid()),
        target_(to.grid()),
        roles_(roles),
        hosts_(hosts),
        replica_dims_(joined(roles.source_replicas, roles.parallel)),
        receiver_dims_(joined(to.sharding_dims(), roles.target_replicas)),
        replicas_(source_.count(roles.source_replicas)),
        copies_(target_.count(roles.target_replicas)),
        period_(std::lcm<int64_t>(replicas_, copies_)) {}

  bool receives(int position) const {
    return target_.index(position, roles_.pinned) == target_.index(roles_.pin, roles_.pinned);
  }

  std::vector<Parcel> receipts(int position) const {
    const Region wanted = to_.region(position);
    const MeshDims term_dims(roles_.reduced.rbegin(), roles_.reduced.rend());  // The leftmost is reduced first.
    const int terms = source_.count(term_dims);
    std::vector<Parcel> parcels;
    for (const int cell : from_.cells_in(wanted, roles_.kept, position)) {
      const Overlap overlap(from_.region(cell), wanted);
      const int first_term = source_.first(cell, roles_.kept) + along(position, roles_.kept);
      for (int term = 0; term < terms; ++term) {
        parcels.push_back({supplier(position, first_term + source_.offset(term, term_dims)), overlap.at_receiver});
      }
    }
    return parcels;
  }

  std::vector<Parcel> dispatches(int position) const {
    const GlobalRank rank = source_.ranks()[position];
    const Region held = from_.region(position);
    const int share = source_.first(position, replica_dims_);
    std::vector<int> candidates = dealt_to(position, held);
    const auto consider = [&](GlobalRank other) {
      const std::optional<int> found = target_.position(other);
      if (found && receives(*found) && along(*found, roles_.kept) == along(position, roles_.kept)) {
        candidates.push_back(*found);
      }
    };
    consider(rank);
    for (const GlobalRank neighbour : hosts_.neighbours(rank)) consider(neighbour);
    std::sort(candidates.begin(), candidates.end());
    candidates.erase(std::unique(candidates.begin(), candidates.end()), candidates.end());

    std::vector<Parcel> parcels;
    for (const int receiver : candidates) {
      if (supplier(receiver, share) != rank) continue;
      Overlap overlap(held, to_.region(receiver));
      if (numel_of(overlap.at_sender) > 0) parcels.push_back({target_.ranks()[receiver], std::move(overlap.at_sender)});
    }
    return parcels;
  }

 private:
  // The part of a target position that its coordinates along `dims` make up.
  int along(int position, const MeshDims& dims) const { return position - target_.first(position, dims); }

  bool holds(GlobalRank rank, int share) const {
    const std::optional<int> position = source_.position(rank);
    return position && source_.first(*position, replica_dims_) == share;
  }

  // The deal moves on by one whenever it would repeat itself. Else the receivers that drop out, for holding the share
  // already, would always leave the same replicas idle.
  int dealt_replica(int64_t number) const { return static_cast<int>((number + number / period_) % replicas_); }

  GlobalRank supplier(int receiver, int share) const {
    const GlobalRank rank = target_.ranks()[receiver];
    if (holds(rank, share)) return rank;
    const int replica = dealt_replica(target_.index(receiver, receiver_dims_));
    const GlobalRank dealt =
        source_.ranks()[share + along(receiver, roles_.parallel) + source_.offset(replica, roles_.source_replicas)];
    if (hosts_.together(rank, dealt)) return dealt;
    absl::InlinedVector<GlobalRank, 8> nearby;
    size_t turn = 0;
    for (const GlobalRank neighbour : hosts_.neighbours(rank)) {
      if (holds(neighbour, share)) {
        nearby.push_back(neighbour);
      } else if (neighbour < rank && target_.position(neighbour)) {
        ++turn;
      }
    }
    return nearby.empty() ? dealt : nearby[turn % nearby.size()];
  }

  // Target positions that include all those that want part of `held` and are dealt to the source's `position`.
  std::vector<int> dealt_to(int position, const Region& held) const {
    const int replica = source_.index(position, roles_.source_replicas);
    const int base = along(position, joined(roles_.kept, roles_.parallel)) + along(roles_.pin, roles_.pinned);
    std::vector<int> found;
    // The numbers from `begin` to `end` lie within one period.
    const auto add_dealt = [&](int begin, int end) {
      const int wait = (replica - dealt_replica(begin) + replicas_) % replicas_;
      for (int number = begin + wait; number < end; number += replicas_) {
        found.push_back(base + target_.offset(number, receiver_dims_));
      }
    };
    // With many replicas each is dealt few receivers. With few, a good share of those that want `held` are its peers.
    const int receivers = target_.count(receiver_dims_);
    if (receivers / replicas_ <= replicas_) {
      for (int begin = 0; begin < receivers; begin += replicas_) {
        add_dealt(begin, std::min(begin + replicas_, receivers));
      }
    } else {
      for (const int cell : to_.cells_in(held, {}, 0)) {
        const int begin = target_.index(cell, receiver_dims_);
        add_dealt(begin, begin + copies_);
      }
    }
    return found;
  }

  const Tiling &from_, &to_;
  const Grid &source_, &target_;
  const Roles& roles_;
  const Hosts& hosts_;
  const MeshDims replica_dims_;   // Of the source.
  const MeshDims receiver_dims_;  // Of the target: a receiver's number is its index along these.
  const int replicas_, copies_;
  const int64_t period_;
};

}  // namespace

Roles::Roles(const Layout& from, const Layout& to) : same_grid(from.grid() == to.grid()) {
  for (const int dim : Tiling::of(to).grid().wide_dims()) {
    const Placement& after = to.placements()[dim];
    if (std::holds_alternative<Shard>(after)) continue;
    const Placement* const before = same_grid ? &from.placements()[dim] : nullptr;
    const auto* const partial = std::get_if<Partial>(&after);
    if (partial && before && *before == after) {
      kept.push_back(dim);
    } else if (partial && partial->reduce != ReduceOp::avg && std::get_if<Shard>(before)) {
      kept.push_back(dim);
      blank = partial->reduce;
      blanks_everywhere = true;
    } else if (partial && (partial->reduce == ReduceOp::sum || partial->reduce == ReduceOp::product)) {
      pinned.push_back(dim);
      blank = partial->reduce;
    } else {
      (std::get_if<Replicate>(before) ? parallel : target_replicas).push_back(dim);
    }
  }
  for (const int dim : Tiling::of(from).grid().wide_dims()) {
    if (contains(kept, dim) || contains(parallel, dim)) continue;
    if (std::holds_alternative<Partial>(from.placements()[dim])) reduced.push_back(dim);
    if (std::holds_alternative<Replicate>(from.placements()[dim])) source_replicas.push_back(dim);
  }
}

std::vector<Fold> folds_of(const Layout& layout, const MeshDims& partial_dims) {
  std::vector<Fold> folds;
  for (const int dim : partial_dims) {
    folds.push_back({layout.grid().dims()[dim].size, std::get<Partial>(layout.placements()[dim]).reduce});
  }
  return folds;
}

Overlap::Overlap(const Region& sender, const Region& receiver) : at_sender(sender.size()), at_receiver(sender.size()) {
  for (size_t dim = 0; dim < sender.size(); ++dim) {
    for_each_common(sender[dim], receiver[dim], [&](const Run& a, const Run& b, int64_t offset, int64_t length) {
      at_sender[dim].push_back({offset, length, a.local_offset + offset - a.offset});
      at_receiver[dim].push_back({offset, length, b.local_offset + offset - b.offset});
    });
  }
}

Stage plan_exchange(const Layout& from, const Layout& to, const Roles& roles, GlobalRank rank, const Hosts& hosts) {
  const Grid& source = Tiling::of(from).grid();
  const Pairing pairing(Tiling::of(from), Tiling::of(to), roles, hosts);
  Stage stage{Pattern::exchange, from, to};
  if (const std::optional<int> position = source.position(rank)) stage.sends = pairing.dispatches(*position);
  if (const std::optional<int> position = Tiling::of(to).grid().position(rank)) {
    const bool receives = pairing.receives(*position);
    if (receives) stage.receives = pairing.receipts(*position);
    if (!receives || roles.blanks_everywhere) stage.blank = roles.blank;
  }
  stage.folds = folds_of(from, roles.reduced);
  return stage;
}

}  // namespace meshcomm::internal
