#include "meshcomm/dtensor/verdict.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/errors.h"

namespace meshcomm::internal {
namespace {

// On the wire a member's text, or its error's message, is followed by one byte of status code.
absl::StatusOr<std::vector<std::string>> gather_reports(const ProcessGroup& group,
                                                        const absl::StatusOr<std::string>& mine,
                                                        const CallOptions& options) {
  std::string report = mine.ok() ? *mine : std::string(mine.status().message());
  report.push_back(static_cast<char>(mine.status().code()));
  absl::StatusOr<std::vector<std::string>> reports = group.all_gather_bytes(report, options);
  if (!mine.ok()) return mine.status();
  if (!reports.ok()) return reports;
  for (std::string& text : *reports) {
    if (text.empty()) return absl::FailedPreconditionError("a member called all_gather_bytes in place of this call.");
    const auto code = static_cast<absl::StatusCode>(text.back());
    text.pop_back();
    if (code != absl::StatusCode::kOk) return absl::Status(code, text);
  }
  return reports;
}

absl::StatusOr<std::string> signed_by(const World& world, const absl::StatusOr<std::string>& mine) {
  return mine.ok() ? mine : with_context(mine.status(), name_rank(world, world.rank()));
}

}  // namespace

std::string name_rank(const World& world, GlobalRank rank) {
  return absl::StrCat("global rank ", rank.value(), " on ", world.host_of(rank).value_or("an unknown host"));
}

absl::StatusOr<std::vector<std::string>> gather_or_fail(const ProcessGroup& group,
                                                        const absl::StatusOr<std::string>& mine,
                                                        const CallOptions& options) {
  return gather_reports(group, signed_by(GroupAccess::world_of(group), mine), options);
}

// A slice has no group over all its ranks, so the verdict spreads one dim at a time.
absl::Status agree_over(const MeshState& mesh, const absl::StatusOr<std::string>& mine, const CallOptions& options) {
  if (!mesh.position) return mine.status();
  std::vector<ProcessGroup> groups = {mesh.transfers};
  if (!mesh.spans_transfers) groups = mesh.lines;
  absl::StatusOr<std::string> verdict = signed_by(mesh.world, mine);
  for (const ProcessGroup& group : groups) {
    const absl::StatusOr<std::vector<std::string>> texts = gather_reports(group, verdict, options);
    if (!texts.ok()) verdict = texts.status();
    for (int member = 1; verdict.ok() && member < group.size(); ++member) {
      if ((*texts)[member] == (*texts)[0]) continue;
      verdict = absl::FailedPreconditionError(
          absl::StrCat("the ranks disagree.\n  ", name_rank(mesh.world, group.members()[0]), ": ", (*texts)[0], "\n  ",
                       name_rank(mesh.world, group.members()[member]), ": ", (*texts)[member]));
    }
  }
  return verdict.status();
}

}  // namespace meshcomm::internal
