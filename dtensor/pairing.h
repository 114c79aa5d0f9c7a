#pragma once

#include <optional>
#include <vector>

#include "meshcomm/dtensor/route.h"

namespace meshcomm::internal {

// What each mesh dim of two layouts does when one is turned into the other. Dims of size 1 do nothing.
//
// A new Partial is made without arithmetic. Along a dim that the source shards, each rank keeps its own shard and
// takes the op's identity for the rest. Otherwise, for sum and product the first rank takes the values and the others
// the identity, and for min, max and avg every rank takes a copy.
struct Roles {
  Roles(const Layout& from, const Layout& to);

  bool same_grid;

  // Dims of the source.
  MeshDims reduced;          // Partials that end.
  MeshDims source_replicas;  // Replicated, except for `parallel`.

  // Dims of both, so there are none unless `same_grid`.
  MeshDims kept;      // Nothing crosses these: a Partial that stays, or a Shard that becomes a Partial.
  MeshDims parallel;  // Nothing need cross these, which both replicate.

  // Dims of the target.
  MeshDims target_replicas;  // Every rank along them takes a copy, except for `parallel`.
  MeshDims pinned;           // Only the ranks that agree with `pin` along them take anything.
  int pin = 0;               // A position.

  std::optional<ReduceOp> blank;  // Set if some ranks take an identity.
  bool blanks_everywhere = false;
};

std::vector<Fold> folds_of(const Layout& layout, const MeshDims& partial_dims);

// The elements that `sender` has in `from` and `receiver` has in `to`, with each one's local offsets.
struct Overlap {
  Overlap(const Region& sender, const Region& receiver);
  Region at_sender, at_receiver;
};

// Pairs each receiver with one holder of each region that it needs, and gives `rank` its part in that.
Stage plan_exchange(const Layout& from, const Layout& to, const Roles& roles, GlobalRank rank, const Hosts& hosts);

}  // namespace meshcomm::internal
