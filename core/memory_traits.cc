#include "meshcomm/core/memory_traits.h"

#include <algorithm>
#include <fstream>

namespace meshcomm::internal {
namespace {

// What helps one Zen can cost another half of its speed. Later ones are taken for Zen 5, and all of Intel's for
// Sapphire Rapids. Other makers' processors, which were never timed, get the plainest way.
MemoryTraits traits_of_processor() {
  // Not sysconf(), which on AMD adds up the caches of the whole socket.
  const int64_t reach = cache_reach("/sys/devices/system/cpu/cpu0/cache/index3/size");
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_is("intel")) {
    return {.usable_cache_bytes = reach,
            .gains_from_strands = true,
            .gains_from_prefetched_turns = true,
            .gains_from_spare_lines = true,
            .gains_from_early_deals = true,
            .gains_from_wide_rows = true,
            .gains_from_demoted_payloads = true,
            .far_nanoseconds = 250};  // Twice what it takes within a socket, where streaming to a reader is slower.
  }
  if (__builtin_cpu_is("amd")) {
    const bool is_before_zen4 = !__builtin_cpu_supports("avx512f");
    const bool is_zen4 = __builtin_cpu_is("amdfam19h") && !is_before_zen4;
    const bool is_after_zen4 = !is_before_zen4 && !is_zen4;
    return {.usable_cache_bytes = reach,
            .gains_from_strands = is_before_zen4,
            .gains_from_prefetched_stamps = !is_after_zen4,
            .gains_from_spare_lines = true,
            .gains_from_cached_own_pieces = !is_after_zen4,
            .gains_from_spread_arenas = true,
            .gains_from_joined_copies = !is_after_zen4,
            .gains_from_early_deals = !is_after_zen4,
            .gains_from_dirtied_lines = is_zen4,
            .gains_from_cold_prefetches = is_after_zen4,
            .gains_from_narrow_float16 = is_zen4,
            .gains_from_halved_conversions = is_before_zen4};
  }
#endif
  return {.usable_cache_bytes = reach};
}

}  // namespace

int64_t cache_reach(const char* size_file) {
  constexpr int64_t kUsualReachKib = 32 << 10;  // A core seldom reaches more, however large the cache is in all.
  int64_t kib = 0;
  std::ifstream(size_file) >> kib;
  return (kib > 0 ? std::min(kib, kUsualReachKib) : kUsualReachKib) << 10;
}

MemoryTraits memory_traits = traits_of_processor();

}  // namespace meshcomm::internal
