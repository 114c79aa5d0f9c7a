#pragma once

#include <utility>

#include "absl/container/node_hash_map.h"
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

  struct Latest {
    int peer = -1;
    State* state = nullptr;
  };

  State& state_of(OpKind kind, int peer) {
    if (!is_point_to_point(kind)) return collectives_;
    const int way = kind == OpKind::send ? 1 : 0;
    if (latest_[way].peer != peer) latest_[way] = {peer, &pair(2 * peer + way)};
    return *latest_[way].state;
  }
  [[gnu::noinline]] State& pair(int key) { return pairs_[key]; }

  State collectives_;
  absl::node_hash_map<int, State> pairs_;
  Latest latest_[2];  // Received from and sent to. A lookup takes a tenth of a short call.
};

}  // namespace meshcomm::internal
