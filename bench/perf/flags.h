#pragma once

#include <string>
#include <variant>
#include <vector>

#include "meshcomm/core/dtype.h"

namespace meshcomm::bench {

// The command line of nccl-tests, and ours beside it.
struct Flags {
  int64_t min_bytes = 32 << 20, max_bytes = 32 << 20, step_bytes = 1 << 20, step_factor = 1;
  int iterations = 20, warm_up_iterations = 1, aggregated = 1, cycles = 1, checks = 1, timeout_seconds = 0;
  std::vector<DType> dtypes;
  std::vector<ReduceOp> reductions = {ReduceOp::sum};
  int root = 0;  // A group rank, or -1 for each in turn.
  int unalign = 0;
  int blocking = 0;
  int average = 1;  // Over the ranks: 0 rank 0's, 1 mean, 2 min, 3 max.
  std::string output_file;

  bool world_memory = true;
  std::string mesh, dim;
  std::string device;  // "cpu" or "cuda"; empty leaves the choice to the world.
};

// What to print and exit with, in place of running.
struct EarlyExit {
  int code;
  std::string text;
};

std::variant<Flags, EarlyExit> parse_flags(const std::string& program, bool reduces, int argc, char** argv);

// As nccl-tests spells them.
std::string type_name(DType dtype);
std::string reduction_name(ReduceOp reduce);

}  // namespace meshcomm::bench
