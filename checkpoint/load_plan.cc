#include "meshcomm/checkpoint/load_plan.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/holdings.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/core/tensor_state.h"
#include "meshcomm/dtensor/pairing.h"
#include "meshcomm/dtensor/program.h"
#include "meshcomm/mesh/mesh_state.h"

namespace meshcomm::internal {
namespace {

// A Partial is loaded as redistribute would make it from Replicate: for a sum or a product, all terms but the first are
// the op's identity. This gives the op if the member holds such a term.
std::optional<ReduceOp> blanking_op(const AnyTensor& entry) {
  const auto* const tensor = std::get_if<DTensor>(&entry);
  if (tensor == nullptr || !tensor->mesh().coordinate()) return {};
  const Roles roles({}, tensor->layout());
  const int position = *MeshState::of(tensor->mesh())->position;
  return Tiling::of(tensor->layout()).grid().index(position, roles.pinned) != 0 ? roles.blank : std::nullopt;
}

absl::Status fill_with_identity(const Tensor& tensor, ReduceOp op, Stream stream) {
  std::vector<std::byte> bytes = identity_of(tensor.dtype(), op);
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor on_host, Tensor::view(bytes.data(), {}, tensor.dtype(), Device::cpu()));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor element, on_host.to(tensor.device(), {.stream = stream}));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor repeated,
                            Tensor::view(element.data(), tensor.shape(), tensor.dtype(), tensor.device(),
                                         Shape(tensor.shape().size()), TensorAccess::state(element)->owner));
  return tensor.copy_from(repeated, {.stream = stream});
}

absl::Status check_writable(const Holding& target) {
  for (const Holding::Part& part : target.parts) {
    const TensorState& state = *TensorAccess::state(part.tensor);
    if (state.overlaps_itself && !state.device.is_meta()) return self_overlap_error(state);
  }
  return absl::OkStatus();
}

absl::Status check_matches(const std::string& name, const Holding& target, const StoredTensor& stored, bool cast) {
  MESHCOMM_ASSIGN_OR_RETURN(const DType dtype, stored_dtype(name, stored));
  const bool castable = is_floating(dtype) && is_floating(target.dtype);
  if (target.shape == stored.shape() && (target.dtype == dtype || (cast && castable))) return absl::OkStatus();
  const char* advice = castable ? " Set LoadOptions::cast to convert it." : " Only floating-point dtypes convert.";
  return absl::InvalidArgumentError(absl::StrCat(
      "tensor ", in_quotes(name), " is stored as ", to_string(dtype), to_string(stored.shape()), ", but the state has ",
      to_string(target.dtype), to_string(target.shape), ".", target.shape == stored.shape() ? advice : ""));
}

struct Source {
  Holding target;
  std::optional<ReduceOp> blank;
  const StoredTensor* stored;
  const std::string* name;
};

// Puts new storage in the place of each meta tensor of `target`.
absl::Status add_storage(LoadPlan& plan, Holding& target, const World& world, Stream stream) {
  for (Holding::Part& part : target.parts) {
    if (!part.tensor.device().is_meta()) continue;
    LoadPlan::NewStorage& fresh = plan.new_storage[TensorAccess::state(part.tensor)];
    if (TensorAccess::state(fresh.storage) == nullptr) {
      fresh.meta = part.tensor;
      MESHCOMM_ASSIGN_OR_RETURN(fresh.storage, world.empty(part.tensor.shape(), part.tensor.dtype(), stream));
    }
    part.tensor = fresh.storage;
  }
  return absl::OkStatus();
}

