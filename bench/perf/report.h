#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "bench/perf/flags.h"

namespace meshcomm::bench {

struct Cell {
  double microseconds = 0, algorithm_gbps = 0, bus_gbps = 0;
  std::optional<int64_t> wrong;  // Elements, over all ranks. Absent when nothing was checked.
};

struct Row {
  int64_t bytes, count;
  DType dtype;
  std::string reduction;
  int root;  // -1 when there is none.
  Cell out_of_place, in_place;
  std::optional<Cell> nccl_out_of_place = {}, nccl_in_place = {};  // On GPUs.
};

// Prints to standard output in the format of nccl-tests.
class Report {
 public:
  // `ranks` has a line for each.
  Report(std::string program, const Flags& flags, const std::vector<std::string>& ranks);
  void add(const Row& row);
  absl::Status finish() const;

 private:
  const std::string program_, output_file_;
  std::vector<Row> rows_;  // Kept only for the file.
  int64_t wrong_ = 0, cells_ = 0;
  double bus_gbps_total_ = 0;
};

}  // namespace meshcomm::bench
