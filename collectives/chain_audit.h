// Compares fingerprints with the other members over the control links, for a backend that cannot carry them.
//
// Each member logs its calls. To confirm call k of a chain, it asks the peers concerned, who answer at once with their
// own call k, or with their latest if they have not come so far. Fingerprints are chained, so agreement on one call is
// agreement on all before it. A question carries the asker's fingerprint, which is all that a slower peer needs if the
// asker has gone by the time that it wants to know. An answer also says whether the peer's GPU has finished the call:
// until then the peer may need this member's communicator, so nobody closes sooner.
//
// Agreement does not make data good: an aborted kernel skips its copies but lets its peers' kernels end. A group fails
// before it is aborted, so a call is sound once each peer has finished it, or has not failed when this GPU is past it.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "meshcomm/collectives/batch.h"
#include "meshcomm/collectives/group_health.h"

namespace meshcomm::internal {

class Channel;

// Any thread may call any method. Whatever it finds wrong is reported to the group's health.
class ChainAudit {
 public:
  struct Mark {
    int track;  // A chain, with its peer.
    uint64_t number;
  };
  using Marks = absl::InlinedVector<Mark, 2>;
  // Each implies those before it. Ask for `sound` only when this GPU has passed the calls.
  enum class Goal { agreed, sound, finished };
  // How far this member's GPU has come.
  struct Progress {
    uint64_t launches_finished;
    bool has_live_graphs;
  };

  ChainAudit(Channel& channel, std::function<Progress()> progress);

  // Logs a batch that is done once `launch` launches are, and adds its calls to `marks`.
  void note(const Batch& batch, uint64_t launch, Marks& marks);
  Marks latest();

  // Whether the peers are known to have reached `goal` for these calls. Never waits.
  bool is_confirmed(const Marks& marks, Goal goal);
  // The same, after one round of questions.
  bool ask(const Marks& marks, Goal goal);
  absl::Status confirm(const Marks& marks, Goal goal, absl::Duration timeout);

  // One round about the oldest unfinished calls. Unless `thorough`, a collective is put only to the next member.
  void patrol(bool thorough);
  // Tells the group's health whom the oldest unfinished launch is waiting for.
  void note_wait(absl::Duration waited, absl::Duration timeout);
  // Notes a wait for `marks`, and returns the one at fault with the peers that it waits for.
  std::pair<Mark, std::vector<GroupRank>> note_wait(const Marks& marks, Goal goal, absl::Duration waited,
                                                    absl::Duration timeout);
  absl::Status report_timeout(const Marks& marks, Goal goal, absl::Duration timeout);
  Marks oldest_unfinished();
  std::string activity();  // The oldest unfinished call, which may not be launched yet; empty if there is none.

  void retire() { is_retired_ = true; }  // No further call will come.
  std::string answer(GroupRank asker, const std::string& bytes);

 private:
  // In an uneven all_to_all each pair has counts of its own, which no fingerprint can cover.
  struct PairCounts {
    uint64_t hash = 0;  // Of all such calls so far.
    int64_t sent = 0, expected = 0;
  };
  struct Entry {
    CallRecord record;
    uint64_t launch;
    std::shared_ptr<const std::vector<PairCounts>> pairs;  // By member; null before the first such call.
  };
  // The last call for which a peer has reached each goal; and that its own questions agreed on, once its GPU or this
  // one had passed it.
  struct Standing {
    uint64_t agreed = 0, sound = 0, finished = 0, vouched = 0;
  };
  struct Track {
    std::deque<Entry> log;
    std::map<int, Standing> peers;
  };
  struct Question;
  struct Answer;

  static const Entry& nearest(const Track& track, uint64_t number);
  std::vector<GroupRank> laggards(Mark mark, Goal goal);
  void put_question(Mark mark, Goal goal, absl::Span<const GroupRank> peers);
  void weigh_answer(Mark mark, Goal goal, GroupRank peer, const Answer& answer);
  void weigh_absence(Mark mark, GroupRank peer);
  std::string describe(Mark mark);  // As GroupHealth::current_call does.
  GroupHealth& blame(Mark mark);

  Channel& channel_;
  const std::function<Progress()> progress_;
  std::atomic<bool> is_retired_ = false;

  std::mutex mutex_;             // Never held while asking or reporting.
  std::map<int, Track> tracks_;  // Guarded by mutex_. None has an empty log.
};

}  // namespace meshcomm::internal
