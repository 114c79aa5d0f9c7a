// What calls cost the members of a shared-memory group.
#pragma once

#include <algorithm>
#include <vector>

#include "meshcomm/core/memory_traits.h"
#include "tests/collectives/plain_monitor.h"
#include "tests/collectives/shm_members.h"

namespace meshcomm::internal::shm {

template <class MakeCalls>
std::vector<Cost> costs_of_calls(int members, int64_t arena_bytes, bool crowded, MakeCalls make_calls) {
  PlainMonitor monitor;
  return ThreadMembers(members, arena_bytes).run(monitor, crowded, make_calls);
}

// Each member's cost of `calls` calls with root 0. `piece` is FlatOp::count in bytes, or the most of `counts`.
inline std::vector<Cost> costs_of(int calls, OpKind kind, int members, int64_t piece, bool in_arenas,
                                  Dims counts = {}) {
  const bool splits = deals_pieces(kind);
  const bool joins = kind == OpKind::gather || kind == OpKind::all_gather || kind == OpKind::all_to_all;
  const int64_t in_bytes = piece * (splits ? members : 1);
  const int64_t bytes = in_bytes + piece * (joins ? members : 1);
  return costs_of_calls(members, std::max(bytes, kLine), true, [&](int rank, std::byte* arena, auto run) {
    std::vector<std::byte> plain(in_arenas ? 0 : bytes);
    std::byte* const in = in_arenas ? arena : plain.data();
    for (int call = 0; call < calls; ++call) {
      run({.kind = kind,
           .in = in,
           .out = kind == OpKind::broadcast ? in : in + in_bytes,
           .count = counts.empty() ? piece : counts[rank],
           .in_counts = splits ? counts : Dims(),
           .out_counts = joins ? counts : Dims()});
    }
  });
}

// The busiest member's, for one call.
inline Cost cost_of(OpKind kind, int members, int64_t piece, bool in_arenas, Dims counts = {}) {
  const std::vector<Cost> costs = costs_of(1, kind, members, piece, in_arenas, counts);
  return *std::max_element(costs.begin(), costs.end(), [](Cost a, Cost b) { return a.bytes_read < b.bytes_read; });
}

}  // namespace meshcomm::internal::shm
