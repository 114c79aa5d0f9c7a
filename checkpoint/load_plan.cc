#include "meshcomm/checkpoint/load_plan.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/overlap.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/tensor_state.h"
#include "meshcomm/dtensor/dtensor_state.h"

namespace meshcomm::internal {
namespace {

// One of this member's tensors, and the boxes of the whole that it holds.
struct Holder {
  Tensor tensor;
  std::vector<Box> boxes;
};

// An entry of a StateDict, of whichever kind.
struct Target {
  Shape shape;
  DType dtype;
  std::vector<Holder> holders;
  const void* handle = nullptr;  // Tells apart the entries of which this rank holds nothing.
};

Holder holder_at(const Tensor& tensor, const Shape& offset) {
  return {tensor, {{offset, tensor.shape(), Shape(offset.size())}}};
}

absl::StatusOr<Target> target_of(const Tensor& tensor) {
  return Target{tensor.shape(), tensor.dtype(), {holder_at(tensor, Shape(tensor.shape().size()))}};
}

absl::StatusOr<Target> target_of(const DTensor& tensor) {
  const DTensorState* const state = DTensorState::of(tensor);
  if (state == nullptr) return empty_handle_error("DTensor");
  const Layout& layout = tensor.layout();
  for (const Placement& placement : layout.placements()) {
    if (!std::holds_alternative<Partial>(placement)) continue;
    return absl::InvalidArgumentError(absl::StrCat("a DTensor placed as ", to_string(layout.placements()),
                                                   " cannot be loaded. Load it with Replicate in place of Partial, "
                                                   "and redistribute."));
  }
  if (!tensor.mesh().coordinate()) return Target{tensor.shape(), tensor.dtype(), {}, state};
  return Target{tensor.shape(), tensor.dtype(), {{state->local, layout.boxes(tensor.mesh().world().rank())}}};
}

absl::StatusOr<Target> target_of(const Pieces& pieces) {
  MESHCOMM_RETURN_IF_ERROR(checked_nbytes(pieces.shape, pieces.dtype).status());
  Target target{pieces.shape, pieces.dtype, {}, pieces.pieces.empty() ? &pieces : nullptr};
  for (const auto& [offset, tensor] : pieces.pieces) {
    bool fits = offset.size() == pieces.shape.size() && tensor.shape().size() == offset.size();
    for (size_t dim = 0; fits && dim < offset.size(); ++dim) {
      fits = offset[dim] >= 0 && offset[dim] <= pieces.shape[dim] - tensor.shape()[dim];
    }
    if (!fits || tensor.dtype() != pieces.dtype) {
      return absl::InvalidArgumentError(absl::StrCat("its piece at ", to_string(offset), ", ", to_string(tensor),
                                                     ", is not a part of ", to_string(pieces.dtype),
                                                     to_string(pieces.shape), "."));
    }
    target.holders.push_back(holder_at(tensor, offset));
  }
  return target;
}

absl::Status check_writable(const Target& target) {
  for (const Holder& holder : target.holders) {
    const TensorState* const state = TensorAccess::state(holder.tensor);
    if (state == nullptr) return empty_handle_error("Tensor");
    if (state->overlaps_itself && !state->device.is_meta()) return self_overlap_error(*state);
  }
  return absl::OkStatus();
}

// Equal for tied entries, which hold the same boxes in the same memory, or in the same meta tensor.
using TieKey = std::vector<int64_t>;

TieKey tie_key(const Target& target) {
  TieKey key = {reinterpret_cast<intptr_t>(target.handle), static_cast<int64_t>(target.dtype)};
  const auto append = [&](Dims values) {
    key.push_back(std::ssize(values));
    key.insert(key.end(), values.begin(), values.end());
  };
  append(target.shape);
  for (const auto& [tensor, boxes] : target.holders) {
    const void* const memory = tensor.data() != nullptr ? tensor.data() : TensorAccess::state(tensor);
    append({reinterpret_cast<intptr_t>(memory), tensor.device().is_cuda(), tensor.device().index(), std::ssize(boxes)});
    append(tensor.shape());
    if (!tensor.is_contiguous()) append(tensor.strides());
    for (const Box& box : boxes) {
      append(box.offset);
      append(box.size);
    }
  }
  return key;
}

absl::Status check_matches(const std::string& name, const Target& target, const StoredTensor& stored, bool cast) {
  MESHCOMM_ASSIGN_OR_RETURN(const DType dtype, stored_dtype(name, stored));
  const bool castable = is_floating(dtype) && is_floating(target.dtype);
  if (target.shape == stored.shape && (target.dtype == dtype || (cast && castable))) return absl::OkStatus();
  const char* advice = castable ? " Set LoadOptions::cast to convert it." : " Only floating-point dtypes convert.";
  return absl::InvalidArgumentError(absl::StrCat(
      "tensor ", in_quotes(name), " is stored as ", to_string(dtype), to_string(stored.shape), ", but the state has ",
      to_string(target.dtype), to_string(target.shape), ".", target.shape == stored.shape ? advice : ""));
}

// Adds the read of what `piece` has of `box`, if it has any.
absl::Status add_read(std::vector<LoadPlan::Read>& reads, const StoredPiece& piece, DType dtype, const Box& box,
                      Tensor to) {
  FileView from{piece.begin, row_major_strides(piece.size), dtype};
  for (size_t dim = 0; dim < box.size.size(); ++dim) {
    const int64_t begin = std::max(box.offset[dim], piece.offset[dim]);
    const int64_t end = std::min(box.offset[dim] + box.size[dim], piece.offset[dim] + piece.size[dim]);
    if (begin >= end) return absl::OkStatus();
    from.begin += (begin - piece.offset[dim]) * from.strides[dim] * size_of(dtype);
    MESHCOMM_ASSIGN_OR_RETURN(to, to.narrow(dim, box.local_offset[dim] + begin - box.offset[dim], end - begin));
  }
  reads.push_back({piece.file, std::move(from), std::move(to)});
  return absl::OkStatus();
}

struct Source {
  Target target;
  const StoredTensor* stored;
  const std::string* name;
};

absl::Status check_apart(const std::vector<Source>& sources) {
  std::vector<MemoryUse> uses;
  std::vector<const std::string*> names;  // Of each use.
  for (const Source& source : sources) {
    for (const Holder& holder : source.target.holders) {
      if (!holder.tensor.device().is_meta()) uses.push_back({TensorAccess::state(holder.tensor), true});
    }
    names.resize(uses.size(), source.name);
  }
  const auto conflict = find_conflict(uses, [&](size_t a, size_t b) { return names[a] == names[b]; });
  if (!conflict) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("entries ", in_quotes(*names[conflict->first]), " and ",
                                                 in_quotes(*names[conflict->second]),
                                                 " share memory without being tied. Give each its own."));
}

absl::Status add_reads(LoadPlan& plan, const Source& source, const World& world, Stream stream) {
  for (const Holder& holder : source.target.holders) {
    Tensor to = holder.tensor;
    if (to.device().is_meta()) {
      LoadPlan::NewStorage& fresh = plan.new_storage[TensorAccess::state(to)];
      if (TensorAccess::state(fresh.storage) == nullptr) {
        fresh.meta = to;
        MESHCOMM_ASSIGN_OR_RETURN(fresh.storage, world.empty(to.shape(), to.dtype(), stream));
      }
      to = fresh.storage;
    }
    for (const StoredPiece& piece : source.stored->pieces) {
      for (const Box& box : holder.boxes) {
        MESHCOMM_RETURN_IF_ERROR(add_read(plan.reads, piece, *source.stored->type->dtype, box, to));
      }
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

absl::StatusOr<DType> stored_dtype(const std::string& name, const StoredTensor& stored) {
  if (stored.type->dtype) return *stored.type->dtype;
  return absl::InvalidArgumentError(
      absl::StrCat("tensor ", in_quotes(name), " is stored as ", stored.type->name, ", for which there is no DType."));
}

absl::StatusOr<LoadPlan> plan_load(const Catalogue& catalogue, const StateDict& state,
                                   const checkpoint::LoadOptions& options, const World& world, Stream stream) {
  std::vector<Source> sources;
  std::set<TieKey> found;
  std::vector<std::pair<std::string, TieKey>> absent;
  for (const auto& [name, entry] : state) {
    absl::StatusOr<Target> target = std::visit([](const auto& tensor) { return target_of(tensor); }, entry);
    const absl::Status usable = target.ok() ? check_writable(*target) : target.status();
    if (!usable.ok()) return with_context(usable, "entry " + in_quotes(name));
    const auto stored = catalogue.tensors.find(name);
    if (stored == catalogue.tensors.end()) {
      absent.emplace_back(name, tie_key(*target));
      continue;
    }
    MESHCOMM_RETURN_IF_ERROR(check_matches(name, *target, stored->second, options.cast));
    if (found.insert(tie_key(*target)).second) sources.push_back({*std::move(target), &stored->second, &name});
  }
  MESHCOMM_RETURN_IF_ERROR(check_apart(sources));

  LoadPlan plan;
  for (const auto& [name, key] : absent) {
    if (!found.contains(key)) plan.missing.push_back(name);
  }
  if (!plan.missing.empty() && !options.allow_missing) return missing_error(plan.missing, catalogue);
  for (const Source& source : sources) MESHCOMM_RETURN_IF_ERROR(add_reads(plan, source, world, stream));
  std::sort(plan.reads.begin(), plan.reads.end(), [](const LoadPlan::Read& a, const LoadPlan::Read& b) {
    return std::tie(a.file, a.from.begin) < std::tie(b.file, b.from.begin);
  });
  return plan;
}

absl::Status read_all(const Catalogue& catalogue, const LoadPlan& plan, Stream stream) {
  BoxReader reader(stream);
  for (auto read = plan.reads.begin(); read != plan.reads.end();) {
    const size_t index = read->file;
    MESHCOMM_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(catalogue.files[index].path));
    for (; read != plan.reads.end() && read->file == index; ++read) {
      MESHCOMM_RETURN_IF_ERROR(reader.read(file, read->from, read->to));
    }
    MESHCOMM_RETURN_IF_ERROR(file.check_still(catalogue.files[index].version));
  }
  return absl::OkStatus();
}

}  // namespace meshcomm::internal
