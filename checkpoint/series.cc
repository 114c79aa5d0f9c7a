#include "meshcomm/checkpoint/series.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/manifest.h"
#include "meshcomm/checkpoint/partial_directory.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {
namespace {

namespace fs = std::filesystem;

struct Series {
  // A copy has its original's counter. Then a directory counts as later than a link, and otherwise the names decide.
  using Key = std::tuple<int64_t, bool, fs::path>;
  std::vector<Key> latest_first;
  std::vector<absl::Status> unreadable;
  std::vector<fs::path> closed;  // Directories that this user may not look into.
};

absl::StatusOr<Series> list_series(const fs::path& parent) {
  MESHCOMM_ASSIGN_OR_RETURN(const auto names, list_directory(parent));
  Series series;
  for (const std::string& name : names) {
    const fs::path manifest = parent / name / kManifestName;
    if (name.ends_with(kPartialSuffix) || name == "lost+found") continue;
    std::error_code error, ignored;
    if (!fs::exists(manifest, error)) {
      if (error == std::errc::permission_denied) {
        series.closed.push_back(parent / name);
      } else if (error && error != std::errc::too_many_symbolic_link_levels) {
        series.unreadable.push_back(file_error("open", manifest, error.value()));
      }
      continue;
    }
    if (const absl::StatusOr<int64_t> counter = read_counter(manifest); counter.ok()) {
      series.latest_first.emplace_back(*counter, !fs::is_symlink(parent / name, ignored), manifest);
    } else {
      series.unreadable.push_back(counter.status());
    }
  }
  std::sort(series.latest_first.begin(), series.latest_first.end(), std::greater());
  return series;
}

}  // namespace

absl::StatusOr<int64_t> next_counter(const fs::path& parent) {
  MESHCOMM_ASSIGN_OR_RETURN(const Series series, list_series(parent));
  for (const absl::Status& reason : series.unreadable) {
    // It will be back, and must not then count as later than this one.
    if (absl::IsUnavailable(reason) || absl::IsResourceExhausted(reason)) return reason;
  }
  return series.latest_first.empty() ? 1 : std::get<int64_t>(series.latest_first[0]) + 1;
}

absl::StatusOr<Catalogue::Manifest> find_latest(const fs::path& parent, const Log& log) {
  if (parent.empty()) return absl::InvalidArgumentError("the directory's path is empty.");
  MESHCOMM_ASSIGN_OR_RETURN(const Series series, list_series(parent));
  std::string remark;
  // Any error but damage might hide a good checkpoint, and training would go back without need.
  const auto pass_over = [&](const absl::Status& reason) {
    if (absl::IsNotFound(reason)) return absl::OkStatus();  // It was removed since it was listed.
    if (!absl::IsDataLoss(reason)) return reason;
    log.write(LogLevel::warning, absl::StrCat("checkpoint::latest passes over a damaged one: ", reason.message()));
    if (remark.empty()) remark = absl::StrCat(" ", reason.message());
    return absl::OkStatus();
  };
  for (const absl::Status& reason : series.unreadable) MESHCOMM_RETURN_IF_ERROR(pass_over(reason));
  for (const fs::path& path : series.closed) {
    log.write(LogLevel::warning, absl::StrCat("checkpoint::latest may not look into ", path.string(), "."));
  }
  for (const Series::Key& key : series.latest_first) {
    const absl::StatusOr<Catalogue> catalogue = read_manifest(std::get<fs::path>(key));
    const absl::Status status = catalogue.ok() ? check_files_present(*catalogue) : catalogue.status();
    if (status.ok()) return *catalogue->manifest;
    MESHCOMM_RETURN_IF_ERROR(pass_over(status));
  }
  if (std::error_code ignored; fs::exists(parent / kManifestName, ignored)) {
    remark += " It is a checkpoint itself: load it, or name the directory above it.";
  }
  return absl::NotFoundError(absl::StrCat(parent.string(), " holds no complete checkpoint.", remark));
}

}  // namespace meshcomm::internal
