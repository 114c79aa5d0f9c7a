// A save begins with one call on the group, which keeps it in order with the members' other calls and shows them each
// other's mistakes. The rest is three rounds with the first member, over the control links:
//
//   1. Each member lists what it holds. The first plans who writes what, and claims NAME.partial.
//   2. Each checks that it sees that directory. start_save then takes its snapshot, and returns.
//   3. Each writes and syncs its files, and reports their checksums. The first writes the manifest and publishes.
//
// After an error in any round, the first member removes NAME.partial before it tells the others.
#include <random>

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/outcome.h"
#include "meshcomm/checkpoint/series.h"
#include "meshcomm/checkpoint/shard_writer.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/collectives/side_work.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/dtensor/dtensor_state.h"
#include "meshcomm/dtensor/tiling.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm {
namespace internal {
namespace {

namespace fs = std::filesystem;
using Texts = SideLink::Texts;

// The entry, if this member holds a term of a Partial in it.
const DTensor* as_partial(const AnyTensor& entry) {
  const auto* const tensor = std::get_if<DTensor>(&entry);
  if (tensor == nullptr || !tensor->mesh().coordinate()) return nullptr;
  return Tiling::of(tensor->layout()).has_partial() ? tensor : nullptr;
}

absl::Status check_reducible_within(const ProcessGroup& group, const StateDict& state) {
  for (const auto& [name, entry] : state) {
    const DTensor* const tensor = as_partial(entry);
    if (tensor == nullptr) continue;
    const bool same_world = GroupAccess::same_world(tensor->mesh().world(), GroupAccess::world_of(group));
    for (const GlobalRank rank : tensor->mesh().grid().ranks()) {
      if (same_world && group.to_group_rank(rank).ok()) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          "entry ", in_quotes(name), " is Partial, and its mesh has ranks outside the group. Redistribute it first."));
    }
  }
  return absl::OkStatus();
}

// What is saved of a Partial is its value. Each is reduced into shards, so that no member gets the whole of it.
absl::StatusOr<StateDict> reduce_partials(StateDict state, const CallOptions& options) {
  std::map<const DTensorState*, std::pair<DTensor, DTensor>> reduced;  // Before and after.
  for (auto& [name, entry] : state) {
    const DTensor* const tensor = as_partial(entry);
    if (tensor == nullptr) continue;
    const auto [known, is_new] = reduced.try_emplace(DTensorState::of(*tensor), *tensor, DTensor());
    if (is_new) {
      Placements placements = tensor->layout().placements();
      const Placement last_cut = tensor->shape().empty() ? Placement(Replicate{}) : Shard{.dim = 0, .order = INT32_MAX};
      for (Placement& placement : placements) {
        if (std::holds_alternative<Partial>(placement)) placement = last_cut;
      }
      MESHCOMM_ASSIGN_OR_RETURN(known->second.second,
                                tensor->redistribute(placements, {options.stream, options.timeout, "saving " + name}));
    }
    entry = known->second.second;
  }
  return state;
}

class Save {
 public:
  Save(const ProcessGroup& group, fs::path target, uint64_t nonce, const CallOptions& options)
      : link_(group, nonce, options.timeout), target_(std::move(target)), nonce_(nonce), writer_(options.stream) {}

  // The first two rounds.
  absl::Status begin(const absl::StatusOr<StateDict>& state, const checkpoint::Metadata& metadata, bool has_peers) {
    const auto list = [&]() -> absl::StatusOr<std::string> {
      MESHCOMM_RETURN_IF_ERROR(state.status());
      MESHCOMM_ASSIGN_OR_RETURN(SaveListing listing, writer_.list(*state, has_peers));
      listing.metadata = metadata;
      return listing.encode();
    };
    MESHCOMM_ASSIGN_OR_RETURN(const std::string orders, round(list(), &Save::plan));
    return round(prepare(orders), &Save::go_ahead).status();
  }

  void take_snapshot() { snapshot_ = writer_.take_snapshot(); }

  // The third.
  absl::Status finish() { return round(write(), &Save::publish).status(); }

 private:
  absl::StatusOr<std::string> round(const absl::StatusOr<std::string>& mine,
                                    Texts (Save::*decide)(std::vector<std::string>&)) {
    return link_.consult(mine, [&](Texts texts) {
      Texts replies = texts.ok() ? (this->*decide)(*texts) : texts.status();
      if (!replies.ok()) directory_.reset();
      return replies;
    });
  }

  Texts plan(std::vector<std::string>& listings) {
    MESHCOMM_ASSIGN_OR_RETURN(plan_,
                              plan_save(std::move(listings), [this](int member) { return link_.name_of(member); }));
    MESHCOMM_ASSIGN_OR_RETURN(directory_, PartialDirectory::claim(target_, nonce_));
    return std::move(plan_.orders);
  }

