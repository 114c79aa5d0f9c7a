#include "meshcomm/dtensor/directory.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/dtensor/verdict.h"

namespace meshcomm::internal {
namespace {

// A block that has several holders is shared among them in parts of at least this size.
constexpr int64_t kSmallestShareBytes = 1 << 20;

enum DeviceKind : uint64_t { kNoTensors, kCpu, kCuda };

// One block of a tensor, or of the terms of one Partial.
struct Cell {
  Extent block;
  std::vector<Fold> folds;
  std::vector<std::vector<Holder>> terms;
};

// What the members hold under one name.
struct Listing {
  struct Claim {
    int member;
    Shape shape;
    DType dtype;
  };
  std::vector<Claim> claims;                          // The first, and those that differ from it.
  std::set<std::string> ties;                         // Each holder's Entry::tied_to.
  std::map<std::pair<Extent, uint64_t>, Cell> cells;  // By block and Term::layout.
};

class Directory {
 public:
  Directory(const ProcessGroup& group, const Inventory& inventory, bool cast)
      : group_(group),
        world_(GroupAccess::world_of(group)),
        inventory_(inventory),
        cast_(cast),
        self_(group.rank().value()),
        asked_(group.size()) {
    for (const Entry& entry : inventory.targets) listings_[entry.name];
  }

  absl::Status read(int member, const std::string& text) {
    Decoder decoder(text);
    const bool wants = decoder.number() != 0;
    if (wants && member < self_) ++turn_;
    if (const uint64_t device = decoder.number(); device != kNoTensors) members_by_device_.emplace(device, member);
    for (uint64_t left = decoder.number(); left > 0 && decoder.ok() && !listings_.empty(); --left) {
      const auto listing = listings_.find(decoder.text());
      const std::string entry = decoder.text();
      if (listing != listings_.end()) read_entry(member, entry, listing->second);
    }
    if (!decoder.ok()) return absl::FailedPreconditionError(name_of(member) + " is not in Transfer::create.");
    if (members_by_device_.size() < 2) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(name_of(members_by_device_.begin()->second),
                                                      " has CPU tensors and ",
                                                      name_of(members_by_device_.rbegin()->second), " CUDA tensors."));
  }

  absl::StatusOr<Shopping> shop() && {
    for (const Entry& entry : inventory_.targets) {
      const absl::Status status = shop_for(entry, listings_[entry.name]);
      if (!status.ok()) return with_context(status, absl::StrCat("target \"", entry.name, "\""));
    }
    shopping_.is_on_cpu = members_by_device_.contains(kCpu);
    return std::move(shopping_);
  }

 private:
  std::string name_of(int member) const { return name_rank(world_, group_.members()[member]); }

  static void read_entry(int member, const std::string& text, Listing& listing) {
    Decoder decoder(text);
    Listing::Claim claim{member, decode_shape(decoder), static_cast<DType>(decoder.number())};
    if (listing.claims.empty() || claim.shape != listing.claims[0].shape || claim.dtype != listing.claims[0].dtype) {
      listing.claims.push_back(std::move(claim));
    }
    const std::string tied_to = decoder.text();
    const auto [folds, term, layout] = decode_term(decoder);
    int terms = 1;
    for (const Fold& fold : folds) terms *= fold.count;
    const uint64_t pieces = decoder.number();
    if (pieces > 0) listing.ties.insert(tied_to);
    for (uint64_t left = pieces; left > 0 && term < terms && decoder.ok(); --left) {
      const int piece = static_cast<int>(decoder.number());
      const Extent block{decode_shape(decoder), decode_shape(decoder)};
      Cell& cell = listing.cells[{block, layout}];
      if (cell.terms.empty()) cell = {block, folds, std::vector<std::vector<Holder>>(terms)};
      cell.terms[term].push_back({member, piece});
    }
  }

  absl::Status check_claims(const Entry& entry, const Listing& listing) const {
    if (listing.claims.empty()) return absl::NotFoundError("no member has a source of that name.");
    const auto describe = [&](const Listing::Claim& claim) {
      return absl::StrCat(to_string(claim.dtype), to_string(claim.shape), " on ", name_of(claim.member));
    };
    const Listing::Claim& claim = listing.claims[0];
    if (listing.claims.size() > 1) {
      return absl::FailedPreconditionError(
          absl::StrCat("its source is ", describe(claim), " but ", describe(listing.claims[1]), "."));
    }
    const bool castable = is_floating(claim.dtype) && is_floating(entry.dtype);
    if (claim.shape == entry.shape && (claim.dtype == entry.dtype || (cast_ && castable))) return absl::OkStatus();
    const char* const advice = claim.shape != entry.shape ? ""
                               : castable                 ? " To convert, set TransferOptions::cast."
                                                          : " Only floating-point dtypes can be cast.";
    return absl::FailedPreconditionError(absl::StrCat("it is ", to_string(entry.dtype), to_string(entry.shape),
                                                      ", but its source is ", describe(claim), ".", advice));
  }

