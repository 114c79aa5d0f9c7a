#include "meshcomm/collectives/wait_watch.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/collectives/trace_writer.h"
#include "meshcomm/core/hash.h"

namespace meshcomm::internal {
namespace {

constexpr size_t kMostKept = 8;
// A wait is noted at least ten times a second, so one that has not been for this long has ended.
constexpr std::chrono::seconds kWaitLifetime(1);
constexpr absl::Duration kFirstKnock = absl::Milliseconds(400);
constexpr std::chrono::milliseconds kKnockInterval(90);
constexpr absl::Duration kLatestWarning = absl::Minutes(1);

}  // namespace

WaitWatch::WaitWatch(WorldContext& world, const Roster& roster, uint64_t channel, const FlightRecorder& recorder)
    : world_(world), roster_(roster), channel_(channel), recorder_(recorder) {
  noted_.awaited.reserve(kMostKept);
  noted_.held_up.reserve(kMostKept);
}

void WaitWatch::note(const Wait& wait, std::vector<CallRecord> launch) {
  const absl::Span<const GroupRank> kept = wait.awaited.subspan(0, kMostKept);
  const absl::Span<const uint64_t> held_up = wait.held_up.subspan(0, kMostKept);
  std::unique_lock lock(mutex_);
  noted_.awaited.assign(kept.begin(), kept.end());
  noted_.held_up.assign(held_up.begin(), held_up.end());
  noted_.call = launch.empty() ? recorder_.count() : launch[0].fingerprint;
  noted_.operations = std::move(launch);
  noted_.when = Clock::now();
  const bool knocks = wait.waited >= kFirstKnock && noted_.when - last_knock_ >= kKnockInterval;
  if (knocks) last_knock_ = noted_.when;
  const bool is_long = wait.waited >= std::min(wait.timeout / 2, kLatestWarning) && wait.waited < wait.timeout;
  std::optional<uint64_t>& warned_of = noted_.operations.empty() ? warned_on_host_ : warned_on_gpu_;
  const bool warns = is_long && std::exchange(warned_of, noted_.call) != noted_.call;
  lock.unlock();

  if (knocks) knock(kept);
  if (warns) warn(wait);
}

// A rank that goes on after it was told of a loss means to work with the survivors, so it gives them time.
void WaitWatch::knock(absl::Span<const GroupRank> awaited) const {
  if (world_.was_shown_a_loss) return;
  const std::string notice = ControlMessage{Subject::knock, channel_}.encode();
  for (const GroupRank peer : awaited) world_.control->notify(roster_.member(peer), notice);
}

void WaitWatch::warn(const Wait& wait) const {
  if (world_.trace) world_.trace->write_soon();
  const absl::Duration patience = std::min(kAnswerTime, (wait.timeout - wait.waited) / 2);
  const WaitReport report = explain(call(), wait.awaited, std::min(wait.timeout / 2, kLatestWarning), patience);
  world_.log.write(LogLevel::warning, absl::StrCat(report.lines, "\nIt goes on waiting, for ",
                                                   absl::FormatDuration(wait.timeout), " in all."));
}

WaitWatch::Noted WaitWatch::current() const {
  std::unique_lock lock(mutex_);
  Noted noted = noted_;
  lock.unlock();
  const bool is_of_earlier_call = noted.operations.empty() && noted.call != recorder_.count();
  if (is_of_earlier_call || (explaining_ == 0 && Clock::now() - noted.when > kWaitLifetime)) noted = {};
  if (noted.operations.empty()) noted.operations = recorder_.latest_call();
  return noted;
}

// The first that is known to be held up, or else the first, among those that involve the peer.
const CallRecord* WaitWatch::operation_for(const Noted& noted, std::optional<GroupRank> peer) {
  const auto unlikelihood = [&](const CallRecord& record) {
    const bool is_with_another = peer && is_point_to_point(record.kind) && record.peer != peer->value();
    const bool is_held_up = std::count(noted.held_up.begin(), noted.held_up.end(), record.fingerprint) > 0;
    return std::pair(is_with_another, !is_held_up);
  };
  const auto best = std::min_element(noted.operations.begin(), noted.operations.end(),
                                     [&](const auto& a, const auto& b) { return unlikelihood(a) < unlikelihood(b); });
  return best == noted.operations.end() ? nullptr : &*best;
}

std::string WaitWatch::describe(const CallRecord* operation) const {
  return operation != nullptr ? describe_with_group(*operation, roster_) : "set-up of " + roster_.describe();
}

uint64_t WaitWatch::ticket_of(const CallRecord* operation) const {
  if (operation == nullptr) return channel_;
  const uint64_t ticket = mix(channel_, operation->number);
  const int self = roster_.rank().value();
  if (operation->kind == OpKind::send) return mix(mix(ticket, self), operation->peer);
  return operation->kind == OpKind::recv ? mix(mix(ticket, operation->peer), self) : ticket;
}

std::string WaitWatch::call(std::optional<GroupRank> peer) const {
  const Noted noted = current();
  return describe(operation_for(noted, peer));
}

void WaitWatch::add_needs(const Noted& noted, Activity& activity) const {
  if (noted.operations.empty()) activity.tickets.push_back(ticket_of(nullptr));
  for (const CallRecord& operation : noted.operations) activity.tickets.push_back(ticket_of(&operation));
  for (const GroupRank peer : noted.awaited) {
    const CallRecord* const operation = operation_for(noted, peer);
    activity.needs.push_back({roster_.member(peer), ticket_of(operation), describe(operation)});
  }
}

void WaitWatch::add_to(Activity& activity, bool is_on_gpu) const {
  const Noted noted = current();
  // A GPU may not have come to what its host has issued.
  if (!is_on_gpu || !noted.awaited.empty()) add_needs(noted, activity);
}

WaitReport WaitWatch::explain(const std::string& call, absl::Span<const GroupRank> awaited, absl::Duration waited,
                              absl::Duration patience) const {
  Noted noted = current();
  noted.awaited.assign(awaited.begin(), awaited.end());
  std::sort(noted.awaited.begin(), noted.awaited.end());
  const size_t count = std::unique(noted.awaited.begin(), noted.awaited.end()) - noted.awaited.begin();
  noted.awaited.resize(std::min(count, kMostKept), GroupRank(0));
  Activity own;
  add_needs(noted, own);

  ControlPlane& control = *world_.control;
  ++explaining_;
  WaitReport report = explain_wait(control, own, count - noted.awaited.size(), patience);
  --explaining_;
  report.lines = absl::StrCat(call, ": ", control.describe(control.rank()), " waited ", absl::FormatDuration(waited),
                              " for", report.lines);
  return report;
}

}  // namespace meshcomm::internal
