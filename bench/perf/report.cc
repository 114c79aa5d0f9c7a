#include "bench/perf/report.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace meshcomm::bench {
namespace {

constexpr char kColumns[] = "%s  %12s  %8s  %6s  %6s  %7s  %6s  %6s  %6s  %7s  %6s  %6s  %6s\n";

// Two decimals, or as many as fit.
std::string fitted(double value, size_t width) {
  std::string text;
  for (int decimals = 2; decimals >= 0 && (text.empty() || text.size() > width); --decimals) {
    text = absl::StrFormat("%.*f", decimals, value);
  }
  return text;
}

std::string format_cell(const Cell& cell) {
  return absl::StrFormat("  %7s  %6s  %6s  %6s", fitted(cell.microseconds, 7), fitted(cell.algorithm_gbps, 6),
                         fitted(cell.bus_gbps, 6), cell.wrong ? absl::StrCat(*cell.wrong) : "N/A");
}

nlohmann::json cell_json(const Cell& cell) {
  return {{"time", cell.microseconds},
          {"alg_bw", cell.algorithm_gbps},
          {"bus_bw", cell.bus_gbps},
          {"nwrong", cell.wrong ? nlohmann::json(*cell.wrong) : nlohmann::json()}};
}

}  // namespace

Report::Report(std::string program, const Flags& flags, const std::vector<std::string>& ranks)
    : program_(std::move(program)), output_file_(flags.output_file) {
  const bool by_factor = flags.step_factor > 1;
  absl::PrintF("# meshcomm version %s, in the format of nccl-tests\n", MESHCOMM_VERSION);
  absl::PrintF("# Collective test starting: %s\n", program_);
  absl::PrintF(
      "# nThread 1 nGpus 1 minBytes %d maxBytes %d step: %d(%s) warmup iters: %d iters: %d agg iters: %d "
      "validation: %d graph: 0 unalign: %d\n#\n# Using devices\n",
      flags.min_bytes, flags.max_bytes, by_factor ? flags.step_factor : flags.step_bytes,
      by_factor ? "factor" : "bytes", flags.warm_up_iterations, flags.iterations, flags.aggregated, flags.checks,
      flags.unalign);
  for (const std::string& line : ranks) absl::PrintF("#  %s\n", line);
  absl::PrintF("#\n#%73s%31s\n", "out-of-place", "in-place");
  absl::PrintF(kColumns, "#       size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong", "time",
               "algbw", "busbw", "#wrong");
  absl::PrintF(kColumns, "#        (B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(GB/s)",
               "(GB/s)", "");
}

void Report::add(const Row& row) {
  absl::PrintF("%12d  %12d  %8s  %6s  %6d%s%s\n", row.bytes, row.count, type_name(row.dtype), row.reduction, row.root,
               format_cell(row.out_of_place), format_cell(row.in_place));
  if (row.nccl_out_of_place && row.nccl_in_place) {
    absl::PrintF("%-52s%s%s  meshcomm: %.1f%% and %.1f%% of NCCL\n", "# raw NCCL", format_cell(*row.nccl_out_of_place),
                 format_cell(*row.nccl_in_place),
                 100 * row.nccl_out_of_place->microseconds / row.out_of_place.microseconds,
                 100 * row.nccl_in_place->microseconds / row.in_place.microseconds);
    wrong_ += row.nccl_out_of_place->wrong.value_or(0) + row.nccl_in_place->wrong.value_or(0);
  }
  std::fflush(stdout);
  for (const Cell& cell : {row.out_of_place, row.in_place}) {
    wrong_ += cell.wrong.value_or(0);
    bus_gbps_total_ += cell.bus_gbps;
    ++cells_;
  }
  if (!output_file_.empty()) rows_.push_back(row);
}

absl::Status Report::finish() const {
  absl::PrintF("# Out of bounds values : %d %s\n", wrong_, wrong_ == 0 ? "OK" : "FAILED");
  absl::PrintF("# Avg bus bandwidth    : %g\n#\n", bus_gbps_total_ / static_cast<double>(cells_));
  absl::PrintF("# Collective test concluded: %s\n", program_);
  if (!output_file_.empty()) {
    nlohmann::json results = nlohmann::json::array();
    for (const Row& row : rows_) {
      results.push_back({{"size", row.bytes},
                         {"count", row.count},
                         {"type", type_name(row.dtype)},
                         {"redop", row.reduction},
                         {"root", row.root},
                         {"out_of_place", cell_json(row.out_of_place)},
                         {"in_place", cell_json(row.in_place)}});
      if (row.nccl_out_of_place && row.nccl_in_place) {
        results.back()["raw_nccl"] = {{"out_of_place", cell_json(*row.nccl_out_of_place)},
                                      {"in_place", cell_json(*row.nccl_in_place)}};
      }
    }
    if (!(std::ofstream(output_file_) << nlohmann::json{{"name", program_}, {"results", results}} << '\n'
                                      << std::flush)) {
      return absl::InvalidArgumentError(absl::StrCat("could not write ", output_file_, "."));
    }
  }
  return wrong_ == 0 ? absl::OkStatus() : absl::DataLossError(absl::StrCat(wrong_, " elements arrived wrong."));
}

}  // namespace meshcomm::bench
