#pragma once

#include <hwy/cache_control.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "meshcomm/backends/shm/segment.h"
#include "meshcomm/backends/shm/shm_communicator.h"

namespace meshcomm::internal::shm {

// One member's hold on a group's shared memory, and its way of waiting for the others.
//
// A waiter spins, then yields, then sleeps. Before each sleep it looks for a reason that the wait can never end: the
// group has failed, a peer has made other calls than it has, a peer that it needs is gone, or the deadline has passed.
// So the fast path checks nothing but the value that it waits for.
//
// A writer looks for sleepers with no fence after its store, so it can miss one that is just dozing off. The first
// sleep is short for that reason, and by the second the writer sees the flag.
class Endpoint {
 public:
  Endpoint(Membership membership, GroupMonitor& monitor);

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_crowded() const { return membership_.crowded; }
  // The `distance`-th member after this one. Going round from there spreads the members over each other's memory.
  int after(int distance) const { return rank_ + distance - (rank_ + distance >= size_ ? size_ : 0); }

  Port& port(int member) const { return ports_[member]; }
  Port& own_port() const { return own_port_; }
  Lane& lane(int sender, int receiver) const { return lanes_[sender * size_ + receiver]; }
  GroupMonitor& monitor() const { return monitor_; }

  Arena& own_arena() const { return *membership_.own_arena; }
  int64_t offset_of(const std::byte* data) const { return own_arena().offset_of(data).value_or(kUnmapped); }
  std::byte* address(int member, int64_t offset) const { return membership_.arenas[member]->data() + offset; }

  // `call` outlives the waits that follow.
  void begin_call(const CallContext& call) {
    call_ = &call;
    began_.reset();
  }

  void enter_collective(uint64_t fingerprint) {
    own_port().fingerprints[calls_ % kRememberedCalls].store(fingerprint, std::memory_order_relaxed);
    own_port().calls.store(++calls_, std::memory_order_release);
  }
  uint64_t collectives_entered() const { return calls_; }
  // A peer whose collectives differ from this member's, as far as both have come.
  std::optional<int> find_disagreement() const;

  // Waits within a collective for something that `peer` will do.
  template <class Ready>
  absl::Status await(int peer, Ready ready) {
    return spin_until(ready, spins_) ? absl::OkStatus() : await_in_collective(peer, ready);
  }

  // Waits for something that any of the peers which `list_awaited` appends may do.
  using ListAwaited = absl::FunctionRef<void(std::vector<GroupRank>&)>;
  template <class Ready>
  absl::Status await_any(ListAwaited list_awaited, Ready ready) {
    return spin_until(ready, spins_) ? absl::OkStatus() : yield_then_sleep(kAnyone, list_awaited, ready);
  }

  // The first stage of a wait alone, which may end before `ready` holds.
  template <class Ready>
  static bool spin_until(const Ready& ready, int most_spins) {
    for (int spins = 0; !ready(); ++spins) {
      if (spins == most_spins) return false;
      spins < kEagerPolls ? finish_poll() : hwy::Pause();
    }
    return true;
  }
  int spins() const { return spins_; }
  int eager_spins() const { return std::min(spins_, kEagerPolls); }

  // Polls that overlap are thrown away at a cost when the line changes. A pause keeps them apart too, and spares the
  // core's other thread, but it lasts a third of a small call.
  static void finish_poll() {
#ifdef __x86_64__
    __builtin_ia32_lfence();
#endif
  }

  // For `list_awaited` to say which operation it is that waits.
  void note_held_up(uint64_t fingerprint) { held_up_.push_back(fingerprint); }

  // To be called after a store that `peer` may be waiting for.
  void wake(int peer) const { wake(port(peer)); }
  void wake_peers() const {
    wake(next_port_);
    for (int distance = 2; distance < size_; ++distance) wake(after(distance));
  }

  // A peer that has failed may have reused the memory that this member was copying. To be called after the copy.
  absl::Status check_still_valid(int peer) const;

  // Tells the peers, and ends every wait in the group that depends on it. Any thread may call it.
  void close(PortState state) const;

 private:
  static constexpr int kEagerPolls = 128;
  static constexpr uint32_t kAnyone = ~uint32_t{0};
  static constexpr uint32_t token_of(int member) { return member + 1; }

  absl::Status await_in_collective(int peer, absl::FunctionRef<bool()> ready);
  absl::Status yield_then_sleep(uint32_t token, ListAwaited list_awaited, absl::FunctionRef<bool()> ready);
  // True when ready, false to sleep on, or the reason to stop.
  absl::StatusOr<bool> diagnose(ListAwaited list_awaited, absl::FunctionRef<bool()> ready);
  void wake(Port& peer) const {
    const uint32_t asleep_for = peer.asleep_for.load(std::memory_order_relaxed);
    if (asleep_for != 0 && (asleep_for == token_of(rank_) || asleep_for == kAnyone)) [[unlikely]]
      wake_sleeper(peer);
  }
  [[gnu::cold]] static void wake_sleeper(Port& member);

  const Membership membership_;
  GroupMonitor& monitor_;
  const int rank_, size_, spins_;
  Port* const ports_;
  Port& own_port_ = ports_[rank_];
  Port& next_port_ = ports_[after(1)];
  Lane* const lanes_;
  uint64_t calls_ = 0;
  const CallContext* call_ = nullptr;
  std::optional<absl::Duration> began_;  // On the steady clock: the start of the call's first slow wait.
  std::vector<GroupRank> awaited_;
  std::vector<uint64_t> held_up_;
};

}  // namespace meshcomm::internal::shm
