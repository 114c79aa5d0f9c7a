#include "bench/perf/collectives.h"

#include <algorithm>

#include "bench/perf/raw_gpu.h"

namespace meshcomm::bench {
namespace {

double all_but_own(double members) { return (members - 1) / members; }

// meshcomm broadcasts in place, so out of place the root first copies its input.
absl::Status broadcast(const Call& call) {
  if (!call.in_place && call.group.rank() == call.root) {
    MESHCOMM_RETURN_IF_ERROR(call.out.copy_from(call.in, call.options));
  }
  return call.group.broadcast(call.out, call.root, call.options);
}

absl::Status pass_round_the_ring(const Call& call) {
  const int rank = call.group.rank().value();
  const int size = call.group.size();
  const Op ops[] = {op::Send{call.in, GroupRank((rank + 1) % size)},
                    op::Recv{call.out, GroupRank((rank + size - 1) % size)}};
  MESHCOMM_ASSIGN_OR_RETURN(const Work work, call.group.start(ops, call.options));
  return call.in.device().is_cuda() ? work.wait_on(call.options.stream) : work.wait();
}

const Collective kCollectives[] = {
    {.program = "broadcast_perf",
     .source = Source::root,
     .run = broadcast,
     .run_raw = [](RawGpu& gpu, const Call& call) { return gpu.broadcast(call.in, call.out, call.root); }},
    {.program = "all_gather_perf",
     .source = Source::each_in_turn,
     .bus_factor = all_but_own,
     .run = [](const Call& call) { return call.group.all_gather(call.in, call.out, call.options); },
     .run_raw = [](RawGpu& gpu, const Call& call) { return gpu.all_gather(call.in, call.out); }},
    {.program = "all_reduce_perf",
     .source = Source::all_reduced,
     .bus_factor = [](double members) { return 2 * all_but_own(members); },
     .run =
         [](const Call& call) {
           return call.group.run(op::AllReduce{call.in, call.out, call.reduce}, call.options);
         }},
    {.program = "reduce_scatter_perf",
     .source = Source::all_reduced,
     .splits_input = true,
     .bus_factor = all_but_own,
     .run = [](const Call& call) { return call.group.reduce_scatter(call.in, call.out, call.reduce, call.options); }},
    {.program = "alltoall_perf",
     .source = Source::each_in_turn,
     .splits_input = true,
     .bus_factor = all_but_own,
     .run = [](const Call& call) { return call.group.all_to_all(call.in, call.out, call.options); }},
    {.program = "reduce_perf",
     .source = Source::all_reduced,
     .only_root_receives = true,
     .run =
         [](const Call& call) {
           return call.group.run(op::Reduce{call.in, call.out, call.root, call.reduce}, call.options);
         }},
    {.program = "gather_perf",
     .source = Source::each_in_turn,
     .only_root_receives = true,
     .bus_factor = all_but_own,
     .run =
         [](const Call& call) {
           return call.group.run(op::Gather{call.in, call.out, call.root}, call.options);
         }},
    {.program = "scatter_perf",
     .source = Source::root,
     .splits_input = true,
     .bus_factor = all_but_own,
     .run =
         [](const Call& call) {
           return call.group.run(op::Scatter{call.in, call.out, call.root}, call.options);
         }},
    {.program = "sendrecv_perf", .source = Source::previous_member, .run = pass_round_the_ring},
};

}  // namespace

const Collective& collective_of(std::string_view program) {
  return *std::find_if(std::begin(kCollectives), std::end(kCollectives),
                       [&](const Collective& collective) { return collective.program == program; });
}

}  // namespace meshcomm::bench
