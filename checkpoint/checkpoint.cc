// A load has two rounds, and each ends with every member telling the others how it went. In the first, a member reads
// the headers, checks its entries and allocates. Only if that worked for all does any of them read elements, which is
// the second; and only if that worked for all do meta entries get their storage.
#include "meshcomm/checkpoint/checkpoint.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/load_plan.h"
#include "meshcomm/checkpoint/manifest.h"
#include "meshcomm/checkpoint/outcome.h"
#include "meshcomm/checkpoint/series.h"
#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/collectives/side_work.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/core/tensor_state.h"

namespace meshcomm::checkpoint {
namespace {

using internal::Catalogue;
using internal::GroupAccess;
using internal::LoadPlan;

constexpr char kLoad[] = "checkpoint::load";
constexpr char kLatest[] = "checkpoint::latest";

// A member's report on the first round: a digest of the catalogue, then a bit for each stored tensor that it names.
constexpr size_t kDigestBytes = 16;

std::string catalogue_report(const Catalogue& catalogue, const StateDict& state) {
  using internal::hash_text;
  using internal::mix;
  uint64_t digest = catalogue.manifest ? catalogue.manifest->checksum : 0;
  std::string named((catalogue.tensors.size() + 7) / 8, '\0');
  size_t index = 0;
  for (const auto& [name, stored] : catalogue.tensors) {
    digest = mix(mix(mix(digest, hash_text(name)), hash_text(stored.type->name)), internal::hash_dims(stored.shape()));
    if (state.contains(name)) named[index / 8] |= 1 << index % 8;
    ++index;
  }
  for (const auto& [key, value] : catalogue.metadata) digest = mix(mix(digest, hash_text(key)), hash_text(value));
  return absl::StrCat(absl::Hex(digest, absl::kZeroPad16), named);
}

absl::Status check_same_catalogue(const ProcessGroup& group, const std::vector<std::string>& reports) {
  const auto name_of = [&](size_t member) {
    return internal::name_rank(GroupAccess::world_of(group), group.members()[member]);
  };
  for (size_t member = 1; member < reports.size(); ++member) {
    if (reports[member].compare(0, kDigestBytes, reports[0], 0, kDigestBytes) == 0) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        name_of(0), " and ", name_of(member),
        " see checkpoints with different tensors or metadata. Give every member the same one, or a copy of it."));
  }
  return absl::OkStatus();
}

std::vector<std::string> named_by_nobody(const Catalogue& catalogue, const std::vector<std::string>& reports) {
  std::string named = reports[0];
  for (const std::string& report : reports) {
    for (size_t byte = kDigestBytes; byte < named.size(); ++byte) named[byte] |= report[byte];
  }
  std::vector<std::string> unused;
  size_t index = 0;
  for (const auto& [name, stored] : catalogue.tensors) {
    if ((named[kDigestBytes + index / 8] & 1 << index % 8) == 0) unused.push_back(name);
    ++index;
  }
  return unused;
}

absl::StatusOr<Loaded> load_on_all(const ProcessGroup& group, const std::filesystem::path& path, StateDict& state,
                                   const LoadOptions& options, const CallOptions& call_options) {
  MESHCOMM_RETURN_IF_ERROR(group.status());
  Catalogue catalogue;
  LoadPlan plan;
  const auto prepare = [&]() -> absl::StatusOr<std::string> {
    MESHCOMM_ASSIGN_OR_RETURN(catalogue, internal::open_catalogue(path));
    absl::StatusOr<LoadPlan> planned =
        internal::plan_load(catalogue, state, options, GroupAccess::world_of(group), call_options.stream);
    if (absl::IsDataLoss(planned.status())) return planned.status();  // It names the file.
    MESHCOMM_RETURN_IF_ERROR(internal::with_context(planned.status(), path.string()));
    plan = *std::move(planned);
    return catalogue_report(catalogue, state);
  };
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> reports,
                            internal::share_outcome(kLoad, group, prepare(), call_options));
  MESHCOMM_RETURN_IF_ERROR(check_same_catalogue(group, reports));

  const auto read = [&]() -> absl::StatusOr<std::string> {
    MESHCOMM_RETURN_IF_ERROR(internal::read_all(catalogue, plan, call_options.stream));
    return "";
  };
  MESHCOMM_RETURN_IF_ERROR(internal::share_outcome(kLoad, group, read(), call_options).status());
  for (const auto& [key, fresh] : plan.new_storage) {
    *internal::TensorAccess::state(fresh.meta) = *internal::TensorAccess::state(fresh.storage);
  }
  return Loaded{catalogue.metadata, std::move(plan.missing), named_by_nobody(catalogue, reports)};
}

