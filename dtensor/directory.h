// Which members of a Transfer hold what, and from which of them this one takes each box that it wants.
#pragma once

#include <string>
#include <vector>

#include "meshcomm/dtensor/box_index.h"
#include "meshcomm/dtensor/inventory.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {

// One of a member's Inventory::pieces.
struct Holder {
  int member;
  int piece;
};

// A block of one of this member's pieces, and where it comes from.
struct Fetch {
  int piece;
  Extent block;                 // In the whole tensor.
  DType dtype;                  // The source's.
  std::vector<Holder> holders;  // One for each term.
  std::vector<Fold> folds;
};

// A piece that is filled from another of this member's targets, which has the same values.
struct Echo {
  int to, from;
};

struct Shopping {
  std::vector<Fetch> fetches;
  std::vector<Echo> echoes;
  bool is_on_cpu = false;  // Whether any member has CPU tensors, which tells one that has no tensors.
};

// What a member tells the others about its sources.
std::string list_holdings(const Inventory& inventory);

// `listings` has every member's list_holdings(). A box comes from this member itself if it can, else from its host,
// and otherwise from the holder that it has asked least of so far.
absl::StatusOr<Shopping> find_sources(const ProcessGroup& group, const Inventory& inventory,
                                      const std::vector<std::string>& listings, bool cast);

void encode_shape(Encoder& encoder, Dims shape);
Shape decode_shape(Decoder& decoder);
void encode_term(Encoder& encoder, const Term& term);
Term decode_term(Decoder& decoder);

}  // namespace meshcomm::internal
