// The planner's result: what one rank does, in terms of regions and peers. It knows no memory and no dtype.
#pragma once

#include <optional>
#include <vector>

#include "meshcomm/dtensor/hosts.h"
#include "meshcomm/dtensor/tiling.h"

namespace meshcomm::internal {

// What goes to or comes from one peer, which may be this rank. Both ends have the same runs, each with its own local
// offsets. It travels as a row-major tensor of shape_of(region).
struct Parcel {
  GlobalRank peer;
  Region region;
};

// Reduces each `count` consecutive terms to one.
struct Fold {
  int count;
  ReduceOp op;
};

enum class Pattern {
  exchange,        // Sends and recvs. With folds, the terms of each region are consecutive receives.
  all_gather,      // One send, and a receive for each member.
  all_to_all,      // A send and a receive for each member.
  reduce_scatter,  // A send for each member, one receive and one fold.
  all_reduce,      // One send, one receive and one fold.
  broadcast,       // Of the whole of `to`, in place. One receive, from the root.
};

// One round of communication, which reads this rank's part of `from` and writes its part of `to`.
struct Stage {
  Pattern pattern;
  Layout from, to;
  MeshDims dims = {};  // Those of grid() that a collective runs over.
  std::vector<Parcel> sends = {}, receives = {};
  std::vector<Fold> folds = {};
  std::optional<ReduceOp> blank = {};  // The op whose identity goes wherever no parcel does.
  bool on_source_mesh = false;         // Whether it uses a group of the source's mesh, and not of the target's.

  const Grid& grid() const { return Tiling::of(on_source_mesh ? from : to).grid(); }
};

struct Route {
  GlobalRank rank;
  DType dtype;
  std::vector<Stage> stages;  // Each reads what the one before it wrote.
};

// What the planner knows beyond the two layouts. Every rank must be given the same.
struct Surroundings {
  const Hosts& hosts;
  // Whether each mesh can run a collective over all its dims at once.
  bool source_has_whole_group = true, target_has_whole_group = true;
};

// Whether a tensor of `dtype` can have `layout`'s Partials.
absl::Status check_dtype(const Layout& layout, DType dtype);

// The layouts are of one shape.
std::vector<Stage> plan_stages(const Layout& from, const Layout& to, GlobalRank rank, const Surroundings& surroundings);

}  // namespace meshcomm::internal
