// Tensors that the members hold in the same way have one pattern, whose geometry is worked out once: the cells that it
// is cut into, and who holds each. A tensor then needs only a turn, which says which replica writes. A pattern and a
// turn make a tiling. So the manifest grows with the tensors plus the members, and not with their product.
#include "meshcomm/checkpoint/save_plan.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/dtensor/directory.h"

namespace meshcomm::internal {
namespace {

using Form = SaveListing::Form;

// A cell that has several holders is shared among them in parts of at least this size.
constexpr int64_t kSmallestShareBytes = 4 << 20;
constexpr int kNoClaim = -1;

void encode_block(Encoder& encoder, const Extent& block) {
  encode_shape(encoder, block.offset);
  encode_shape(encoder, block.size);
}

Extent decode_block(Decoder& decoder) { return {decode_shape(decoder), decode_shape(decoder)}; }

class Planner {
 public:
  Planner(int members, const std::function<std::string(int)>& name_of) : name_of_(name_of), loads_(members) {
    plan_.files_of.resize(members);
  }

  absl::Status read(int member, const std::string& listing) {
    Decoder decoder(listing);
    MESHCOMM_RETURN_IF_ERROR(read_metadata(member, decoder));
    const size_t first_form = forms_.size();
    for (uint64_t left = decoder.number(); left > 0; --left) {
      Form& form = forms_.emplace_back(Form{static_cast<DType>(decoder.number()), decode_shape(decoder)});
      for (uint64_t boxes = decoder.number(); boxes > 0; --boxes) form.boxes.push_back(decode_block(decoder));
    }
    absl::flat_hash_map<std::pair<int, size_t>, int> extended;  // By the earlier claim and the form.
    std::vector<Named*> entries(decoder.number());
    for (Named*& entry : entries) {
      entry = &*tensors_.try_emplace(decoder.text()).first;
      Listed& listed = entry->second;
      const size_t form = first_form + decoder.number();
      MESHCOMM_RETURN_IF_ERROR(check_alike(*entry, member, forms_[form]));
      const auto [claim, is_new] = extended.try_emplace({listed.claim, form}, static_cast<int>(claims_.size()));
      if (is_new) claims_.push_back({listed.claim, member, form});
      listed.claim = claim->second;

      // Two names are one tensor if all who hold the second tie it to the first.
      const Named* const tied_to = entries[decoder.number()];
      if (!forms_[form].boxes.empty()) listed.tied_to = !listed.tied_to || listed.tied_to == tied_to ? tied_to : entry;
      if (decoder.number() != 0) MESHCOMM_RETURN_IF_ERROR(compare_values(*entry, member, decoder.number(UINT64_MAX)));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<SavePlan> plan() && {
    std::vector<Placed> placed;
    int64_t shared_bytes = 0;
    for (const Named& named : tensors_) {
      if (named.second.is_tied(named)) continue;
      const absl::StatusOr<Pattern*> pattern = pattern_of(named.second.claim);
      if (!pattern.ok()) return with_context(pattern.status(), "entry " + in_quotes(named.first));
      placed.push_back({&named.first, *pattern});
      if ((*pattern)->is_shared()) shared_bytes += Extent{{}, (*pattern)->form->shape}.numel() * (*pattern)->width();
    }
    // A member takes small tensors in runs, so that whoever loads them all reads few blocks. That is why runs do not
    // go on shrinking as the group grows.
    const int64_t run_bytes =
        std::clamp<int64_t>(shared_bytes / std::min<int64_t>(std::ssize(loads_), 8) / 8, 1, kBlockBytes);
    for (const bool shared : {false, true}) {
      for (Placed& tensor : placed) {
        if (tensor.pattern->is_shared() == shared) tensor.tiling = assign(*tensor.pattern, run_bytes);
      }
    }
    // Wide dtypes first, which aligns every piece. Replicated tensors lie together, since all load them.
    std::sort(placed.begin(), placed.end(), [](const Placed& a, const Placed& b) {
      return std::tuple(-a.pattern->width(), !a.pattern->is_shared(), std::string_view(*a.name)) <
             std::tuple(-b.pattern->width(), !b.pattern->is_shared(), std::string_view(*b.name));
    });
    for (const Placed& tensor : placed) {
      plan_.contents.tensors.push_back({*tensor.name, &stored_type(tensor.pattern->form->dtype), tensor.tiling});
    }
    MESHCOMM_RETURN_IF_ERROR(add_ties(placed));
    write_orders();
    return std::move(plan_);
  }

 private:
  struct Listed;
  using Named = std::pair<const std::string, Listed>;
  struct Listed {
    int claim = kNoClaim;  // The last member's.
    const Named* tied_to = nullptr;
    std::optional<std::pair<uint64_t, int>> digest;  // And whose it is.
    bool is_tied(const Named& self) const { return tied_to != nullptr && tied_to != &self; }
  };
  // What one member holds, after what the earlier members hold. Tensors of one pattern have one chain of claims.
  struct Claim {
    int earlier, member;
    size_t form;
  };
  struct Cell {
    Extent block;
    std::vector<int> holders;
  };
  struct Pattern {
    const Form* form;
    std::vector<Cell> cells = {};
    size_t most_held = 0;                   // The cell that has the most holders.
    std::map<size_t, size_t> tilings = {};  // By turn.
    bool is_shared() const { return cells[most_held].holders.size() > 1; }
    int64_t width() const { return size_of(form->dtype); }
  };
  struct Placed {
    const std::string* name;
    Pattern* pattern;
    size_t tiling = 0;
  };

  absl::Status read_metadata(int member, Decoder& decoder) {
    for (uint64_t left = decoder.number(); left > 0; --left) {
      const std::string key = decoder.text();
      const std::string value = decoder.text();
      const std::string& first = plan_.contents.metadata.try_emplace(key, value).first->second;
      const int author = authors_.try_emplace(key, member).first->second;
      if (first == value) continue;
      return absl::FailedPreconditionError(absl::StrCat("metadata ", in_quotes(key), " is ", in_quotes(first), " on ",
                                                        name_of_(author), " but ", in_quotes(value), " on ",
                                                        name_of_(member), ". Pass one value, or a key for each rank."));
    }
    return absl::OkStatus();
  }

  absl::Status check_alike(const Named& named, int member, const Form& form) const {
    if (named.second.claim == kNoClaim) return absl::OkStatus();
    const Claim& claim = claims_[named.second.claim];
    const Form& other = forms_[claim.form];
    if (other.dtype == form.dtype && other.shape == form.shape) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        "entry ", in_quotes(named.first), " is ", to_string(other.dtype), to_string(other.shape), " on ",
        name_of_(claim.member), " but ", to_string(form.dtype), to_string(form.shape), " on ", name_of_(member), "."));
  }

