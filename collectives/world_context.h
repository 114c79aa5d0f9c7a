#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "meshcomm/backends/shm/arena.h"
#include "meshcomm/collectives/first_cause.h"
#include "meshcomm/collectives/post_office.h"
#include "meshcomm/core/device.h"
#include "meshcomm/core/forks.h"
#include "meshcomm/core/local_ops.h"
#include "meshcomm/core/settings.h"
#include "meshcomm/rendezvous/control_plane.h"

namespace meshcomm::internal {

class TraceWriter;

// What all the groups of one world share. But for the last three fields, it is fixed once the world is made.
struct WorldContext {
  Settings settings;
  absl::Duration timeout;
  Log log;
  std::unique_ptr<ControlPlane> control;
  Device device = Device::cpu();
  ForkCheck fork = {};

  std::vector<int> hosts = {};               // For each global rank, the lowest rank on its host.
  std::vector<GlobalRank> local_ranks = {};  // Those on this host.
  int local_rank = 0;
  bool crowded = false;  // They outnumber the cores that they may use.

  std::unique_ptr<PostOffice> post_office = std::make_unique<PostOffice>(*control);

  // Absent for a rank that is alone on its host.
  std::shared_ptr<shm::Arena> arena = {};
  std::vector<std::shared_ptr<shm::SharedMemory>> arenas = {};  // By global rank; null for other hosts.

  std::shared_ptr<TraceWriter> trace = {};  // With MESHCOMM_TRACE.
  bool marks_for_nsight = false;

  FirstCause first_cause = {};                 // Of any of its groups. Peers are told it when this rank leaves.
  std::atomic<bool> was_shown_a_loss = false;  // A call has told the program that a rank died or left.
  std::atomic<bool> closed = false;

  // CPU memory that the other ranks on this host can reach.
  absl::StatusOr<std::shared_ptr<void>> allocate_shared(int64_t bytes) const {
    return arena && !fork.in_child() ? arena->allocate(bytes) : allocate(bytes, Device::cpu());
  }
};

}  // namespace meshcomm::internal
