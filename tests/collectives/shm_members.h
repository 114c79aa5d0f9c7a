#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "meshcomm/backends/shm/shm_communicator.h"
#include "tests/support/checks.h"

namespace meshcomm::internal::shm {

// A group of the shared-memory backend with no world around it. Its members are threads, so that a test sees them all.
struct ThreadMembers {
  ThreadMembers(int members, int64_t arena_bytes)
      : segment(VALUE(SharedMemory::map(VALUE(create_segment(members))))), arenas(members) {
    for (auto& arena : arenas) arena = VALUE(SharedMemory::map(VALUE(SharedMemory::create("test", arena_bytes))));
  }

  std::unique_ptr<Communicator> member(int rank, GroupMonitor& monitor, bool crowded) const {
    return make_communicator({GroupRank(rank), segment, std::make_shared<Arena>(arenas[rank]), arenas, crowded},
                             monitor);
  }

  // Each member's cost of the calls that `make_calls(rank, its arena, run)` gives to `run`.
  template <class MakeCalls>
  std::vector<Cost> run(GroupMonitor& monitor, bool crowded, MakeCalls make_calls) const {
    std::vector<absl::Status> results(arenas.size());
    std::vector<Cost> costs(arenas.size());
    const auto take_part = [&](int rank) {
      const auto communicator = member(rank, monitor, crowded);
      make_calls(rank, arenas[rank]->data(), [&](FlatOp op) {
        op.fingerprint = uint64_t{1} << 32;
        results[rank].Update(communicator->run({&op, 1}, {absl::Seconds(100)}));
      });
      costs[rank] = cost_so_far(*communicator);
    };
    {
      std::vector<std::jthread> threads;
      threads.reserve(arenas.size());
      for (int rank = 0; rank < std::ssize(arenas); ++rank) threads.emplace_back(take_part, rank);
    }
    for (const absl::Status& result : results) EXPECT_OK(result);
    return costs;
  }

  std::shared_ptr<SharedMemory> segment;
  std::vector<std::shared_ptr<SharedMemory>> arenas;
};

}  // namespace meshcomm::internal::shm
