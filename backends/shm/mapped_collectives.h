#pragma once

#include <vector>

#include "meshcomm/backends/shm/collective.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/backends/shm/steps.h"

namespace meshcomm::internal::shm {

// Collectives on tensors in the members' arenas. In one step the members show each other where their buffers are.
// If those that the operation needs are all mapped, each member copies or reduces its share straight from the sources
// to the targets, and a second step tells everyone that the buffers are theirs again. What a member sends to itself
// is copied during that step.
class MappedCollectives {
 public:
  MappedCollectives(Endpoint& endpoint, Steps& steps, Mover& mover)
      : endpoint_(endpoint), steps_(steps), mover_(mover), shown_(endpoint.size()) {}

  // A member that `hides` shows no buffers. One whose own buffers settle the matter does not wait to see the
  // others', unless it `must_meet` them.
  absl::Status show_buffers(const Collective& call, bool hides, bool must_meet);
  // For an uneven all_to_all, where a member knows only its own counts: also compares them, and completes `largest`.
  absl::Status show_buffers_and_counts(Collective& call);

  // After one of those. All members get the same answer.
  bool can_run(const Collective& call) const;
  absl::Status run(const Collective& call);

 private:
  struct Buffers {
    int64_t in, out;
    Spacing out_spacing;
  };
  static bool is_reachable(Buffers buffers, OpKind kind);
  Buffers own_buffers(const FlatOp& op) const;
  const std::byte* in_of(int member, const FlatOp& op) const;
  std::byte* out_of(int member, const FlatOp& op) const;

  void work_with_peers(const Collective& call);
  // What goes from this member's input to its own output, which no peer waits for.
  void keep_own_piece(const Collective& call);
  void reduce_to_targets(const FlatOp& op, int64_t at, int64_t bytes);

  Endpoint& endpoint_;
  Steps& steps_;
  Mover& mover_;
  std::vector<Buffers> shown_;
  std::vector<const std::byte*> inputs_;
  std::vector<CopyTarget> targets_;
};

}  // namespace meshcomm::internal::shm
