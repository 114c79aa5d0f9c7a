// `meshcomm plan`: its flags.
#include <fstream>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/core/tensor_state.h"
#include "meshcomm/tools/flags.h"
#include "meshcomm/tools/plan_report.h"

namespace meshcomm::internal {
namespace {

// With these limits one rank's plan fits in memory, and its byte counts in 64 bits.
constexpr size_t kMaxRanks = 1 << 18;
constexpr int64_t kMaxTensorBytes = int64_t{1} << 43;

struct PlanFlags {
  std::string shape, dtype = "float32", mesh, from, to;
  std::optional<std::string> to_mesh, first_target_rank, rank, svg;
};

template <typename T>
absl::StatusOr<T> for_flag(const char* flag, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return with_context(result.status(), flag);
}

absl::StatusOr<std::vector<int64_t>> parse_shape(const std::string& text) {
  std::vector<int64_t> shape;
  absl::string_view lengths = absl::StripAsciiWhitespace(text);
  if ((absl::ConsumePrefix(&lengths, "[") && absl::ConsumeSuffix(&lengths, "]")) ||
      (absl::ConsumePrefix(&lengths, "(") && absl::ConsumeSuffix(&lengths, ")"))) {
    lengths = absl::StripSuffix(absl::StripAsciiWhitespace(lengths), ",");
    if (lengths.empty()) return shape;
  }
  for (const absl::string_view length : absl::StrSplit(lengths, absl::ByAnyChar(",xX"))) {
    if (absl::SimpleAtoi(length, &shape.emplace_back()) && shape.back() >= 0) continue;
    return absl::InvalidArgumentError(absl::StrCat("\"", text, "\" is not a list of lengths, such as 4096,1024."));
  }
  return shape;
}

absl::StatusOr<int> parse_rank(const std::optional<std::string>& text, int otherwise) {
  int rank = otherwise;
  if (!text || (absl::SimpleAtoi(*text, &rank) && rank >= 0 && rank <= 1'000'000'000)) return rank;
  return absl::InvalidArgumentError(absl::StrCat("\"", *text, "\" is not a rank."));
}

absl::StatusOr<RankGrid> parse_grid(const std::string& text, int first_rank) {
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<MeshDim> dims, parse_mesh(text));
  MESHCOMM_ASSIGN_OR_RETURN(const RankGrid from_zero, RankGrid::create(dims));
  if (from_zero.ranks().size() > kMaxRanks) {
    return absl::ResourceExhaustedError(absl::StrCat(text, " is past this command's limit of ", kMaxRanks, " ranks."));
  }
  std::vector<GlobalRank> ranks;
  for (const GlobalRank rank : from_zero.ranks()) ranks.emplace_back(first_rank + rank.value());
  return RankGrid::create(dims, ranks);
}

absl::StatusOr<Layout> parse_layout(const std::string& text, const RankGrid& grid, Dims shape) {
  MESHCOMM_ASSIGN_OR_RETURN(const Placements placements, parse_placements(text));
  return Layout::create(grid, placements, shape);
}

absl::StatusOr<PlanQuestion> question_of(const PlanFlags& flags) {
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<int64_t> shape, for_flag("--shape", parse_shape(flags.shape)));
  MESHCOMM_ASSIGN_OR_RETURN(const DType dtype, for_flag("--dtype", parse_dtype(flags.dtype)));
  MESHCOMM_ASSIGN_OR_RETURN(const int64_t bytes, for_flag("--shape", checked_nbytes(shape, dtype)));
  if (bytes > kMaxTensorBytes) return absl::ResourceExhaustedError("--shape: the limit for a tensor is 8 TiB.");
  MESHCOMM_ASSIGN_OR_RETURN(const int first, for_flag("--to-first-rank", parse_rank(flags.first_target_rank, 0)));
  MESHCOMM_ASSIGN_OR_RETURN(const int rank, for_flag("--rank", parse_rank(flags.rank, first)));
  MESHCOMM_ASSIGN_OR_RETURN(const RankGrid grid, for_flag("--mesh", parse_grid(flags.mesh, 0)));
  MESHCOMM_ASSIGN_OR_RETURN(const RankGrid to_grid,
                            for_flag("--to-mesh", parse_grid(flags.to_mesh.value_or(flags.mesh), first)));
  MESHCOMM_ASSIGN_OR_RETURN(const Layout from, for_flag("--from", parse_layout(flags.from, grid, shape)));
  MESHCOMM_ASSIGN_OR_RETURN(const Layout to, for_flag("--to", parse_layout(flags.to, to_grid, shape)));
  if (!grid.coordinate(GlobalRank(rank)) && !to_grid.coordinate(GlobalRank(rank))) {
    return absl::InvalidArgumentError(absl::StrCat("--rank: ", rank, " is in neither mesh."));
  }
  return PlanQuestion{from, to, dtype, GlobalRank(rank)};
}

absl::Status show_plan(const PlanFlags& flags) {
  MESHCOMM_ASSIGN_OR_RETURN(const PlanQuestion question, question_of(flags));
  MESHCOMM_ASSIGN_OR_RETURN(const PlanReport report, report_plan(question));
  std::cout << report.text << std::flush;
  if (!flags.svg) return absl::OkStatus();
  MESHCOMM_ASSIGN_OR_RETURN(const std::string svg, for_flag("--svg", report.svg));
  if (std::ofstream(*flags.svg) << svg << std::flush) return absl::OkStatus();
  return resource_error("write " + *flags.svg);
}

}  // namespace

int plan_main(int argc, char** argv) {
  CLI::App app("Shows how a tensor would move from one layout to another. It needs no job.", "meshcomm plan");
  PlanFlags flags;
  app.add_option("--shape", flags.shape, "The whole tensor's lengths, such as 4096,4096")->required();
  app.add_option("--dtype", flags.dtype, "Its elements")->capture_default_str();
  app.add_option("--mesh", flags.mesh, "The mesh that it is on, such as dp=2,tp=4")->required();
  app.add_option("--from", flags.from, "Its placements there, such as \"S(0),S(1)\"")->required();
  app.add_option("--to", flags.to, "The placements that it should get, such as \"R,S(0)\"")->required();
  app.add_option("--to-mesh", flags.to_mesh, "The mesh that it should go to; by default the same");
  app.add_option("--to-first-rank", flags.first_target_rank, "The rank that mesh counts up from; by default 0")
      ->type_name("RANK");
  app.add_option("--rank", flags.rank, "Whose steps to list; by default that first rank's")->type_name("RANK");
  app.add_option("--svg", flags.svg, "Also write a picture")->type_name("FILE");
  if (const std::optional<int> exit_code = parse_flags(app, argc, argv)) return *exit_code;

  const absl::Status shown = show_plan(flags);
  if (shown.ok()) return 0;
  std::cerr << "meshcomm plan: " << shown.message() << "\n";
  return absl::IsInvalidArgument(shown) ? kUsageExitCode : 1;
}

}  // namespace meshcomm::internal
