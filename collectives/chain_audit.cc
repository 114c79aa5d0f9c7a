#include "meshcomm/collectives/chain_audit.h"

#include "absl/time/clock.h"
#include "meshcomm/backends/nccl/supervisor.h"
#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/core/cuda/backoff.h"

namespace meshcomm::internal {
namespace {

// More than a host can be ahead of its GPU. A question about an older call is answered with a later one.
constexpr size_t kLoggedCalls = 4096;
// A peer that is stopped must not hold up the watchdog. It is asked again.
constexpr absl::Duration kAuditTime = absl::Milliseconds(500);
constexpr int kCollectives = -1;

int track_of(Chain chain, int peer) {
  return chain == Chain::collectives ? kCollectives : 2 * peer + (chain == Chain::sends ? 1 : 0);
}
Chain chain_of(int track) {
  return track == kCollectives ? Chain::collectives : track % 2 == 1 ? Chain::sends : Chain::receives;
}

template <typename Words>
std::string encode(const Words& words) {
  return {reinterpret_cast<const char*>(&words), sizeof(words)};
}

template <typename Words>
Words decode(const std::string& bytes) {
  Words words{};
  bytes.copy(reinterpret_cast<char*>(&words), sizeof(words));
  return words;
}

}  // namespace

struct ChainAudit::Question {
  int64_t track;  // The answerer's.
  uint64_t number, fingerprint;
  uint64_t has_passed;  // The asker's GPU has, with no failure.
};

struct ChainAudit::Answer {
  uint64_t number, fingerprint;  // 0 for no call at all.
  PairCounts pair;
  uint64_t is_finished, is_retired, has_failed;
};

ChainAudit::ChainAudit(Channel& channel, std::function<Progress()> progress)
    : channel_(channel), progress_(std::move(progress)) {}

void ChainAudit::note(const Batch& batch, uint64_t launch, Marks& marks) {
  const int rank = channel_.roster().rank().value();
  const std::scoped_lock lock(mutex_);
  for (size_t index = 0; index < batch.records().size(); ++index) {
    const CallRecord& record = batch.records()[index];
    if (is_point_to_point(record.kind) && record.peer == rank) continue;
    marks.push_back({track_of(record.chain(), record.peer), record.number});
    std::deque<Entry>& log = tracks_[marks.back().track].log;
    log.push_back({record, launch, log.empty() ? nullptr : log.back().pairs});
    if (log.size() > kLoggedCalls) log.pop_front();
    if (record.kind != OpKind::all_to_all || !record.uneven) continue;

    const CheckedOp& op = batch.checked()[index];
    std::vector<PairCounts> pairs = log.back().pairs ? *log.back().pairs : std::vector<PairCounts>(op.in_counts.size());
    for (int peer = 0; peer < std::ssize(pairs); ++peer) {
      const int64_t sent = op.in_counts[peer];
      const int64_t expected = op.out_counts[peer];
      pairs[peer] = {mix(mix(pairs[peer].hash, rank < peer ? sent : expected), rank < peer ? expected : sent), sent,
                     expected};
    }
    log.back().pairs = std::make_shared<const std::vector<PairCounts>>(std::move(pairs));
  }
}

// The first call from `number` on, or else the last.
const ChainAudit::Entry& ChainAudit::nearest(const Track& track, uint64_t number) {
  return *std::partition_point(track.log.begin(), track.log.end() - 1,
                               [&](const Entry& entry) { return entry.record.number < number; });
}

ChainAudit::Marks ChainAudit::latest() {
  Marks marks;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, track] : tracks_) marks.push_back({id, track.log.back().record.number});
  return marks;
}

// For each chain, its last call up to the launch that the GPU is at. The calls of that launch come first.
ChainAudit::Marks ChainAudit::oldest_unfinished() {
  const uint64_t current = progress_().launches_finished + 1;
  Marks marks;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, track] : tracks_) {
    const auto later = std::partition_point(track.log.begin(), track.log.end(),
                                            [&](const Entry& entry) { return entry.launch <= current; });
    if (later == track.log.begin()) continue;
    marks.insert(later[-1].launch == current ? marks.begin() : marks.end(), {id, later[-1].record.number});
  }
  return marks;
}

std::vector<GroupRank> ChainAudit::laggards(Mark mark, Goal goal) {
  const Roster& roster = channel_.roster();
  const int first = mark.track == kCollectives ? 0 : mark.track / 2;
  const int end = mark.track == kCollectives ? roster.size() : first + 1;
  std::vector<GroupRank> peers;
  const std::scoped_lock lock(mutex_);
  Track& track = tracks_.at(mark.track);
  for (int peer = first; peer < end; ++peer) {
    const Standing& standing = track.peers[peer];
    const uint64_t reached = goal == Goal::agreed  ? standing.agreed
                             : goal == Goal::sound ? standing.sound
                                                   : standing.finished;
    if (peer != roster.rank().value() && reached < mark.number) peers.emplace_back(peer);
  }
  return peers;
}

