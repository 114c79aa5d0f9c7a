#include "meshcomm/backends/shm/endpoint.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/core/steady_clock.h"

namespace meshcomm::internal::shm {
namespace {

constexpr int kSpins = 2048;
// Long beside the cost of a sleep and a wake, so that ranks in step never pay it.
constexpr absl::Duration kYieldFor = absl::Microseconds(500);
constexpr absl::Duration kFirstNap = absl::Microseconds(200);
// Bounds how late a waiter notices a death.
constexpr absl::Duration kLongestNap = absl::Milliseconds(50);

}  // namespace

Endpoint::Endpoint(Membership membership, GroupMonitor& monitor)
    : membership_(std::move(membership)),
      monitor_(monitor),
      rank_(membership_.rank.value()),
      size_(static_cast<int>(membership_.arenas.size())),
      spins_(membership_.crowded ? 0 : kSpins),
      ports_(reinterpret_cast<Port*>(membership_.segment->data())),
      lanes_(reinterpret_cast<Lane*>(ports_ + size_)) {
  // So that no wait allocates.
  awaited_.reserve(2 * size_);
  held_up_.reserve(2 * size_);
}

std::optional<int> Endpoint::find_disagreement() const {
  for (int distance = 1; distance < size_; ++distance) {
    const Port& theirs = port(after(distance));
    const uint64_t common = std::min(calls_, theirs.calls.load(std::memory_order_acquire));
    if (common == 0 || calls_ - common >= kRememberedCalls) continue;
    const uint64_t last = (common - 1) % kRememberedCalls;
    if (theirs.fingerprints[last].load(std::memory_order_relaxed) !=
        own_port().fingerprints[last].load(std::memory_order_relaxed)) {
      return after(distance);
    }
  }
  return std::nullopt;
}

absl::Status Endpoint::await_in_collective(int peer, absl::FunctionRef<bool()> ready) {
  // Those who have not arrived are to blame, whomever this member happens to be waiting for.
  const auto list_awaited = [&](std::vector<GroupRank>& awaited) {
    for (int member = 0; member < size_; ++member) {
      const Port& theirs = port(member);
      const bool absent = theirs.calls.load(std::memory_order_acquire) < calls_;
      if (absent ||
          (member == peer && (theirs.state.load() != PortState::open || monitor_.has_left(GroupRank(peer))))) {
        awaited.emplace_back(member);
      }
    }
    if (awaited.empty()) awaited.emplace_back(peer);
    note_held_up(own_port().fingerprints[(calls_ - 1) % kRememberedCalls].load(std::memory_order_relaxed));
  };
  return yield_then_sleep(token_of(peer), list_awaited, ready);
}

absl::Status Endpoint::yield_then_sleep(uint32_t token, ListAwaited list_awaited, absl::FunctionRef<bool()> ready) {
  const absl::Duration began = steady_now();
  if (!began_) began_ = began;
  do {
    sched_yield();
    if (ready()) return absl::OkStatus();
  } while (steady_now() < began + kYieldFor);

  std::atomic<uint32_t>& asleep_for = own_port().asleep_for;
  const absl::Cleanup awake = [&] { asleep_for.store(0, std::memory_order_relaxed); };
  for (absl::Duration nap = kFirstNap;; nap = std::min(4 * nap, kLongestNap)) {
    if (asleep_for.exchange(token) == 0) nap = kFirstNap;
    MESHCOMM_ASSIGN_OR_RETURN(const bool is_ready, diagnose(list_awaited, ready));
    if (is_ready) return absl::OkStatus();
    const timespec limit =
        absl::ToTimespec(std::clamp(*began_ + call_->timeout - steady_now(), absl::ZeroDuration(), nap));
    syscall(SYS_futex, &asleep_for, FUTEX_WAIT, token, &limit, nullptr, 0);
    if (ready()) return absl::OkStatus();
  }
}

absl::StatusOr<bool> Endpoint::diagnose(ListAwaited list_awaited, absl::FunctionRef<bool()> ready) {
  const auto list_again = [&] {
    awaited_.clear();
    held_up_.clear();
    list_awaited(awaited_);
  };
  list_again();
  monitor_.note_wait({awaited_, held_up_, steady_now() - *began_, call_->timeout});
  // A peer that is gone or has failed may have done its part first. So look for that before looking at what it did.
  const auto lost = std::find_if(awaited_.begin(), awaited_.end(), [&](GroupRank peer) {
    const Port& theirs = port(peer.value());
    return theirs.state.load() != PortState::open || monitor_.has_left(peer);
  });
  const absl::Status failure = monitor_.status();
  if (ready()) return true;
  MESHCOMM_RETURN_IF_ERROR(failure);
  if (const std::optional<int> peer = find_disagreement()) {
    return monitor_.report_disagreement(GroupRank(*peer), Chain::collectives);
  }
  if (lost != awaited_.end()) {
    const GroupRank peer = *lost;
    // It may have arrived, and gone, since the list was made.
    list_again();
    if (std::count(awaited_.begin(), awaited_.end(), peer) > 0) return monitor_.report_lost(peer);
  }
  if (steady_now() >= *began_ + call_->timeout) return monitor_.report_timeout(awaited_, call_->timeout);
  return false;
}

void Endpoint::wake_sleeper(Port& member) {
  std::atomic<uint32_t>& asleep_for = member.asleep_for;
  if (asleep_for.exchange(0) != 0) syscall(SYS_futex, &asleep_for, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

absl::Status Endpoint::check_still_valid(int peer) const {
  if (port(peer).state.load() != PortState::failed) return absl::OkStatus();
  return monitor_.report_lost(GroupRank(peer));
}

void Endpoint::close(PortState state) const {
  PortState before = own_port().state.load();
  while (before < state && !own_port().state.compare_exchange_weak(before, state)) {
  }
  for (int member = 0; member < size_; ++member) wake_sleeper(port(member));
}

}  // namespace meshcomm::internal::shm
