// What the *_perf programs share.
#pragma once

#include <meshcomm/meshcomm.h>

namespace meshcomm::bench {

struct Call {
  ProcessGroup group;
  Tensor in, out;  // In place, `in` is this rank's own piece of `out`, or all of it.
  bool in_place;
  GroupRank root;
  CallOptions options = {};
};

struct Collective {
  const char* program;
  bool has_root;
  bool gathers;  // `out` holds every member's `in`; otherwise it holds the root's.
  absl::Status (*run)(const Call& call);
};

int perf_main(const Collective& collective, int argc, char** argv);

}  // namespace meshcomm::bench