bool ChainAudit::is_confirmed(const Marks& marks, Goal goal) {
  return std::all_of(marks.begin(), marks.end(), [&](Mark mark) { return laggards(mark, goal).empty(); });
}

// From the back, since a chain's last call speaks for the others.
bool ChainAudit::ask(const Marks& marks, Goal goal) {
  return std::all_of(marks.rbegin(), marks.rend(), [&](Mark mark) {
    put_question(mark, goal, laggards(mark, goal));
    return laggards(mark, goal).empty();
  });
}

absl::Status ChainAudit::confirm(const Marks& marks, Goal goal, absl::Duration timeout) {
  for (cuda::Backoff backoff; !channel_.health().failed() && !ask(marks, goal); backoff.pause()) {
    if (backoff.waited() > timeout) return report_timeout(marks, goal, timeout);
    if (backoff.waited() > nccl::kLongWait) note_wait(marks, goal, backoff.waited(), timeout);
  }
  return channel_.health().status();
}

void ChainAudit::patrol(bool thorough) {
  const Roster& roster = channel_.roster();
  const GroupRank next((roster.rank().value() + 1) % roster.size());
  for (const Mark mark : oldest_unfinished()) {
    const Goal goal = is_retired_ ? Goal::finished : Goal::agreed;
    std::vector<GroupRank> peers = laggards(mark, goal);
    if (mark.track == kCollectives && !thorough && !is_retired_) {
      std::erase_if(peers, [&](GroupRank peer) { return peer != next; });
    }
    put_question(mark, goal, peers);
    if (!thorough) continue;
    for (const GroupRank peer : laggards({mark.track, UINT64_MAX}, Goal::agreed)) {
      if (channel_.health().has_left(peer)) weigh_absence(mark, peer);
    }
  }
}

void ChainAudit::put_question(Mark mark, Goal goal, absl::Span<const GroupRank> peers) {
  if (peers.empty() || channel_.health().failed()) return;
  const Roster& roster = channel_.roster();
  Question question{mark.track == kCollectives ? kCollectives : 2 * roster.rank().value() + 1 - mark.track % 2};
  {
    const std::scoped_lock lock(mutex_);
    const CallRecord& record = nearest(tracks_.at(mark.track), mark.number).record;
    question.number = record.number;
    question.fingerprint = record.fingerprint;
    question.has_passed = goal == Goal::sound && record.number == mark.number;
  }
  std::vector<GlobalRank> members;
  for (const GroupRank peer : peers) members.push_back(roster.member(peer));
  const std::vector<absl::StatusOr<std::string>> answers = channel_.world().control->ask(
      members, ControlMessage{Subject::audit, channel_.id(), encode(question)}.encode(), absl::Now() + kAuditTime);
  for (size_t index = 0; index < peers.size() && !channel_.health().failed(); ++index) {
    if (absl::IsDeadlineExceeded(answers[index].status())) continue;
    if (answers[index].value_or("").empty()) {
      weigh_absence(mark, peers[index]);
    } else {
      weigh_answer(mark, goal, peers[index], decode<Answer>(*answers[index]));
    }
  }
}

void ChainAudit::weigh_answer(Mark mark, Goal goal, GroupRank peer, const Answer& answer) {
  if (answer.has_failed) return blame(mark).report_lost(peer).IgnoreError();  // That fetches the peer's cause.
  std::unique_lock lock(mutex_);
  Track& track = tracks_.at(mark.track);
  const Entry ours = nearest(track, answer.number);
  const PairCounts pair = ours.pairs ? (*ours.pairs)[peer.value()] : PairCounts();
  const bool is_comparable = ours.record.number == answer.number;
  const bool fingerprints_differ = is_comparable && ours.record.fingerprint != answer.fingerprint;
  const bool counts_differ = is_comparable && !fingerprints_differ && pair.hash != answer.pair.hash;
  if (is_comparable && !fingerprints_differ && !counts_differ) {
    Standing& standing = track.peers[peer.value()];
    standing.agreed = std::max(standing.agreed, answer.number);
    if (goal == Goal::sound) standing.sound = std::max(standing.sound, std::min(mark.number, answer.number));
    if (answer.is_finished) standing.finished = std::max(standing.finished, answer.number);
    standing.sound = std::max(standing.sound, standing.finished);
  }
  lock.unlock();

  if (counts_differ && pair.sent != answer.pair.expected) {
    blame(mark).report_unequal_counts(peer, pair.sent, answer.pair.expected).IgnoreError();
  } else if (counts_differ && pair.expected != answer.pair.sent) {
    blame(mark).report_unequal_counts(peer, channel_.roster().rank(), answer.pair.sent, pair.expected).IgnoreError();
  } else if (fingerprints_differ || counts_differ) {
    blame(mark).report_disagreement(peer, chain_of(mark.track)).IgnoreError();
  } else if (answer.is_retired && answer.number < mark.number) {
    blame(mark).report_lost(peer).IgnoreError();
  }
}