  absl::Status compare_values(Named& named, int member, uint64_t digest) const {
    std::optional<std::pair<uint64_t, int>>& first = named.second.digest;
    if (!first) first = {digest, member};
    if (first->first == digest) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        "entry ", in_quotes(named.first), " has different values on ", name_of_(first->second), " and ",
        name_of_(member),
        ". A plain Tensor is saved once, so give per-rank state a name for each rank, or make it a DTensor."));
  }

  absl::StatusOr<Pattern*> pattern_of(int last_claim) {
    if (const auto known = patterns_.find(last_claim); known != patterns_.end()) return &known->second;
    Pattern pattern{&forms_[claims_[last_claim].form]};
    const Extent whole{Shape(pattern.form->shape.size()), pattern.form->shape};
    std::map<Extent, std::vector<int>> held;
    for (int claim = last_claim; claim != kNoClaim; claim = claims_[claim].earlier) {
      for (const Extent& box : forms_[claims_[claim].form].boxes) held[box].push_back(claims_[claim].member);
    }
    std::vector<Extent> blocks;
    for (auto& [block, holders] : held) {
      holders.erase(std::unique(holders.begin(), holders.end()), holders.end());
      std::reverse(holders.begin(), holders.end());
      blocks.push_back(block);
      pattern.cells.push_back({block, std::move(holders)});
    }
    if (whole.numel() == 0) {
      pattern.cells = {{whole, {claims_[last_claim].member}}};
    } else if (StoredTiling{whole.size, blocks}.finish().has_value()) {
      // The boxes overlap, or leave gaps.
      const Cover covered = cover(whole, blocks);
      if (!covered.gaps.empty()) {
        return absl::FailedPreconditionError(absl::StrCat(
            "no member holds ", to_string(Box{covered.gaps[0].offset, covered.gaps[0].size}), " of its shape ",
            to_string(whole.size), ". Every rank that holds a part must be in the group, and pass it."));
      }
      std::vector<Cell> cells;
      cells.reserve(covered.portions.size());
      for (const Cover::Portion& portion : covered.portions) {
        cells.push_back({portion.block, pattern.cells[portion.cell].holders});
      }
      pattern.cells = std::move(cells);
    }
    for (size_t cell = 0; cell < pattern.cells.size(); ++cell) {
      if (pattern.cells[cell].holders.size() > pattern.cells[pattern.most_held].holders.size())
        pattern.most_held = cell;
    }
    return &patterns_.emplace(last_claim, std::move(pattern)).first->second;
  }

