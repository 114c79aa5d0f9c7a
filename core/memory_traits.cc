#include "meshcomm/core/memory_traits.h"

#include <unistd.h>

#include <algorithm>

namespace meshcomm::internal {
namespace {

bool is_amd_before_zen4() {
#ifdef __x86_64__
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

// Older Zens gain from strands, from prefetching stamps, and from streaming once half of the cache is full. Such tricks
// cost Zen 5 up to half of its speed. Processors that were never timed get the plainer way.
MemoryTraits traits_of_processor() {
  // A core seldom reaches more, whatever the socket reports in all.
  constexpr int64_t kUsualReach = 32 << 20;
  const int64_t reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
  const int64_t reach = reported > 0 ? std::min(reported, kUsualReach) : kUsualReach;
  return is_amd_before_zen4() ? MemoryTraits{reach / 2, true, true} : MemoryTraits{reach, false, false};
}

}  // namespace

MemoryTraits memory_traits = traits_of_processor();

}  // namespace meshcomm::internal