// A peer that goes in good order has first seen this member agree, and finish. Any other may have aborted.
void ChainAudit::weigh_absence(Mark mark, GroupRank peer) {
  const Progress progress = progress_();
  std::unique_lock lock(mutex_);
  Track& track = tracks_.at(mark.track);
  Standing& standing = track.peers[peer.value()];
  standing.sound = std::max(standing.sound, standing.vouched);
  standing.agreed = std::max(standing.agreed, standing.sound);
  const bool is_needed = progress.has_live_graphs || nearest(track, mark.number).launch > progress.launches_finished;
  if (standing.sound >= mark.number && !is_needed) {
    standing.finished = standing.sound;
    return;
  }
  lock.unlock();
  if (!channel_.health().failed()) blame(mark).report_lost(peer).IgnoreError();
}

std::pair<ChainAudit::Mark, std::vector<GroupRank>> ChainAudit::note_wait(const Marks& marks, Goal goal,
                                                                          absl::Duration waited,
                                                                          absl::Duration timeout) {
  const auto late = std::find_if(marks.begin(), marks.end(), [&](Mark mark) { return !laggards(mark, goal).empty(); });
  const Mark at_fault = late != marks.end() ? *late : marks[0];
  std::vector<GroupRank> awaited = laggards(at_fault, goal);
  // If all have made the call, it is their GPUs that have not come to it.
  if (awaited.empty()) awaited = laggards({at_fault.track, UINT64_MAX}, goal);

  std::unique_lock lock(mutex_);
  const Entry held_up = nearest(tracks_.at(at_fault.track), at_fault.number);
  std::vector<CallRecord> launch;
  for (const Mark mark : marks) {
    const Entry& entry = nearest(tracks_.at(mark.track), mark.number);
    if (entry.launch == held_up.launch) launch.push_back(entry.record);
  }
  lock.unlock();
  channel_.health().waits().note({awaited, {held_up.record.fingerprint}, waited, timeout}, std::move(launch));
  return {at_fault, std::move(awaited)};
}

void ChainAudit::note_wait(absl::Duration waited, absl::Duration timeout) {
  if (const Marks marks = oldest_unfinished(); !marks.empty()) note_wait(marks, Goal::agreed, waited, timeout);
}

absl::Status ChainAudit::report_timeout(const Marks& marks, Goal goal, absl::Duration timeout) {
  for (const Mark mark : marks) {
    if (!ask({mark}, goal)) break;
  }
  if (channel_.health().failed()) return channel_.health().status();
  const auto [at_fault, awaited] = note_wait(marks, goal, timeout, timeout);
  return blame(at_fault).report_timeout(awaited, timeout);
}

std::string ChainAudit::describe(Mark mark) {
  const std::scoped_lock lock(mutex_);
  return describe_with_group(nearest(tracks_.at(mark.track), mark.number).record, channel_.roster());
}

std::string ChainAudit::activity() {
  const uint64_t finished = progress_().launches_finished;
  const Marks marks = oldest_unfinished();
  std::unique_lock lock(mutex_);
  if (marks.empty() || nearest(tracks_.at(marks[0].track), marks[0].number).launch <= finished) return "";
  lock.unlock();
  return describe(marks[0]);
}

GroupHealth& ChainAudit::blame(Mark mark) {
  channel_.health().blame(describe(mark));
  return channel_.health();
}

std::string ChainAudit::answer(GroupRank asker, const std::string& bytes) {
  const auto question = decode<Question>(bytes);
  Answer answer{.is_retired = is_retired_};  // Read before the log, which is then complete.
  const std::scoped_lock lock(mutex_);
  const Progress progress = progress_();
  answer.has_failed = channel_.health().failed();  // Read after the progress, which an abort may have made.
  if (const auto found = tracks_.find(static_cast<int>(question.track)); found != tracks_.end()) {
    const Entry& entry = nearest(found->second, question.number);
    answer.number = entry.record.number;
    answer.fingerprint = entry.record.fingerprint;
    if (entry.pairs) answer.pair = (*entry.pairs)[asker.value()];
    answer.is_finished = entry.launch <= progress.launches_finished && !progress.has_live_graphs;
    uint64_t& vouched = found->second.peers[asker.value()].vouched;
    const bool agrees = answer.number == question.number && answer.fingerprint == question.fingerprint;
    if (agrees && (question.has_passed || answer.is_finished)) vouched = std::max(vouched, answer.number);
  }
  if (answer.number == question.number) return encode(answer);

  // This member may have made that call on CPU tensors, which are not logged here.
  for (const CallRecord& record : channel_.recorder().records()) {
    const bool is_that_call =
        track_of(record.chain(), record.peer) == question.track && record.number == question.number;
    if (is_that_call && !record.on_cuda && record.fingerprint != question.fingerprint) {
      answer = {record.number, record.fingerprint};
    }
  }
  return encode(answer);
}

}  // namespace meshcomm::internal
