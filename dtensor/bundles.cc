#include "meshcomm/dtensor/bundles.h"

#include <algorithm>
#include <set>

#include "meshcomm/core/shape_math.h"
#include "meshcomm/dtensor/rounds.h"

namespace meshcomm::internal {
namespace {

// One member's source or target of some name.
struct Side {
  bool is_named = false;  // It may be, and yet have no boxes: an empty shard.
  DType dtype = DType::uint8;
  std::vector<Extent> boxes = {};
  std::vector<int> pieces = {};  // Of the boxes.
};

struct Stake {
  Side held, wanted;
  Term term;
  int suppliers = 0;  // How many members it would take from, itself included.
};
using Stakes = std::vector<Stake>;  // By member.

int64_t volume(const std::vector<Extent>& boxes) {
  int64_t numel = 0;
  for (const Extent& box : boxes) numel += box.numel();
  return numel;
}

void encode_side(Encoder& encoder, const Side& side) {
  encoder.number(side.is_named ? 1 : 0).number(static_cast<uint64_t>(side.dtype)).number(side.boxes.size());
  for (size_t at = 0; at < side.boxes.size(); ++at) {
    encode_shape(encoder.number(side.pieces[at]), side.boxes[at].offset);
    encode_shape(encoder, side.boxes[at].size);
  }
}

Side decode_side(Decoder& decoder) {
  Side side{decoder.number() != 0, static_cast<DType>(decoder.number())};
  for (uint64_t left = decoder.number(); left > 0 && decoder.ok(); --left) {
    side.pieces.push_back(static_cast<int>(decoder.number()));
    side.boxes.push_back({decode_shape(decoder), decode_shape(decoder)});
  }
  return side;
}

std::string encode_stake(const Stake& stake) {
  Encoder encoder;
  encode_side(encoder, stake.held);
  encode_side(encoder, stake.wanted);
  encode_term(encoder, stake.term);
  return encoder.number(stake.suppliers).take();
}

Stake decode_stake(const std::string& bytes) {
  Decoder decoder(bytes);
  return {decode_side(decoder), decode_side(decoder), decode_term(decoder), static_cast<int>(decoder.number())};
}

// Goes through one member's listing, whose names are in order.
class StakeReader {
 public:
  explicit StakeReader(const std::string& listing)
      : decoder_(listing), scratch_bytes_(static_cast<int64_t>(decoder_.number(INT64_MAX))), left_(decoder_.number()) {}

  int64_t scratch_bytes() const { return scratch_bytes_; }
  // It is asked for only after advance().
  const std::string& name() const { return *name_; }
  Stake stake() const { return decode_stake(body_); }

  bool advance() {
    if (left_ == 0) return false;
    --left_;
    name_ = decoder_.text();
    body_ = decoder_.text();
    return true;
  }

  bool advance_to(const std::string& name) {
    while (name_ < name && advance()) {
    }
    return name_ == name;
  }