  absl::StatusOr<std::string> prepare(const std::string& orders) {
    MESHCOMM_RETURN_IF_ERROR(writer_.accept(decode_orders(orders)));
    if (link_.is_first()) return "";
    absl::StatusOr<std::unique_ptr<PartialDirectory>> joined = PartialDirectory::join(target_, nonce_);
    if (absl::IsNotFound(joined.status())) {
      return absl::FailedPreconditionError(absl::StrCat(
          "it does not see at ", target_.string(), kPartialSuffix, " the directory that ", link_.name_of(0),
          " made. All members must name one directory, on a file system that they share."));
    }
    MESHCOMM_ASSIGN_OR_RETURN(directory_, std::move(joined));
    return "";
  }

  Texts go_ahead(std::vector<std::string>& reports) { return std::vector<std::string>(reports.size()); }

  absl::StatusOr<std::string> write() {
    MESHCOMM_RETURN_IF_ERROR(snapshot_);
    MESHCOMM_ASSIGN_OR_RETURN(const auto files, writer_.write(*directory_, [this] { return link_.aborted(); }));
    Encoder report;
    for (const ManifestContents::File& file : files)
      report.number(file.data_begin).number(file.bytes).text(file.checksums);
    return report.take();
  }

  Texts publish(std::vector<std::string>& reports) {
    for (size_t member = 0; member < reports.size(); ++member) {
      Decoder report(reports[member]);
      for (const size_t index : plan_.files_of[member]) {
        ManifestContents::File& file = plan_.contents.files[index];
        file.data_begin = static_cast<int64_t>(report.number(INT64_MAX));
        file.bytes = static_cast<int64_t>(report.number(INT64_MAX));
        file.checksums = report.text();
      }
    }
    MESHCOMM_ASSIGN_OR_RETURN(const int64_t counter, next_counter(target_.parent_path()));
    MESHCOMM_ASSIGN_OR_RETURN(const std::string manifest, write_manifest(plan_.contents, counter));
    MESHCOMM_RETURN_IF_ERROR(directory_->write(kManifestName, manifest));
    MESHCOMM_RETURN_IF_ERROR(directory_->publish());
    return go_ahead(reports);
  }

  SideLink link_;
  const fs::path target_;
  const uint64_t nonce_;
  ShardWriter writer_;
  absl::Status snapshot_;
  std::unique_ptr<PartialDirectory> directory_;
  SavePlan plan_;  // The first member's.
};

// Members need not agree on whether they wait for the last round.
absl::StatusOr<std::shared_ptr<Save>> begin_save(const ProcessGroup& group, const fs::path& directory,
                                                 const StateDict& state, const checkpoint::Metadata& metadata,
                                                 const CallOptions& options) {
  MESHCOMM_RETURN_IF_ERROR(group.status());
  SideWork::of(group).await(group);
  fs::path target;
  const auto check = [&]() -> absl::StatusOr<std::string> {
    MESHCOMM_ASSIGN_OR_RETURN(target, resolve_target(directory));
    MESHCOMM_RETURN_IF_ERROR(check_savable(state, metadata));
    MESHCOMM_RETURN_IF_ERROR(check_reducible_within(group, state));
    std::random_device random;
    return group.rank() == GroupRank(0) ? absl::StrCat(random(), " ", random()) : "";
  };
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> nonces,
                            share_outcome("checkpoint::save", group, check(), options));
  auto save = std::make_shared<Save>(group, std::move(target), hash_text(nonces[0]), options);
  MESHCOMM_RETURN_IF_ERROR(save->begin(reduce_partials(state, options), metadata, group.size() > 1));
  return save;
}

}  // namespace
}  // namespace internal

absl::Status checkpoint::save(const ProcessGroup& group, const std::filesystem::path& directory, const StateDict& state,
                              const Metadata& metadata, const CallOptions& options) {
  const auto save = internal::begin_save(group, directory, state, metadata, options);
  return internal::with_context(save.ok() ? (*save)->finish() : save.status(), "checkpoint::save");
}

absl::StatusOr<Work> checkpoint::start_save(const ProcessGroup& group, const std::filesystem::path& directory,
                                            const StateDict& state, const Metadata& metadata,
                                            const CallOptions& options) {
  static constexpr const char* kName = "checkpoint::start_save";
  auto begun = internal::begin_save(group, directory, state, metadata, options);
  if (!begun.ok()) return internal::with_context(begun.status(), kName);
  (*begun)->take_snapshot();
  return internal::SideWork::of(group).start(
      group, [save = *std::move(begun)] { return internal::with_context(save->finish(), kName); });
}

}  // namespace meshcomm
