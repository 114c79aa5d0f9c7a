#pragma once

#include <sched.h>

#include <vector>

namespace meshcomm::internal {

// One cpu_set_t holds 1,024 CPUs, and the kernel refuses it on a machine that could have more.
using CpuMask = cpu_set_t[8];
inline constexpr size_t kMostCpus = sizeof(CpuMask) * 8;

// Those on which the calling thread may run.
inline std::vector<int> allowed_cpus() {
  CpuMask mask = {};
  sched_getaffinity(0, sizeof(mask), mask);
  std::vector<int> cpus;
  for (size_t cpu = 0; cpu < kMostCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask)) cpus.push_back(cpu);
  }
  return cpus;
}

// False, with errno, if the kernel refuses.
inline bool allow_cpus(const std::vector<int>& cpus) {
  CpuMask mask = {};
  for (const size_t cpu : cpus) CPU_SET_S(cpu, sizeof(mask), mask);
  return sched_setaffinity(0, sizeof(mask), mask) == 0;
}

}  // namespace meshcomm::internal
