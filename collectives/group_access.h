// What meshes, DTensors and checkpoints need from worlds and groups beyond the public API.
#pragma once

#include <cstdint>
#include <string>

#include "meshcomm/collectives/world.h"

namespace meshcomm::internal {

// The higher call that issues a batch.
struct Origin {
  const char* name = nullptr;  // A literal, such as "DTensor::full_tensor", for errors.
  uint64_t fingerprint = 0;    // What else the ranks must agree on, such as both layouts.
};

// The payload that has crossed the Communicator seam. A collective counts what its best algorithm must move.
struct Traffic {
  int64_t bytes_sent = 0, bytes_received = 0;
  int64_t collectives = 0, point_to_point = 0;  // Operations.
};

struct GroupAccess {
  static bool is_valid(const World& world) { return world.state_ != nullptr; }
  static bool same_world(const World& a, const World& b) { return a.state_ == b.state_; }
  static World world_of(const ProcessGroup& group);

  // World::new_group, called `name` in errors ("mesh dim \"tp\""). Members must agree on `fingerprint`.
  static absl::StatusOr<ProcessGroup> new_group(const World& world, std::vector<GlobalRank> members, std::string name,
                                                uint64_t fingerprint = 0);
  // All ranks in global order, kept for the sends and recvs between two meshes.
  static ProcessGroup transfer_group(const World& world);
  // The same on all the ranks of a world of two or more, and different for any other.
  static uint64_t identity(const World& world);
  // For each global rank, the lowest rank on its host.
  static absl::Span<const int> hosts(const World& world);

  // A batch as ProcessGroup::start takes it. The first runs it as a blocking call, and allocates nothing once warm.
  static absl::Status run(const ProcessGroup& group, absl::Span<const Op> ops, const CallOptions& options,
                          Origin origin);
  static absl::StatusOr<Work> start(const ProcessGroup& group, absl::Span<const Op> ops, const CallOptions& options,
                                    Origin origin);
  // Host work that takes its turn among the group's started calls. It is skipped if the group has failed, and its own
  // error fails the group. `task` must hold no handle to a group or world.
  static absl::StatusOr<Work> start_task(const ProcessGroup& group, std::function<absl::Status()> task);
  // Fails the group on every member, for an error that strikes one rank when the others are already committed.
  static absl::Status fail(const ProcessGroup& group, absl::Status cause);

  static Traffic traffic(const ProcessGroup& group);
  static Traffic traffic(const World& world);  // Over all its groups, dropped ones included.

  static Channel* channel(const ProcessGroup& group) { return group.channel_.get(); }
  static World wrap(std::shared_ptr<WorldState> state);
  static ProcessGroup wrap(std::shared_ptr<Channel> channel);
};

}  // namespace meshcomm::internal
