#include "meshcomm/tools/plan_report.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/dtensor/plan.h"
#include "meshcomm/dtensor/tiling.h"
#include "meshcomm/tools/bytes_text.h"
#include "meshcomm/tools/plan_svg.h"

namespace meshcomm::internal {
namespace {

// Planning for every rank can take time that grows with the square of their number.
constexpr size_t kMaxSurveyedRanks = 1024;
constexpr size_t kMaxBlocks = 32;
constexpr size_t kMaxListed = 16;
constexpr size_t kMaxSteps = 64;

std::string heading(const char* when, const Layout& layout) {
  return absl::StrCat(when, ": ", to_string(layout.placements()), " on ", to_string(layout.grid()));
}

std::string boxes_line(const Layout& layout, GlobalRank rank) {
  constexpr size_t kMaxBoxes = 4;
  const std::vector<Box> boxes = layout.boxes(rank);
  std::string line = absl::StrCat("  rank ", rank.value(), " holds", boxes.empty() ? " nothing" : "");
  for (size_t box = 0; box < std::min(boxes.size(), kMaxBoxes); ++box) {
    absl::StrAppend(&line, " ", to_string(boxes[box]));
  }
  return line + (boxes.size() > kMaxBoxes ? absl::StrCat(" and ", boxes.size() - kMaxBoxes, " more\n") : "\n");
}

// A drawing if there is one, and otherwise the boxes of the `listed` ranks.
std::string holders_text(const char* when, const Layout& layout, const std::optional<Ownership>& ownership,
                         const std::vector<GlobalRank>& listed) {
  std::string text = absl::StrCat("\n", heading(when, layout));
  if (ownership) {
    absl::StrAppend(&text, " (", ownership->axes_text(), ")\n", draw(*ownership));
  } else {
    text += "\n";
    for (const GlobalRank rank : listed) text += boxes_line(layout, rank);
  }
  if (Tiling::of(layout).has_partial()) {
    text += "  Along a Partial dim the holders have terms of a reduction, not copies.\n";
  }
  return text;
}

std::string steps_text(const Plan& plan, GlobalRank rank) {
  const std::vector<std::string> steps = absl::StrSplit(plan.explain(), '\n', absl::SkipEmpty());
  std::string text = absl::StrCat("\nSteps of rank ", rank.value(), "\n");
  for (size_t step = 0; step < std::min(steps.size(), kMaxSteps); ++step) text += "  " + steps[step] + "\n";
  if (steps.size() > kMaxSteps) absl::StrAppend(&text, "  and ", steps.size() - kMaxSteps, " more\n");
  return text;
}

// In bytes. A sum over ranks need not fit an integer.
struct Cost {
  double sent = 0, received = 0;
  double gathered = 0;  // Received, if instead every rank of the target got the whole tensor.
};

absl::StatusOr<Cost> cost_of(const PlanQuestion& question, const Layout& replicated, GlobalRank rank) {
  MESHCOMM_ASSIGN_OR_RETURN(const Plan plan, Plan::create(question.from, question.to, question.dtype, rank));
  MESHCOMM_ASSIGN_OR_RETURN(const Plan gather, Plan::create(question.from, replicated, question.dtype, rank));
  return Cost{static_cast<double>(plan.bytes_sent()), static_cast<double>(plan.bytes_received()),
              static_cast<double>(gather.bytes_received())};
}

std::string cost_line(const std::string& who, const Cost& cost) {
  return absl::StrFormat("  %8s  %11s  %11s  %20s\n", who, bytes_text(cost.sent), bytes_text(cost.received),
                         bytes_text(cost.gathered));
}

}  // namespace

absl::StatusOr<PlanReport> report_plan(const PlanQuestion& question) {
  const auto& [from, to, dtype, chosen] = question;
  MESHCOMM_ASSIGN_OR_RETURN(const Plan plan, Plan::create(from, to, dtype, chosen));
  MESHCOMM_ASSIGN_OR_RETURN(const Layout replicated,
                            Layout::create(to.grid(), Placements(to.placements().size()), to.shape()));

  std::set<int> ranks;
  for (const GlobalRank rank : from.grid().ranks()) ranks.insert(rank.value());
  for (const GlobalRank rank : to.grid().ranks()) ranks.insert(rank.value());
  const size_t rank_count = ranks.size();
  const bool surveyed = rank_count <= kMaxSurveyedRanks;
  if (!surveyed) ranks = {chosen.value()};

  Cost total;
  std::vector<GlobalRank> listed;
  std::string table =
      absl::StrFormat("\nBytes\n  %8s  %11s  %11s  %20s\n", "rank", "sends", "receives", "gathering everything");
  for (const int number : ranks) {
    const GlobalRank rank(number);
    MESHCOMM_ASSIGN_OR_RETURN(const Cost cost, cost_of(question, replicated, rank));
    total = {total.sent + cost.sent, total.received + cost.received, total.gathered + cost.gathered};
    if (listed.size() >= kMaxListed && rank != chosen) continue;
    listed.push_back(rank);
    table += cost_line(absl::StrCat(number), cost);
  }
  if (surveyed) table += cost_line(absl::StrCat("all ", rank_count), total);
  if (listed.size() < rank_count) {
    absl::StrAppend(&table, "\n", listed.size(), " of ", rank_count, " ranks listed; --rank adds any other.",
                    surveyed ? "" : absl::StrCat(" Drawings and totals stop at ", kMaxSurveyedRanks, " ranks."), "\n");
  }

  auto tensor_bytes = static_cast<double>(size_of(dtype));
  for (const int64_t length : from.shape()) tensor_bytes *= static_cast<double>(length);
  const std::string title = absl::StrCat(to_string(dtype), to_string(from.shape()), ", ", bytes_text(tensor_bytes));
  const std::optional<Ownership> before = surveyed ? Ownership::of(from, kMaxBlocks) : std::nullopt;
  const std::optional<Ownership> after = surveyed ? Ownership::of(to, kMaxBlocks) : std::nullopt;

  PlanReport report;
  report.text = absl::StrCat(title, "\n", holders_text("Before", from, before, listed),
                             holders_text("After", to, after, listed), steps_text(plan, chosen), table);
  if (before && after) {
    report.svg = to_svg({title + ": the ranks that hold each block",
                         {{{heading("Before", from), *before}, {heading("After", to), *after}}},
                         {{"This plan", total.received, bytes_text(total.received)},
                          {"Gathering everything", total.gathered, bytes_text(total.gathered)}}});
  } else {
    report.svg = absl::ResourceExhaustedError(
        absl::StrCat("a picture needs a tensor that is not empty, cut along at most 2 dims into at most ", kMaxBlocks,
                     " blocks each, on at most ", kMaxSurveyedRanks, " ranks."));
  }
  return report;
}

}  // namespace meshcomm::internal