  // Gives the turn to the replica that has least to write so far, and returns the tiling.
  size_t assign(Pattern& pattern, int64_t run_bytes) {
    const std::vector<int>& holders = pattern.cells[pattern.most_held].holders;
    const auto has_less = [&](int a, int b) { return loads_[a] / run_bytes < loads_[b] / run_bytes; };
    const size_t turn = std::min_element(holders.begin(), holders.end(), has_less) - holders.begin();
    const auto [found, is_new] = pattern.tilings.try_emplace(turn, plan_.contents.tilings.size());
    if (is_new) plan_.contents.tilings.push_back(make_tiling(pattern, turn));
    const StoredTiling& tiling = plan_.contents.tilings[found->second];
    for (size_t piece = 0; piece < tiling.pieces.size(); ++piece) {
      loads_[writers_[tiling.files[piece]]] += tiling.pieces[piece].numel() * pattern.width();
    }
    return found->second;
  }

  StoredTiling make_tiling(const Pattern& pattern, size_t turn) {
    StoredTiling tiling{pattern.form->shape};
    absl::flat_hash_map<int, size_t> pieces_of;
    for (const auto& [block, holders] : pattern.cells) {
      const size_t dim = std::find_if(block.size.begin(), block.size.end(), [](int64_t length) { return length > 1; }) -
                         block.size.begin();
      const int64_t worthwhile = block.numel() * pattern.width() / kSmallestShareBytes;
      const int64_t shares = worthwhile < 2 ? 1 : std::min<int64_t>({worthwhile, std::ssize(holders), block.size[dim]});
      for (int64_t share = 0, done = 0; share < shares; ++share) {
        Extent& piece = tiling.pieces.emplace_back(block);
        if (shares > 1) {
          piece.offset[dim] += done;
          done += piece.size[dim] = (block.size[dim] - done) / (shares - share);
        }
        const int member = holders[(turn + share) % holders.size()];
        tiling.files.push_back(file_of(member, pieces_of[member]++));
      }
    }
    return tiling;
  }

  // A safetensors file has one entry of a name, so a member's k-th piece of a tensor goes in its k-th file.
  size_t file_of(int member, size_t number) {
    std::vector<size_t>& files = plan_.files_of[member];
    if (number == files.size()) {
      files.push_back(writers_.size());
      writers_.push_back(member);
    }
    return files[number];
  }