// The first member looks, and the others only check that they see what it found.
absl::StatusOr<std::filesystem::path> latest_on_all(const ProcessGroup& group, const std::filesystem::path& parent) {
  MESHCOMM_RETURN_IF_ERROR(group.status());
  internal::SideWork::of(group).await(group);
  const bool is_first = group.rank() == GroupRank(0);
  absl::Status absence;
  // The checkpoint's counter and name; nothing if there is none.
  const auto look = [&]() -> absl::StatusOr<std::string> {
    const auto found = internal::find_latest(parent, GroupAccess::channel(group)->world().log);
    if (found.ok()) return absl::StrCat(found->counter, "/", found->path.parent_path().filename().string());
    if (!absl::IsNotFound(found.status())) return found.status();
    absence = found.status();
    return "";
  };
  MESHCOMM_ASSIGN_OR_RETURN(const auto answers, internal::share_outcome(kLatest, group, is_first ? look() : "", {}));
  const std::string& answer = answers[0];
  const std::string name = answer.substr(answer.find('/') + 1);

  const auto confirm = [&]() -> absl::StatusOr<std::string> {
    if (is_first) return "";
    if (answer.empty()) {
      MESHCOMM_ASSIGN_OR_RETURN(const std::string own, look());
      if (own.empty()) return "";
    } else if (const auto counter = internal::read_counter(parent / name / internal::kManifestName); counter.ok()) {
      if (answer == absl::StrCat(*counter, "/", name)) return "";
    } else if (!absl::IsNotFound(counter.status())) {
      return counter.status();
    }
    return absl::FailedPreconditionError(
        absl::StrCat("it does not see in ", parent.string(), " what ",
                     internal::name_rank(GroupAccess::world_of(group), group.members()[0]), " does, which is ",
                     answer.empty() ? "no checkpoint" : name,
                     ". All members must name one directory, on a file system that they share."));
  };
  MESHCOMM_RETURN_IF_ERROR(internal::share_outcome(kLatest, group, confirm(), {}).status());
  if (answer.empty()) return absence;
  return parent / name;
}

}  // namespace

absl::StatusOr<StateDict> describe(const std::filesystem::path& path) {
  MESHCOMM_ASSIGN_OR_RETURN(const Catalogue catalogue, internal::open_catalogue(path));
  MESHCOMM_RETURN_IF_ERROR(internal::check_files_present(catalogue));
  StateDict state;
  for (const auto& [name, stored] : catalogue.tensors) {
    MESHCOMM_ASSIGN_OR_RETURN(const DType dtype, internal::stored_dtype(name, stored));
    MESHCOMM_ASSIGN_OR_RETURN(state[name], Tensor::empty(stored.shape(), dtype, Device::meta()));
  }
  for (const auto& [name, stored] : catalogue.tensors) {
    if (stored.tied_to) state[name] = state[*stored.tied_to];
  }
  return state;
}

absl::StatusOr<Loaded> load(const ProcessGroup& group, const std::filesystem::path& path, StateDict& state,
                            const LoadOptions& options, const CallOptions& call_options) {
  absl::StatusOr<Loaded> loaded = load_on_all(group, path, state, options, call_options);
  if (!loaded.ok()) return internal::with_context(loaded.status(), kLoad);
  return loaded;
}

absl::StatusOr<std::filesystem::path> latest(const ProcessGroup& group, const std::filesystem::path& parent) {
  absl::StatusOr<std::filesystem::path> path = latest_on_all(group, parent);
  if (!path.ok()) return internal::with_context(path.status(), kLatest);
  return path;
}

}  // namespace meshcomm::checkpoint
