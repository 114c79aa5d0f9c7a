// What each *_perf program runs.
#pragma once

#include <meshcomm/meshcomm.h>

#include <string_view>

namespace meshcomm::bench {

class RawGpu;

struct Call {
  ProcessGroup group;
  Tensor in, out;  // In place, the smaller is this rank's own piece of the larger.
  bool in_place;
  GroupRank root;
  ReduceOp reduce;
  CallOptions options = {};
};

// Whose `in` ends up in a member's `out`.
enum class Source { root, previous_member, each_in_turn, all_reduced };

struct Collective {
  std::string_view program;
  Source source;
  bool splits_input = false;  // `in` has a piece for each member.
  bool only_root_receives = false;
  double (*bus_factor)(double members) = [](double) { return 1.0; };  // As nccl-tests defines it.
  absl::Status (*run)(const Call& call) = nullptr;
  absl::Status (*run_raw)(RawGpu& gpu, const Call& call) = nullptr;  // The same by NCCL alone, if that is timed.

  bool has_root() const { return source == Source::root || only_root_receives; }
  bool reduces() const { return source == Source::all_reduced; }
  bool joins_output() const { return source == Source::each_in_turn; }
  bool can_run_in_place() const { return source != Source::previous_member && !(splits_input && joins_output()); }
};

const Collective& collective_of(std::string_view program);

}  // namespace meshcomm::bench
