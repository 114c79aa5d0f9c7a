#pragma once

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "meshcomm/backends/flat_op.h"

namespace meshcomm::internal {

namespace cuda {
struct StreamState;
}

// Which run of fingerprints, as this member sees it.
enum class Chain : uint8_t { collectives, sends, receives };

// A wait that is taking time.
struct Wait {
  absl::Span<const GroupRank> awaited;
  absl::Span<const uint64_t> held_up;  // The fingerprints of the batch's operations that cannot go on, if known.
  absl::Duration waited, timeout;      // Both count from the start of the call.
};

// What a backend learns from the layer above and reports to it. A backend knows only group ranks, so that layer words
// the errors. Each report fails the group, tells the other members, and returns the group's first cause.
class GroupMonitor {
 public:
  virtual ~GroupMonitor() = default;

  virtual absl::Status status() const = 0;    // The group's first failure.
  virtual bool has_left(GroupRank peer) = 0;  // Whether it died or left the world. Never waits.

  // A waiter calls this before each sleep, at least ten times a second, and before it reports a loss or a timeout. It
  // is how other ranks learn whom this one waits for. Once in a long wait it takes up to two seconds, to log a warning.
  virtual void note_wait(const Wait& wait) = 0;

  virtual absl::Status fail(absl::Status cause) = 0;
  // This member needs `peer`, which has left the world, or has failed in this group or dropped it.
  virtual absl::Status report_lost(GroupRank peer) = 0;
  virtual absl::Status report_disagreement(GroupRank peer, Chain chain) = 0;
  // In an uneven all_to_all, this member has `sent` elements for `peer`, which has room for `expected`.
  virtual absl::Status report_unequal_counts(GroupRank peer, int64_t sent, int64_t expected) = 0;
  virtual absl::Status report_timeout(absl::Span<const GroupRank> awaited, absl::Duration timeout) = 0;
};

struct CallContext {
  absl::Duration timeout;
  const cuda::StreamState* stream = nullptr;  // For CUDA tensors, whose GPU is then the current device.
};

// One member's end of one group of two or more. Its calls arrive already checked, one at a time. Every error comes
// from the GroupMonitor, and after one no further call is made.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // The operations are independent. Collectives run in order; sends and recvs run together, after them.
  virtual absl::Status run(absl::Span<const FlatOp> batch, const CallContext& call) = 0;

  // For a batch of sends and then recvs. Does as much of it as takes less time than handing it to another thread, and
  // returns whether that was all. If not, the next call is run() with the same batch, which also finds any error.
  virtual bool try_run(absl::Span<const FlatOp>) { return false; }

  // Ends every wait, once the monitor has the cause. Any thread may ask.
  virtual void abort() = 0;

  // Tells the peers that no further call will come. Never waits.
  virtual void retire() = 0;
  // After retire(): whether the peers have checked all that this member sent, so that finish() has nothing to report.
  virtual bool is_settled() = 0;
  // After retire(): waits until they have.
  virtual absl::Status finish(const CallContext& call) = 0;
};

}  // namespace meshcomm::internal