 private:
  Decoder decoder_;
  int64_t scratch_bytes_;
  uint64_t left_;
  std::optional<std::string> name_;
  std::string body_;
};

template <typename Test>
int count_members(const Stakes& stakes, const Test& test) {
  return static_cast<int>(std::count_if(stakes.begin(), stakes.end(), test));
}

template <typename Test>
bool for_all(const Stakes& stakes, const Test& test) {
  return std::all_of(stakes.begin(), stakes.end(), test);
}

bool holds(const Stake& stake) { return !stake.held.boxes.empty(); }
bool wants(const Stake& stake) { return !stake.wanted.boxes.empty(); }

bool is_held_once(const Stakes& stakes) {
  std::vector<Extent> boxes;
  for (const Stake& stake : stakes) boxes.insert(boxes.end(), stake.held.boxes.begin(), stake.held.boxes.end());
  const BoxIndex index(boxes);
  return std::all_of(boxes.begin(), boxes.end(), [&](const Extent& box) { return index.cells_in(box).size() == 1; });
}

// Whether the members hold the terms of one Partial dim, in the order in which a collective adds them up.
bool are_terms_in_order(const Stakes& stakes) {
  const Stake& first = stakes[0];
  int member = 0;
  return first.term.folds.size() == 1 && first.term.folds[0].count == std::ssize(stakes) &&
         for_all(stakes, [&](const Stake& stake) {
           return stake.term.index == member++ && stake.term.layout == first.term.layout &&
                  stake.held.boxes == first.held.boxes;
         });
}

// Every box that is wanted is known to be held, in the right shape and dtype. A collective is chosen only where it
// brings a member no more than sends would.
std::optional<Bundle::Kind> recognise(const Stakes& stakes) {
  const int members = static_cast<int>(stakes.size());
  const auto holder = std::find_if(stakes.begin(), stakes.end(), holds);
  // Not the holder itself if there is another, since the root of a broadcast may want something else.
  const auto receiver = std::find_if(stakes.begin(), stakes.end(),
                                     [&](const Stake& stake) { return wants(stake) && &stake != &*holder; });
  if (receiver == stakes.end()) return std::nullopt;
  const Side& wanted = receiver->wanted;
  const auto same_dtype = [&](const Stake& stake) {
    return stake.wanted.is_named && stake.wanted.dtype == wanted.dtype;
  };
  const auto same_boxes = [&](const Stake& stake) { return same_dtype(stake) && stake.wanted.boxes == wanted.boxes; };
  const bool reduces = !for_all(stakes, [](const Stake& stake) { return stake.term.folds.empty(); });
  const DType source = holder->held.dtype;
  const auto kind = [&](Pattern pattern) {
    return Bundle::Kind{pattern, source, travelling_dtype(source, wanted.dtype, reduces), wanted.dtype};
  };

  if (reduces) {
    if (!are_terms_in_order(stakes) || !for_all(stakes, same_dtype)) return std::nullopt;
    Bundle::Kind reduction = kind(for_all(stakes, same_boxes) ? Pattern::all_reduce : Pattern::reduce_scatter);
    reduction.op = holder->term.folds[0].op;
    return reduction;
  }
  if (!is_held_once(stakes)) return std::nullopt;
  const int holders = count_members(stakes, holds);
  const bool all_have_sources = for_all(stakes, [](const Stake& stake) { return stake.held.is_named; });
  if (for_all(stakes, same_boxes) && (holders > 1 || all_have_sources)) return kind(Pattern::all_gather);
  if (holders == 1) {
    const auto receives_it = [&](const Stake& stake) { return holds(stake) || same_boxes(stake); };
    if (members == 2 || !for_all(stakes, receives_it)) return std::nullopt;  // To one member, it is a send.
    Bundle::Kind broadcast = kind(Pattern::broadcast);
    broadcast.root = static_cast<int>(holder - stakes.begin());
    return broadcast;
  }
  const auto takes_from_all = [&](const Stake& stake) {
    return same_dtype(stake) && (!wants(stake) || stake.suppliers == holders);
  };
  if (!all_have_sources || !for_all(stakes, takes_from_all)) return std::nullopt;
  return kind(Pattern::all_to_all);
}

// Adds what `sender` holds and `receiver` wants, as blocks of the pieces of one or the other, in the same order.
void add_common(Lane& lane, const Stake& sender, const Stake& receiver, bool at_sender) {
  const BoxIndex index(sender.held.boxes);
  for (size_t at = 0; at < receiver.wanted.boxes.size(); ++at) {
    const Extent& box = receiver.wanted.boxes[at];
    for (const int cell : index.cells_in(box)) {
      lane.push_back(
          {at_sender ? sender.held.pieces[cell] : receiver.wanted.pieces[at], common(sender.held.boxes[cell], box)});
    }
  }
}

void add_to_bundle(Bundle& bundle, const Stakes& stakes, size_t self) {
  const Pattern pattern = bundle.kind.pattern;
  if (pattern == Pattern::broadcast) {
    const size_t root = bundle.kind.root;
    std::vector<Lane>& side = self == root ? bundle.in : bundle.out;
    side.resize(1);
    return add_common(side[0], stakes[root], stakes[self == root ? (root + 1) % stakes.size() : self], self == root);
  }
  const bool sends_to_each = pattern == Pattern::all_to_all || pattern == Pattern::reduce_scatter;
  const bool receives_from_each = pattern == Pattern::all_to_all || pattern == Pattern::all_gather;
  bundle.in.resize(sends_to_each ? stakes.size() : 1);
  bundle.out.resize(receives_from_each ? stakes.size() : 1);
  for (size_t lane = 0; lane < bundle.in.size(); ++lane) {
    add_common(bundle.in[lane], stakes[self], stakes[sends_to_each ? lane : self], true);
  }
  for (size_t lane = 0; lane < bundle.out.size(); ++lane) {
    add_common(bundle.out[lane], stakes[receives_from_each ? lane : self], stakes[self], false);
  }
}

// The scratch for one element that is packed and then cast, or the reverse.
int64_t staging_bytes(DType stored, DType travelling) {
  return size_of(stored) + (stored == travelling ? 0 : size_of(travelling));
}

// What a step may lose: each lane's share is rounded up, and each buffer is aligned.
int64_t slack_of(const Bundle::Kind& kind, int members) {
  return kChunkSlack +
         members * (staging_bytes(kind.source, kind.travelling) + staging_bytes(kind.target, kind.travelling));
}

}  // namespace

int64_t numel_of(const Lane& lane) {
  int64_t numel = 0;
  for (const PieceBlock& part : lane) numel += part.block.numel();
  return numel;
}

std::vector<Lane> divide(const Lane& lane, int64_t parts) {
  const int64_t share = ceil_div(numel_of(lane), parts);
  std::vector<Lane> divided(parts);
  for (int64_t done = 0; const auto& [piece, block] : lane) {
    for (int64_t begin = 0; begin < block.numel();) {
      const int64_t count = std::min(block.numel() - begin, share - done % share);
      for (Extent& part : elements_of(block, begin, begin + count))
        divided[done / share].push_back({piece, std::move(part)});
      begin += count;
      done += count;
    }
  }
  return divided;
}

int64_t Bundle::steps_within(int64_t scratch_bytes, int members) const {
  int64_t bytes = 1;
  for (const Lane& lane : in) bytes += numel_of(lane) * staging_bytes(kind.source, kind.travelling);
  for (const Lane& lane : out) bytes += numel_of(lane) * staging_bytes(kind.target, kind.travelling);
  return ceil_div(bytes, round_budget(scratch_bytes) - slack_of(kind, members));
}

std::string list_stakes(const Inventory& inventory, const Shopping& shopping, int64_t scratch_bytes) {
  std::vector<std::set<int>> suppliers(inventory.pieces.size());  // None for an echo.
  for (const Fetch& fetch : shopping.fetches) suppliers[fetch.piece].insert(fetch.holders[0].member);
  std::map<std::string, Stake> stakes;
  const auto add_piece = [&](Side& side, int piece) {
    side.pieces.push_back(piece);
    side.boxes.push_back({inventory.pieces[piece].offset, inventory.pieces[piece].tensor.shape()});
  };
  for (const Entry& entry : inventory.sources) {
    Stake& stake = stakes[entry.name];
    stake.held = {true, entry.dtype};
    stake.term = entry.term;
    for (const int piece : entry.pieces) add_piece(stake.held, piece);
  }
  for (const Entry& entry : inventory.targets) {
    Stake& stake = stakes[entry.name];
    stake.wanted = {true, entry.dtype};
    std::set<int> members;
    for (const int piece : entry.pieces) {
      if (!suppliers[piece].empty()) add_piece(stake.wanted, piece);
      members.merge(suppliers[piece]);
    }
    stake.suppliers = static_cast<int>(members.size());
  }
  Encoder listing;
  listing.number(scratch_bytes).number(stakes.size());
  for (const auto& [name, stake] : stakes) listing.text(name).text(encode_stake(stake));
  return listing.take();
}

std::vector<Bundle> make_bundles(const Inventory& inventory, Shopping& shopping, int self,
                                 const std::vector<std::string>& listings) {
  std::vector<StakeReader> readers(listings.begin(), listings.end());
  int64_t least_scratch = INT64_MAX;
  for (const StakeReader& reader : readers) least_scratch = std::min(least_scratch, reader.scratch_bytes());

  std::vector<Bundle> bundles;
  std::map<Bundle::Kind, size_t> shared;
  std::vector<bool> is_bundled(inventory.pieces.size());
  while (readers[self].advance()) {
    const std::string& name = readers[self].name();
    if (!std::all_of(readers.begin(), readers.end(), [&](StakeReader& reader) { return reader.advance_to(name); }))
      continue;
    Stakes stakes;
    int64_t largest = 0;
    for (const StakeReader& reader : readers) {
      const Stake& stake = stakes.emplace_back(reader.stake());
      largest = std::max({largest, volume(stake.held.boxes), volume(stake.wanted.boxes)});
    }
    const std::optional<Bundle::Kind> kind = recognise(stakes);
    if (!kind || 2 * slack_of(*kind, static_cast<int>(stakes.size())) > round_budget(least_scratch)) continue;
    const bool is_small = largest * size_of(kind->travelling) < kOwnCollectiveBytes;
    const size_t index = is_small ? shared.emplace(*kind, bundles.size()).first->second : bundles.size();
    if (index == bundles.size()) bundles.push_back({*kind});
    add_to_bundle(bundles[index], stakes, self);
    if (bundles[index].out.empty()) continue;
    for (const int piece : stakes[self].wanted.pieces) is_bundled[piece] = true;
  }
  std::erase_if(shopping.fetches, [&](const Fetch& fetch) { return is_bundled[fetch.piece]; });
  return bundles;
}

}  // namespace meshcomm::internal
