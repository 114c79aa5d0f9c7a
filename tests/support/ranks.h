// Worlds of real processes for tests.
#pragma once

#include <cstdlib>
#include <functional>
#include <vector>

#include "meshcomm/collectives/world.h"
#include "tests/support/checks.h"
#include "tests/support/processes.h"

namespace meshcomm::test {

struct Job {
  int size = 2;
  WorldOptions options = {.timeout = absl::Seconds(60)};
  std::function<void(int rank)> before_joining = {};
};

// scripts/gpu-check asks for the machine's GPUs in place of the simulator's.
inline bool uses_real_gpus() { return std::getenv("MESHCOMM_TEST_REAL_GPUS") != nullptr; }

// Calls `body` on every rank, then drops the world.
std::vector<Outcome> run_ranks(const Job& job, const std::function<void(const World&)>& body);

// Calls `body` on every rank, then closes the world, and fails the test case if any of that fails.
// scripts/gpu-check sets MESHCOMM_TEST_MAX_RANKS, above which a job is left out.
void on_ranks(const Job& job, const std::function<void(const World&)>& body);
inline void on_ranks(int size, const std::function<void(const World&)>& body) { on_ranks(Job{size}, body); }

// Like on_ranks, with the ranks as threads of one forked process, where ThreadSanitizer sees them all. With
// MESHCOMM_TEST_THREADS set, on_ranks does this for every job that has no `before_joining`.
void on_threads(const Job& job, const std::function<void(const World&)>& body);
// Calls `body` on `size` threads of this process, each with a new world that is made with `options`.
void run_threads(int size, const WorldOptions& options, const std::function<void(const World&)>& body);

std::vector<GlobalRank> global_ranks(const std::vector<int>& values);

}  // namespace meshcomm::test