  absl::Status add_ties(const std::vector<Placed>& placed) {
    absl::flat_hash_map<const std::string*, size_t> pieces_of;
    for (const Placed& tensor : placed) pieces_of[tensor.name] = plan_.contents.tilings[tensor.tiling].pieces.size();
    size_t pieces = 0;
    for (const Named& named : tensors_) {
      const Named& stored = named.second.is_tied(named) ? *named.second.tied_to : named;
      if (&stored != &named) plan_.contents.tensors.push_back({.name = named.first, .tied_to = stored.first});
      pieces += pieces_of[&stored.first];
    }
    if (pieces <= kMostPieces) return absl::OkStatus();
    return absl::ResourceExhaustedError(
        absl::StrCat("a checkpoint has at most ", kMostPieces, " pieces, not ", pieces, "."));
  }

  void write_orders() {
    std::vector<Encoder> pieces(writers_.size());
    for (const ManifestContents::Tensor& tensor : plan_.contents.tensors) {
      if (tensor.tied_to) continue;
      const StoredTiling& tiling = plan_.contents.tilings[tensor.tiling];
      for (size_t piece = 0; piece < tiling.pieces.size(); ++piece) {
        encode_block(pieces[tiling.files[piece]].number(1).text(tensor.name), tiling.pieces[piece]);
      }
    }
    size_t most_files = 0;
    for (const std::vector<size_t>& files : plan_.files_of) most_files = std::max(most_files, files.size());
    plan_.contents.files.resize(writers_.size());
    for (const std::vector<size_t>& files : plan_.files_of) {
      std::string orders = Encoder().number(files.size()).take();
      for (size_t number = 0; number < files.size(); ++number) {
        const std::string& name = plan_.contents.files[files[number]].name = absl::StrFormat(
            "shard-%05d-model-%05d-of-%05d.safetensors", plan_.orders.size() + 1, number + 1, most_files);
        orders += Encoder().text(name).take() + pieces[files[number]].number(0).take();
      }
      plan_.orders.push_back(std::move(orders));
    }
  }

  const std::function<std::string(int)>& name_of_;
  std::map<std::string, int> authors_;  // The first member to give each key of the metadata.
  std::vector<Form> forms_;
  std::vector<Claim> claims_;
  std::map<std::string, Listed> tensors_;
  std::map<int, Pattern> patterns_;  // By the last claim.
  std::vector<int64_t> loads_;       // Bytes, of each member.
  std::vector<int> writers_;         // Of each file.
  SavePlan plan_;
};

}  // namespace

std::string SaveListing::encode() const {
  Encoder encoder;
  encoder.number(metadata.size());
  for (const auto& [key, value] : metadata) encoder.text(key).text(value);
  encoder.number(forms.size());
  for (const Form& form : forms) {
    encode_shape(encoder.number(static_cast<uint64_t>(form.dtype)), form.shape);
    encoder.number(form.boxes.size());
    for (const Extent& box : form.boxes) encode_block(encoder, box);
  }
  encoder.number(entries.size());
  for (const Entry& entry : entries) {
    encoder.text(entry.name).number(entry.form).number(entry.tied_to).number(entry.digest ? 1 : 0);
    if (entry.digest) encoder.number(*entry.digest);
  }
  return encoder.take();
}

std::vector<FileOrder> decode_orders(const std::string& text) {
  Decoder decoder(text);
  std::vector<FileOrder> orders(decoder.number());
  for (FileOrder& order : orders) {
    order.file_name = decoder.text();
    while (decoder.number() != 0) order.pieces.push_back({decoder.text(), decode_block(decoder)});
  }
  return orders;
}

absl::StatusOr<SavePlan> plan_save(std::vector<std::string> listings, const std::function<std::string(int)>& name_of) {
  Planner planner(static_cast<int>(listings.size()), name_of);
  for (int member = 0; member < std::ssize(listings); ++member) {
    MESHCOMM_RETURN_IF_ERROR(planner.read(member, std::exchange(listings[member], {})));
  }
  return std::move(planner).plan();
}

}  // namespace meshcomm::internal
