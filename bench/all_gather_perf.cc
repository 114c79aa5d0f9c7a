#include "bench/perf/driver.h"

namespace {

absl::Status all_gather(const meshcomm::bench::Call& call) {
  return call.group.all_gather(call.in, call.out, call.options);
}

}  // namespace

int main(int argc, char** argv) {
  return meshcomm::bench::perf_main(
      {.program = "all_gather_perf", .has_root = false, .gathers = true, .run = all_gather}, argc, argv);
}
