// One member's two StateDicts, checked and taken apart into boxes. It never communicates.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "meshcomm/dtensor/route.h"
#include "meshcomm/dtensor/state_dict.h"

namespace meshcomm::internal {

// Which term of a Partial some values are. Whole values have no folds.
struct Term {
  std::vector<Fold> folds;
  int index = 0;        // The first fold reduces consecutive ones.
  uint64_t layout = 0;  // A fingerprint. The terms of two layouts do not add up.
};

struct Entry {
  std::string name;
  Shape shape;
  DType dtype;
  std::vector<int> pieces = {};  // Indices into Inventory::pieces.
  Term term = {};                // Of a source.
  std::string tied_to = {};      // Of a source: the first entry that has the same pieces, which may be this one.
};

struct Inventory {
  // The meta entries of `to` are given storage here, but only commit() lets their handles see it.
  static absl::StatusOr<Inventory> take(const World& world, const StateDict& from, const StateDict& to);
  void commit() const;

  std::vector<Entry> sources, targets;
  std::vector<Pieces::Piece> pieces;  // None is empty. Tied targets are here once, under their first name.
  std::vector<std::pair<Tensor, ReduceOp>> blanks;  // Targets that take the op's identity, as terms of a Partial.
  std::optional<Device> device;                     // Of all the tensors, if there are any.
  std::map<const void*, std::pair<Tensor, Tensor>> new_storage;  // A meta tensor and its storage, by its state.
};

}  // namespace meshcomm::internal
