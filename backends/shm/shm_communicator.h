// The backend for CPU tensors within one host.
#pragma once

#include <memory>
#include <vector>

#include "meshcomm/backends/communicator.h"
#include "meshcomm/backends/shm/arena.h"
#include "meshcomm/backends/shm/shared_memory.h"

namespace meshcomm::internal::shm {

// One member makes a group's segment and hands it to the others.
absl::StatusOr<FileDescriptor> create_segment(int members);

struct Membership {
  GroupRank rank;
  std::shared_ptr<SharedMemory> segment;
  std::shared_ptr<Arena> own_arena;
  std::vector<std::shared_ptr<SharedMemory>> arenas;  // Of each member, in group order.
  bool crowded = false;                               // The host has more ranks than cores, so spinning is waste.
};

// `monitor` outlives the result.
std::unique_ptr<Communicator> make_communicator(Membership membership, GroupMonitor& monitor);

// One member's part in all the collectives of a communicator that make_communicator() made.
struct Cost {
  uint64_t steps;
  int64_t bytes_read;        // By its copies and reductions.
  int64_t bytes_streamed;    // By its copies.
  int64_t bytes_prefetched;  // Of its own slots.
  int64_t bytes_dirtied;     // Of its peers' slots and enclosures.
  int64_t bytes_read_cold;   // Prefetched as such, by its reductions and its filling of slots.
  int64_t bytes_demoted;     // Of its own slots, trays and enclosures.
};
Cost cost_so_far(const Communicator& communicator);

}  // namespace meshcomm::internal::shm
