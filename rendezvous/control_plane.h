#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "meshcomm/core/file_descriptor.h"
#include "meshcomm/core/rank.h"
#include "meshcomm/rendezvous/member.h"

namespace meshcomm::internal {

// One rank's end of a world's control links: a thread, and a link made on demand to each peer that it needs.
// No rank is special, and any may leave first. Any thread may call any method. Whatever one rank sends to another
// arrives in order, and before the news that the sender has gone.
//
// Nothing above 256 MiB travels: receive() and ask() give ResourceExhausted in its place, and such a notice is dropped.
class ControlPlane {
 public:
  struct Message {
    std::string payload;
    FileDescriptor descriptor;
  };

  // They run on the control thread, so they must not wait. They may call the methods here that do not.
  struct Handlers {
    std::function<void(GlobalRank from, const std::string& notice)> on_notice;
    std::function<std::string(GlobalRank from, const std::string& question)> on_question;
    std::function<void(GlobalRank peer)> on_departure;  // peer_status(peer) has stopped being OK.
  };

  virtual ~ControlPlane() = default;  // Leaves, if leave() was not called.

  virtual GlobalRank rank() const = 0;
  virtual absl::Span<const Member> members() const = 0;  // Indexed by global rank.
  std::string describe(GlobalRank rank) const { return describe_member(rank.value(), members()[rank.value()]); }

  // Called once, before anything below. What peers sent earlier is kept until then.
  virtual void start(Handlers handlers) = 0;

  // Queues a message for another rank and returns. A descriptor can go only to a rank on this host.
  virtual void send(GlobalRank to, const std::string& topic, Message message) = 0;
  // The oldest message from `from` under `topic`. Failing that: peer_status(from) once that is not OK, the first
  // error of `interrupted`, which is called with no lock held before each sleep, or DeadlineExceeded.
  virtual absl::StatusOr<Message> receive(GlobalRank from, const std::string& topic, absl::Time deadline,
                                          absl::FunctionRef<absl::Status()> interrupted) = 0;
  // Makes every receive() call its `interrupted` again.
  virtual void interrupt() = 0;

  // Queues a notice for the peer's on_notice, and returns.
  virtual void notify(GlobalRank to, std::string notice) = 0;
  // What the on_question of each peer returns, all asked at once; or its peer_status, or DeadlineExceeded.
  virtual std::vector<absl::StatusOr<std::string>> ask(absl::Span<const GlobalRank> peers, const std::string& question,
                                                       absl::Time deadline) = 0;

  // OK while the peer is in the world. After that Unavailable, naming it, and saying whether it died or left and with
  // what cause. Starts a link if there is none, and never waits.
  virtual absl::Status peer_status(GlobalRank peer) = 0;

  // Tells `meshcomm run` that this rank is failing. Called before the peers are told, it keeps the blame from a peer
  // that exits sooner.
  virtual void note_failure() = 0;

  // Delivers what is queued, within a short limit, tells the linked peers that this rank has left and why, and stops
  // the thread. No handler runs after it. Later waits give FailedPrecondition. Each of those peers first gets
  // `last_notice`, unless it is empty.
  virtual void leave(const absl::Status& cause, const std::string& last_notice) = 0;
  void leave(const absl::Status& cause) { leave(cause, ""); }
};

}  // namespace meshcomm::internal
