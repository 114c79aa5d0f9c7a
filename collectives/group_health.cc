#include "meshcomm/collectives/group_health.h"

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/collectives/trace_writer.h"
#include "meshcomm/core/cuda/backoff.h"
#include "meshcomm/core/errors.h"

namespace meshcomm::internal {
namespace {

constexpr char kStillThere[] = " left without making this call: it dropped the group or closed its world.";

absl::Time answer_deadline() { return absl::Now() + kAnswerTime; }

struct PastCall {
  std::string fingerprint, text;
};

std::map<uint64_t, PastCall> parse_history(const std::string& history) {
  std::map<uint64_t, PastCall> calls;
  for (const absl::string_view line : absl::StrSplit(history, '\n', absl::SkipEmpty())) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(' ', 2));
    uint64_t number = 0;
    if (fields.size() == 3 && absl::SimpleAtoi(fields[0], &number)) calls[number] = {fields[1], fields[2]};
  }
  return calls;
}

}  // namespace

GroupHealth::GroupHealth(WorldContext& world, const Roster& roster, uint64_t channel, const FlightRecorder& recorder,
                         std::function<void()> end_waits)
    : world_(world), roster_(roster), channel_(channel), recorder_(recorder), end_waits_(std::move(end_waits)) {}

bool GroupHealth::has_left(GroupRank peer) {
  return peer != roster_.rank() && !world_.control->peer_status(roster_.member(peer)).ok();
}

// All is published before a call can return the cause, since its process may then exit, or be killed by a launcher.
bool GroupHealth::take(const absl::Status& cause, bool tell_members) {
  const auto publish = [&] {
    world_.control->note_failure();
    // One cause, an abort for instance, may strike several groups.
    const bool is_news = world_.first_cause.offer(cause) || world_.first_cause.get() != cause;
    if (is_news) world_.log.write(LogLevel::error, cause.ToString());
    if (world_.trace) world_.trace->write_soon();
    if (!tell_members) return;
    if (world_.trace) world_.trace->alert_all_ranks();
    const std::string notice = ControlMessage{Subject::group_failed, channel_, encode_status(cause)}.encode();
    for (const GlobalRank member : roster_.members()) {
      if (member != world_.control->rank()) world_.control->notify(member, notice);
    }
  };
  if (!cause_.offer(cause, publish)) return false;
  end_waits_();
  world_.control->interrupt();
  return true;
}

bool GroupHealth::adopt(const absl::Status& cause) { return take(cause, false); }

absl::Status GroupHealth::fail(absl::Status cause) {
  take(cause, true);
  return status();
}

void GroupHealth::await_notice() {
  for (cuda::Backoff backoff; !failed() && backoff.waited() < kNoticeTime;) backoff.pause();
}

absl::Status GroupHealth::report_lost(GroupRank peer) {
  const GlobalRank member = roster_.member(peer);
  const std::string call = current_call(peer);
  const absl::StatusOr<std::string> answer =
      world_.control->ask({member}, ControlMessage{Subject::group_status, channel_}.encode(), answer_deadline())[0];
  if (answer.ok() && !decode_status(*answer).ok()) return fail(decode_status(*answer));
  absl::Status departure = world_.control->peer_status(member);
  // If it left because this very group failed, the notice of that is on its way from the member that found it.
  if (absl::StrContains(departure.message(), roster_.describe())) await_notice();
  if (departure.ok()) departure = absl::UnavailableError(name(peer) + kStillThere);
  return fail(with_context(departure, call));
}

absl::Status GroupHealth::report_disagreement(GroupRank peer, Chain chain) {
  const bool collective = chain == Chain::collectives;
  const ControlMessage question{collective                 ? Subject::collectives
                                : chain == Chain::receives ? Subject::sends_to_asker
                                                           : Subject::recvs_from_asker,
                                channel_};
  const std::map<uint64_t, PastCall> ours = parse_history(history(chain, peer));
  const std::map<uint64_t, PastCall> theirs =
      parse_history(world_.control->ask({roster_.member(peer)}, question.encode(), answer_deadline())[0].value_or(""));

  for (const auto& [number, our_call] : ours) {
    const auto their_call = theirs.find(number);
    if (their_call == theirs.end() || their_call->second.fingerprint == our_call.fingerprint) continue;
    const std::string lines[] = {absl::StrCat("\n  ", name(roster_.rank()), ": ", our_call.text),
                                 absl::StrCat("\n  ", name(peer), ": ", their_call->second.text)};
    const bool peer_first = collective ? peer < roster_.rank() : chain == Chain::receives;
    return fail(absl::FailedPreconditionError(absl::StrCat(
        "ranks disagree about ", collective ? "collective " : "message ", number, " on ", roster_.describe(), ":",
        lines[peer_first], lines[!peer_first], "\n",
        our_call.text == their_call->second.text ? "They differ in what is not shown: rows, layouts or a long label. "
                                                 : "",
        collective ? "Every member must make the same calls in the same order."
                   : "A recv must match the oldest send that is waiting for it.")));
  }
  // The peer may have dropped the group on a third member's notice, which shows both calls and is on its way here too.
  if (theirs.empty()) await_notice();
  return fail(absl::FailedPreconditionError(absl::StrCat(current_call(peer), ": ", name(roster_.rank()), " and ",
                                                         name(peer), " disagree about this call or an earlier one.")));
}

absl::Status GroupHealth::report_unequal_counts(GroupRank peer, int64_t sent, int64_t expected) {
  return report_unequal_counts(roster_.rank(), peer, sent, expected);
}

absl::Status GroupHealth::report_unequal_counts(GroupRank sender, GroupRank receiver, int64_t sent, int64_t expected) {
  for (const CallRecord& record : recorder_.latest_call()) {
    if (record.kind == OpKind::all_to_all && record.uneven) blame(describe_with_group(record, roster_));
  }
  return fail(absl::FailedPreconditionError(absl::StrCat(current_call(), ": ", name(sender), " has ", sent,
                                                         " elements for ", name(receiver), ", which expects ", expected,
                                                         ". Its `out_rows` must match the sender's `in_rows`.")));
}

absl::Status GroupHealth::report_timeout(absl::Span<const GroupRank> awaited, absl::Duration timeout) {
  const WaitReport report = waits_.explain(current_call(), awaited, timeout, kAnswerTime);
  return fail(absl::DeadlineExceededError(absl::StrCat(
      report.lines, "\n",
      report.is_deadlock ? "Use groups in the same order on every rank, and put sends and recvs that depend on each "
                           "other in one batch."
                         : "If a rank is only slow, raise the timeout (MESHCOMM_TIMEOUT).")));
}

std::string GroupHealth::history(Chain chain, GroupRank peer) const {
  std::string lines;
  for (const CallRecord& record : recorder_.records()) {
    if (record.chain() != chain || (chain != Chain::collectives && record.peer != peer.value())) continue;
    absl::StrAppend(&lines, record.number, " ", record.fingerprint, " ", describe(record, roster_), "\n");
  }
  return lines;
}

std::string GroupHealth::current_call(std::optional<GroupRank> peer) const {
  return blamed_.is_set() ? std::string(blamed_.get().message()) : waits_.call(peer);
}

bool is_loss_of_rank(const absl::Status& cause) {
  return absl::IsUnavailable(cause) && !absl::StrContains(cause.message(), kStillThere);
}

}  // namespace meshcomm::internal
