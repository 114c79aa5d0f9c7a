#include "meshcomm/collectives/group_health.h"

#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/core/errors.h"

namespace meshcomm::internal {
namespace {

// A control thread answers at once, unless its process is stopped.
absl::Time answer_deadline() { return absl::Now() + absl::Seconds(2); }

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

bool GroupHealth::adopt(const absl::Status& cause) {
  if (!cause_.offer(cause)) return false;
  world_.first_cause.offer(cause);
  world_.control->note_failure();
  world_.log.write(LogLevel::info, cause.ToString());
  end_waits_();
  world_.control->interrupt();
  return true;
}

absl::Status GroupHealth::fail(absl::Status cause) {
  if (adopt(cause)) {
    const std::string notice = ControlMessage{Subject::group_failed, channel_, encode_status(cause)}.encode();
    for (const GlobalRank member : roster_.members()) {
      if (member != world_.control->rank()) world_.control->notify(member, notice);
    }
  }
  return status();
}

absl::Status GroupHealth::report_lost(GroupRank peer) {
  const GlobalRank member = roster_.member(peer);
  const absl::StatusOr<std::string> answer =
      world_.control->ask({member}, ControlMessage{Subject::group_status, channel_}.encode(), answer_deadline())[0];
  if (answer.ok() && !decode_status(*answer).ok()) return fail(decode_status(*answer));
  absl::Status departure = world_.control->peer_status(member);
  if (departure.ok()) {
    departure = absl::UnavailableError(
        absl::StrCat(name(peer), " left without making this call: it dropped the group or closed its world."));
  }
  return fail(with_context(departure, current_call()));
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
  return fail(absl::FailedPreconditionError(absl::StrCat(current_call(), ": ", name(roster_.rank()), " and ",
                                                         name(peer), " disagree about this call or an earlier one.")));
}

absl::Status GroupHealth::report_unequal_counts(GroupRank peer, int64_t sent, int64_t expected) {
  return report_unequal_counts(roster_.rank(), peer, sent, expected);
}

absl::Status GroupHealth::report_unequal_counts(GroupRank sender, GroupRank receiver, int64_t sent, int64_t expected) {
  return fail(absl::FailedPreconditionError(absl::StrCat(current_call(), ": ", name(sender), " has ", sent,
                                                         " elements for ", name(receiver), ", which expects ", expected,
                                                         ". Its `out_rows` must match the sender's `in_rows`.")));
}

absl::Status GroupHealth::report_timeout(absl::Span<const GroupRank> awaited, absl::Duration timeout) {
  constexpr size_t kMostShown = 8;
  std::vector<GlobalRank> shown;
  for (const GroupRank peer : awaited) {
    const GlobalRank member = roster_.member(peer);
    if (shown.size() < kMostShown && std::count(shown.begin(), shown.end(), member) == 0) shown.push_back(member);
  }
  const std::vector<absl::StatusOr<std::string>> answers =
      world_.control->ask(shown, ControlMessage{Subject::activity}.encode(), answer_deadline());

  std::string message =
      absl::StrCat(current_call(), ": ", name(roster_.rank()), " waited ", absl::FormatDuration(timeout), " for");
  for (size_t index = 0; index < shown.size(); ++index) {
    absl::StrAppend(&message, "\n  ", world_.control->describe(shown[index]), ", which ",
                    answers[index].value_or("does not answer: it may be stopped, or its host cut off"));
  }
  if (shown.size() == kMostShown && awaited.size() > kMostShown) {
    absl::StrAppend(&message, "\n  and ", awaited.size() - kMostShown, " more");
  }
  absl::StrAppend(&message, "\nIf a rank is only slow, raise the timeout (MESHCOMM_TIMEOUT).");
  return fail(absl::DeadlineExceededError(message));
}

std::string GroupHealth::history(Chain chain, GroupRank peer) const {
  std::string lines;
  for (const CallRecord& record : recorder_.records()) {
    if (record.chain() != chain || (chain != Chain::collectives && record.peer != peer.value())) continue;
    absl::StrAppend(&lines, record.number, " ", record.fingerprint, " ", describe(record, roster_), "\n");
  }
  return lines;
}

std::string GroupHealth::current_call() const {
  if (blamed_.is_set()) return std::string(blamed_.get().message());
  const std::vector<CallRecord> records = recorder_.records();
  return absl::StrCat(records.empty() ? "set-up of " : describe(records.back(), roster_) + " on ", roster_.describe());
}

}  // namespace meshcomm::internal
