#include "bench/perf/driver.h"

namespace {

// meshcomm broadcasts in place, so out of place the root first copies its input.
absl::Status broadcast(const meshcomm::bench::Call& call) {
  if (!call.in_place && call.group.rank() == call.root) {
    MESHCOMM_RETURN_IF_ERROR(call.out.copy_from(call.in, call.options));
  }
  return call.group.broadcast(call.out, call.root, call.options);
}

}  // namespace

int main(int argc, char** argv) {
  return meshcomm::bench::perf_main({.program = "broadcast_perf", .has_root = true, .gathers = false, .run = broadcast},
                                    argc, argv);
}
