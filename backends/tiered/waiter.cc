#include "meshcomm/backends/tiered/waiter.h"

#include <algorithm>

#include "meshcomm/core/status_macros.h"
#include "meshcomm/core/steady_clock.h"

namespace meshcomm::internal::tiered {
namespace {

constexpr absl::Duration kFirstNap = absl::Milliseconds(10);
// Bounds how late a waiter notices a death.
constexpr absl::Duration kLongestNap = absl::Milliseconds(50);
constexpr absl::Duration kFirstQuestionsAfter = absl::Milliseconds(20);
constexpr absl::Duration kLongestBetweenQuestions = absl::Seconds(1);
// A member that dies just after doing its part fails only a collective that takes longer than this.
constexpr absl::Duration kLookForDesertersAfter = absl::Milliseconds(500);
// A connection usually breaks because its other end failed or died, and that news takes another road.
constexpr absl::Duration kPatienceWithBreakage = absl::Seconds(1);
constexpr absl::Duration kPatienceWithRollCall = absl::Seconds(1);
constexpr absl::Duration kPatienceWithEarlierCalls = absl::Milliseconds(300);

bool is_inside_collective(Progress progress) { return progress.finished == progress.entered; }

}  // namespace

Waiter::Waiter(GroupRank rank, int size, GroupRank hub, Network& network, Links& links, GroupMonitor& monitor)
    : network_(network), links_(links), monitor_(monitor) {
  for (int member = 0; member < size; ++member) {
    if (member != rank.value()) others_.emplace_back(member);
  }
  watched_ = rank == hub ? others_ : std::vector{hub};
}

void Waiter::begin_call(const CallContext& call) {
  began_ = steady_now();
  timeout_ = call.timeout;
  next_questions_ = kFirstQuestionsAfter;
  broken_at_.reset();
}

absl::Duration Waiter::waited() const { return steady_now() - began_; }

absl::Duration Waiter::time_left() const { return std::max(timeout_ - waited(), absl::ZeroDuration()); }

absl::Status Waiter::await_round() {
  for (absl::Duration nap = kFirstNap; !network_.wait(std::min(nap, time_left()));
       nap = std::min(2 * nap, kLongestNap)) {
    note_wait({}, {});
    MESHCOMM_RETURN_IF_ERROR(look_for_trouble());
    if (waited() >= timeout_ && !network_.awaited().empty()) return report_timeout({});
  }
  return absl::OkStatus();
}

void Waiter::note_wait(std::vector<GroupRank> awaited, absl::Span<const uint64_t> held_up) {
  for (const GroupRank peer : network_.awaited()) awaited.push_back(peer);
  std::vector<uint64_t> fingerprints = network_.held_up();
  fingerprints.insert(fingerprints.end(), held_up.begin(), held_up.end());
  monitor_.note_wait({awaited, fingerprints, waited(), timeout_});

  if (waited() < next_questions_) return;
  next_questions_ = waited() + std::min(waited() / 2, kLongestBetweenQuestions);
  // Those on this host too. One may be in another collective, at a step that shared memory does not show.
  for (const GroupRank peer : awaited) network_.ask(peer);
}

absl::Status Waiter::look_for_trouble() {
  std::vector<GroupRank> awaited = network_.awaited();
  // A peer that is gone may have done its part first. So look for it before looking at what it did.
  const auto gone = std::find_if(awaited.begin(), awaited.end(), [&](GroupRank peer) { return is_gone(peer); });
  MESHCOMM_RETURN_IF_ERROR(monitor_.status());
  if (const auto disagreement = network_.find_disagreement()) {
    return report_disagreement(disagreement->peer, disagreement->chain);
  }
  if (gone != awaited.end()) {
    const GroupRank peer = *gone;
    awaited = network_.awaited();
    if (std::count(awaited.begin(), awaited.end(), peer) > 0) return report_lost(peer);
  }
  if (const std::optional<GroupRank> deserter = find_deserter()) return report_lost(*deserter);
  if (const auto breakage = network_.breakage()) {
    if (!broken_at_) broken_at_ = waited();
    if (waited() >= std::min(*broken_at_ + kPatienceWithBreakage, timeout_)) {
      return links_.report_unreachable(breakage->peer, breakage->reason);
    }
  }
  return absl::OkStatus();
}

std::optional<GroupRank> Waiter::find_deserter() const {
  const Progress own = network_.progress();
  if (!is_inside_collective(own) || waited() < kLookForDesertersAfter) return std::nullopt;
  for (const GroupRank peer : watched_) {
    if (is_gone(peer) && network_.standing(peer).progress.entered < own.entered) return peer;
  }
  return std::nullopt;
}

absl::Status Waiter::call_the_roll(absl::Duration limit, absl::FunctionRef<bool(Progress)> is_content) {
  const absl::Duration end = waited() + limit;
  for (std::vector<GroupRank> pending = others_; !pending.empty() && waited() < end && monitor_.status().ok();) {
    for (const GroupRank peer : pending) network_.ask(peer);
    network_.sleep(kFirstNap);
    std::erase_if(pending, [&](GroupRank peer) {
      const Network::Standing standing = network_.standing(peer);
      return is_gone(peer) || (!standing.owes_answer && is_content(standing.progress));
    });
  }
  return monitor_.status();
}

// News of a failure can overtake the last messages of an earlier collective, which would then fail too, on some members
// only.
absl::Status Waiter::let_others_finish_earlier_calls() {
  const uint64_t finished = network_.progress().finished;
  return call_the_roll(kPatienceWithEarlierCalls,
                       [&](Progress theirs) { return !is_inside_collective(theirs) || theirs.finished >= finished; });
}

absl::Status Waiter::report_lost(GroupRank peer) {
  MESHCOMM_RETURN_IF_ERROR(let_others_finish_earlier_calls());
  return monitor_.report_lost(peer);
}

absl::Status Waiter::report_disagreement(GroupRank peer, Chain chain) {
  MESHCOMM_RETURN_IF_ERROR(let_others_finish_earlier_calls());
  return monitor_.report_disagreement(peer, chain);
}

absl::Status Waiter::report_timeout(std::vector<GroupRank> awaited) {
  for (const GroupRank peer : network_.awaited()) awaited.push_back(peer);
  const Progress own = network_.progress();
  if (!is_inside_collective(own)) return monitor_.report_timeout(awaited, timeout_);

  MESHCOMM_RETURN_IF_ERROR(call_the_roll(kPatienceWithRollCall, [](Progress) { return true; }));
  std::vector<GroupRank> absent;
  for (const GroupRank peer : others_) {
    if (is_gone(peer)) continue;  // One that finished and left has not told everyone how far it came.
    const Network::Standing standing = network_.standing(peer);
    const bool is_silent = standing.owes_answer && standing.progress.finished <= own.finished;
    if (standing.progress.entered < own.entered || is_silent) absent.push_back(peer);
  }
  return monitor_.report_timeout(absent.empty() ? awaited : absent, timeout_);
}

std::vector<GroupRank> LocalMonitor::in_group(absl::Span<const GroupRank> peers) const {
  std::vector<GroupRank> members;
  members.reserve(peers.size());
  for (const GroupRank peer : peers) members.push_back(in_group(peer));
  return members;
}

absl::Status LocalMonitor::report_disagreement(GroupRank peer, Chain chain) {
  return waiter_.report_disagreement(in_group(peer), lane_ == Lane::collectives ? Chain::collectives : chain);
}

absl::Status LocalMonitor::report_unequal_counts(GroupRank peer, int64_t sent, int64_t expected) {
  return group_.report_unequal_counts(in_group(peer), sent, expected);
}

absl::Status LocalMonitor::report_timeout(absl::Span<const GroupRank> awaited, absl::Duration) {
  return waiter_.report_timeout(in_group(awaited));
}

}  // namespace meshcomm::internal::tiered
