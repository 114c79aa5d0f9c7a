// Refusals of calls that are made of operations on several groups, as a DTensor's are.
//
// A rank may refuse such a call before it knows which groups it would use, so it cannot add a token to their chains.
// Instead each series of calls has a count of refusals, whatever their reasons, which goes into the fingerprint of its
// later calls. Ranks that were all refused therefore still agree. A refused rank that does know its peers also sends
// them a notice and goes on. A peer that was refused too ignores it. Any other would wait in vain, and fails the group
// with the cause.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "meshcomm/collectives/process_group.h"

namespace meshcomm::internal {

// Any thread may call any method.
class RefusalLedger {
 public:
  // That of a group to which all the ranks of a series belong.
  static RefusalLedger& of(const ProcessGroup& group);

  explicit RefusalLedger(uint64_t channel) : channel_(channel) {}

  // For a call that goes ahead. Gives the count of refusals before it, or the cause if a peer has refused this one.
  absl::StatusOr<uint64_t> note_call(uint64_t series);
  // Gives the notice for tell_peers().
  std::string note_refusal(uint64_t series, const absl::Status& cause);

  // Sends `notice` to members of `group` with which `ops` would have run.
  static void tell_peers(const ProcessGroup& group, absl::Span<const Op> ops, const std::string& notice);
  // Which group's ledger a notice is for.
  static uint64_t channel_of(const std::string& notice);
  // Gives the notice's cause if this rank has gone ahead with the call that the sender refused.
  absl::Status hear(const std::string& notice);

 private:
  struct Count {
    uint64_t made = 0, refused = 0;
  };
  struct Series {
    Count own;
    Count peer;  // Just after the latest refusal that was heard of.
    absl::Status cause;

    bool has_passed_refusal() const { return own.refused < peer.refused && own.made > peer.made; }
  };

  const uint64_t channel_;
  std::mutex mutex_;
  absl::flat_hash_map<uint64_t, Series> series_;  // Guarded by mutex_.
};

}  // namespace meshcomm::internal
