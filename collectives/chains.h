#pragma once

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "meshcomm/collectives/call_record.h"
#include "meshcomm/core/hash.h"

namespace meshcomm::internal {

// One member's running fingerprints: one for the group's collectives, and one for each direction to each peer. Two
// members that made the same calls have the same value, and after one difference they never do again.
class Chains {
 public:
  // Adds a call to the chain that `record` belongs to, and fills in its place there.
  void append(uint64_t call_hash, CallRecord& record) {
    State& state = state_of(record.kind, record.peer);
    record.number = ++state.calls;
    record.fingerprint = state.fingerprint = mix(state.fingerprint, call_hash);
    record.refusals = std::exchange(state.refusals, 0);
  }

  // The token is the same whatever the reason, so members that were all refused still agree.
  void append_refusal(OpKind kind, GroupRank peer) {
    constexpr uint64_t kRefused = 0x72656675736564;
    State& state = state_of(kind, peer.value());
    state.fingerprint = mix(state.fingerprint, kRefused);
    ++state.refusals;
  }

 private:
  struct State {
    uint64_t calls = 0, fingerprint = 0;
    uint32_t refusals = 0;
  };

  State& state_of(OpKind kind, int peer) {
    return is_point_to_point(kind) ? pair(2 * peer + (kind == OpKind::send ? 1 : 0)) : collectives_;
  }
  [[gnu::noinline]] State& pair(int key) { return pairs_[key]; }

  State collectives_;
  absl::flat_hash_map<int, State> pairs_;
};

}  // namespace meshcomm::internal
