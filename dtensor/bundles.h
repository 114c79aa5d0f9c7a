// The tensors of a Transfer whose pattern over the whole group is a named collective.
//
// Each member tells the others its stake in each name: the boxes that it holds and those that it wants. All then judge
// the same stakes by the same rules, and so make the same bundles in the same order. A bundle is one large tensor, or
// all the small ones of one pattern and dtype. It runs as one collective or, if that would take too much scratch on any
// member, as several steps, each of which takes an equal share of every lane.
#pragma once

#include <string>
#include <vector>

#include "meshcomm/dtensor/directory.h"

namespace meshcomm::internal {

// A tensor of this size is worth a collective of its own, which needs no packing if it lies flat.
inline constexpr int64_t kOwnCollectiveBytes = 256 << 10;

// A block of one of this member's Inventory::pieces.
struct PieceBlock {
  int piece;
  Extent block;  // In the whole tensor.
};

// What one member's share of a collective's input or output is made of, in order.
using Lane = std::vector<PieceBlock>;

int64_t numel_of(const Lane& lane);
// Cuts `lane` into `parts` that follow each other, and that have the same lengths for any lane of its length.
std::vector<Lane> divide(const Lane& lane, int64_t parts);

struct Bundle {
  // What the tensors of one bundle have in common.
  struct Kind {
    Pattern pattern;
    DType source, travelling, target;
    ReduceOp op = ReduceOp::sum;
    int root = 0;

    friend auto operator<=>(const Kind&, const Kind&) = default;
  };

  // How many steps keep it within `scratch_bytes`, even if all of it is packed.
  int64_t steps_within(int64_t scratch_bytes, int members) const;

  Kind kind;
  // A lane for each member where the collective has a piece for each, and otherwise one. A broadcast has only one side.
  std::vector<Lane> in = {}, out = {};
  int64_t steps = 1;
};

std::string list_stakes(const Inventory& inventory, const Shopping& shopping, int64_t scratch_bytes);

// `listings` has every member's list_stakes(). The fetches that the bundles replace are removed from `shopping`.
std::vector<Bundle> make_bundles(const Inventory& inventory, Shopping& shopping, int self,
                                 const std::vector<std::string>& listings);

}  // namespace meshcomm::internal