  absl::Status shop_for(const Entry& entry, const Listing& listing) {
    MESHCOMM_RETURN_IF_ERROR(check_claims(entry, listing));
    std::vector<const Cell*> cells;
    std::vector<Extent> blocks;
    for (const auto& [key, cell] : listing.cells) {
      if (std::any_of(cell.terms.begin(), cell.terms.end(), [](const auto& holders) { return holders.empty(); }))
        continue;
      cells.push_back(&cell);
      blocks.push_back(cell.block);
    }
    const BoxIndex index(std::move(blocks));
    // Two names are one tensor if all who hold the second tie it to the first.
    const std::string& identity = listing.ties.size() == 1 ? *listing.ties.begin() : entry.name;
    for (const int piece : entry.pieces) {
      const Extent wanted{inventory_.pieces[piece].offset, inventory_.pieces[piece].tensor.shape()};
      const auto [first, is_new] = fetched_.emplace(std::tuple(identity, wanted, entry.dtype), piece);
      if (!is_new) {
        shopping_.echoes.push_back({piece, first->second});
        continue;
      }
      std::vector<std::pair<int, int>> candidates;  // Distance and cell.
      for (const int cell : index.cells_in(wanted)) candidates.emplace_back(distance(*cells[cell]), cell);
      std::sort(candidates.begin(), candidates.end());
      std::vector<Extent> nearest_first;
      nearest_first.reserve(candidates.size());
      for (const auto& [far, cell] : candidates) nearest_first.push_back(cells[cell]->block);
      const auto [portions, gaps] = cover(wanted, nearest_first);
      for (const auto& [candidate, block] : portions) {
        fetch(piece, block, *cells[candidates[candidate].second], listing.claims[0].dtype);
      }
      if (gaps.empty()) continue;
      return absl::NotFoundError(
          absl::StrCat("no member holds ", to_string(Box{gaps[0].offset, gaps[0].size}),
                       cells.size() < listing.cells.size() ? " with all its Partial terms." : "."));
    }
    return absl::OkStatus();
  }

  int distance(int member) const {
    const absl::Span<const int> hosts = GroupAccess::hosts(world_);
    return member == self_ ? 0 : hosts[group_.members()[member].value()] == hosts[world_.rank().value()] ? 1 : 2;
  }

  int distance(const std::vector<Holder>& holders) const {
    int nearest = 2;
    for (const Holder& holder : holders) nearest = std::min(nearest, distance(holder.member));
    return nearest;
  }

  int distance(const Cell& cell) const { return cell.folds.empty() ? distance(cell.terms[0]) : 3; }

  void fetch(int piece, const Extent& block, const Cell& cell, DType dtype) {
    std::vector<std::vector<Holder>> nearest;
    for (const std::vector<Holder>& holders : cell.terms) {
      const int least = distance(holders);
      std::erase_if(nearest.emplace_back(holders), [&](Holder holder) { return distance(holder.member) > least; });
    }
    const int64_t share =
        std::max(ceil_div(block.numel(), std::ssize(nearest[0])), kSmallestShareBytes / size_of(dtype));
    for (Extent& part : split(block, share)) {
      Fetch& fetch = shopping_.fetches.emplace_back(Fetch{piece, std::move(part), dtype, {}, cell.folds});
      for (const std::vector<Holder>& holders : nearest) {
        // Each receiver breaks ties from a different place.
        Holder best = holders[turn_ % holders.size()];
        for (size_t step = 1; step < holders.size(); ++step) {
          const Holder other = holders[(turn_ + step) % holders.size()];
          if (asked_[other.member] < asked_[best.member]) best = other;
        }
        asked_[best.member] += fetch.block.numel() * size_of(dtype);
        fetch.holders.push_back(best);
      }
    }
  }

  const ProcessGroup& group_;
  const World world_;
  const Inventory& inventory_;
  const bool cast_;
  const int self_;
  size_t turn_ = 0;  // How many earlier members want anything.
  std::map<uint64_t, int> members_by_device_;
  std::map<std::string, Listing> listings_;  // Of the names that this member wants.
  std::map<std::tuple<std::string, Extent, DType>, int> fetched_;
  std::vector<int64_t> asked_;  // Bytes, of each member.
  Shopping shopping_;
};

}  // namespace

void encode_shape(Encoder& encoder, Dims shape) {
  encoder.number(shape.size());
  for (const int64_t length : shape) encoder.number(length);
}

Shape decode_shape(Decoder& decoder) {
  Shape shape(decoder.number(kMaxDims));
  for (int64_t& length : shape) length = static_cast<int64_t>(decoder.number(INT64_MAX));
  return shape;
}

void encode_term(Encoder& encoder, const Term& term) {
  encoder.number(term.folds.size());
  for (const Fold& fold : term.folds) encoder.number(fold.count).number(static_cast<uint64_t>(fold.op));
  encoder.number(term.index).number(term.layout);
}

Term decode_term(Decoder& decoder) {
  std::vector<Fold> folds(decoder.number(kMaxDims));
  for (Fold& fold : folds) fold = {static_cast<int>(decoder.number()), static_cast<ReduceOp>(decoder.number())};
  return {std::move(folds), static_cast<int>(decoder.number()), decoder.number(UINT64_MAX)};
}

std::string list_holdings(const Inventory& inventory) {
  Encoder listing;
  listing.number(inventory.targets.empty() ? 0 : 1);
  listing.number(!inventory.device            ? kNoTensors
                 : inventory.device->is_cpu() ? kCpu
                                              : kCuda)
      .number(inventory.sources.size());
  for (const Entry& entry : inventory.sources) {
    Encoder body;
    encode_shape(body, entry.shape);
    body.number(static_cast<uint64_t>(entry.dtype)).text(entry.tied_to);
    encode_term(body, entry.term);
    body.number(entry.pieces.size());
    for (const int piece : entry.pieces) {
      body.number(piece);
      encode_shape(body, inventory.pieces[piece].offset);
      encode_shape(body, inventory.pieces[piece].tensor.shape());
    }
    listing.text(entry.name).text(body.take());
  }
  return listing.take();
}

absl::StatusOr<Shopping> find_sources(const ProcessGroup& group, const Inventory& inventory,
                                      const std::vector<std::string>& listings, bool cast) {
  Directory directory(group, inventory, cast);
  for (int member = 0; member < group.size(); ++member)
    MESHCOMM_RETURN_IF_ERROR(directory.read(member, listings[member]));
  return std::move(directory).shop();
}

}  // namespace meshcomm::internal