// Only pieces of one entry may share memory, and only for the same elements.
absl::Status check_apart(const std::vector<Source>& sources) {
  std::vector<MemoryUse> uses;
  std::vector<const std::string*> names;  // Of each use.
  std::vector<const Holding::Part*> parts;
  for (const Source& source : sources) {
    for (const Holding::Part& part : source.target.parts) {
      uses.push_back({TensorAccess::state(part.tensor), true});
      names.push_back(source.name);
      parts.push_back(&part);
    }
  }
  // An entry that has several parts is Pieces, so each has one box.
  const auto piece = [&](size_t use) { return Pieces::Piece{parts[use]->boxes[0].offset, parts[use]->tensor}; };
  const auto conflict =
      find_conflict(uses, [&](size_t a, size_t b) { return names[a] == names[b] && coincide(piece(a), piece(b)); });
  if (!conflict) return absl::OkStatus();
  const auto [first, second] = *conflict;
  if (names[first] == names[second]) {
    return absl::InvalidArgumentError(
        absl::StrCat("the pieces of entry ", in_quotes(*names[first]), " at ", to_string(piece(first).offset), " and ",
                     to_string(piece(second).offset), " share memory. Give each its own."));
  }
  return absl::InvalidArgumentError(absl::StrCat("entries ", in_quotes(*names[first]), " and ",
                                                 in_quotes(*names[second]),
                                                 " share memory without being tied. Give each its own."));
}

absl::Status add_source(LoadPlan& plan, const Source& source) {
  for (const Holding::Part& part : source.target.parts) {
    if (source.blank) {
      plan.blanks.emplace_back(part.tensor, *source.blank);
      continue;
    }
    for (const Box& box : part.boxes) {
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor view, view_box(part.tensor, box));
      MESHCOMM_RETURN_IF_ERROR(add_reads(plan.reads, *source.stored, box.offset, view));
    }
  }
  return absl::OkStatus();
}

absl::Status missing_error(const std::vector<std::string>& missing, const Catalogue& catalogue) {
  const std::string& name = missing.front();
  std::string message = absl::StrCat("there is no tensor ", in_quotes(name));
  if (missing.size() > 1) absl::StrAppend(&message, ", nor ", missing.size() - 1, " more of the state's names");
  // A model saved with or without its head differs by a prefix such as "transformer.".
  for (const auto& [stored, tensor] : catalogue.tensors) {
    if (!stored.ends_with("." + name) && !name.ends_with("." + stored)) continue;
    return absl::NotFoundError(absl::StrCat(message, ". Did you mean ", in_quotes(stored), "?"));
  }
  return absl::NotFoundError(absl::StrCat(message, ". LoadOptions::allow_missing leaves such entries alone."));
}

}  // namespace

absl::StatusOr<LoadPlan> plan_load(const Catalogue& catalogue, const StateDict& state,
                                   const checkpoint::LoadOptions& options, const World& world, Stream stream) {
  std::vector<Source> sources;
  std::set<Holding::TieKey> found;
  std::vector<std::pair<std::string, Holding::TieKey>> absent;
  for (const auto& [name, entry] : state) {
    absl::StatusOr<Holding> target = Holding::of(entry);
    const absl::Status usable = target.ok() ? check_writable(*target) : target.status();
    if (!usable.ok()) return with_context(usable, "entry " + in_quotes(name));
    const auto stored = catalogue.tensors.find(name);
    if (stored == catalogue.tensors.end()) {
      absent.emplace_back(name, target->tie_key());
      continue;
    }
    MESHCOMM_RETURN_IF_ERROR(check_matches(name, *target, stored->second, options.cast));
    if (found.insert(target->tie_key()).second)
      sources.push_back({*std::move(target), blanking_op(entry), &stored->second, &name});
  }

  LoadPlan plan;
  for (const auto& [name, key] : absent) {
    if (!found.contains(key)) plan.missing.push_back(name);
  }
  if (!plan.missing.empty() && !options.allow_missing) return missing_error(plan.missing, catalogue);
  for (Source& source : sources) MESHCOMM_RETURN_IF_ERROR(add_storage(plan, source.target, world, stream));
  MESHCOMM_RETURN_IF_ERROR(check_apart(sources));
  for (const Source& source : sources) MESHCOMM_RETURN_IF_ERROR(add_source(plan, source));

  std::set<size_t> needed;
  for (const PieceRead& read : plan.reads) needed.insert(read.file);
  for (const size_t file : needed) MESHCOMM_RETURN_IF_ERROR(open_stored(catalogue.files[file]).status());
  return plan;
}

absl::Status read_all(const Catalogue& catalogue, const LoadPlan& plan, Stream stream) {
  for (const auto& [tensor, op] : plan.blanks) MESHCOMM_RETURN_IF_ERROR(fill_with_identity(tensor, op, stream));
  return CatalogueReader(catalogue, stream).read(plan.reads);
}

}  // namespace meshcomm::internal
