#include "meshcomm/core/memory_traits.h"

#include <algorithm>
#include <fstream>

namespace meshcomm::internal {
namespace {

// What helps one Zen can cost another half of its speed. Later ones are taken for Zen 5, and all of Intel's for
// Sapphire Rapids. Other makers' processors, which were never timed, get the plainest way.
MemoryTraits traits_of_processor() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_is("intel")) {
    return {.gains_from_strands = true,
            .gains_from_prefetched_turns = true,
            .gains_from_spare_lines = true,
            .gains_from_early_deals = true,
            .gains_from_wide_rows = true,
            .gains_from_straight_rows = true,
            .gains_from_demoted_payloads = true,
            .far_nanoseconds = 250};  // Twice what it takes within a socket, where streaming to a reader is slower.
  }
  if (__builtin_cpu_is("amd")) {
    const bool is_before_zen4 = !__builtin_cpu_supports("avx512f");
    const bool is_zen4 = __builtin_cpu_is("amdfam19h") && !is_before_zen4;
    const bool is_after_zen4 = !is_before_zen4 && !is_zen4;
    return {.gains_from_strands = is_before_zen4,
            .gains_from_short_loops = !is_zen4,
            .gains_from_looped_trays = is_before_zen4,
            .gains_from_prefetched_stamps = !is_after_zen4,
            .gains_from_spare_lines = true,
            .gains_from_cached_own_pieces = true,
            .gains_from_spread_arenas = true,
            .gains_from_joined_copies = !is_after_zen4,
            .gains_from_early_deals = true,
            .gains_from_dirtied_lines = is_zen4,
            .gains_from_cold_prefetches = is_after_zen4,
            .gains_from_narrow_float16 = is_zen4,
            .gains_from_halved_conversions = is_before_zen4,
            .gains_from_straight_rows = is_after_zen4,
            .gains_from_short_take_backs = is_after_zen4,
            .gains_from_parcelled_arenas = true};
  }
#endif
  return {};
}

MemoryTraits traits_of_machine() {
  MemoryTraits traits = traits_of_processor();
  // Not sysconf(), which on AMD adds up the caches of the whole socket.
  read_cache_sizes("/sys/devices/system/cpu/cpu0/cache", traits);
  return traits;
}

}  // namespace

void read_cache_sizes(const std::string& folder, MemoryTraits& traits) {
  const auto size_at = [&](const char* index, int64_t usual) {
    int64_t kib = 0;
    std::ifstream(folder + "/index" + index + "/size") >> kib;  // As in "8192K".
    return kib > 0 ? kib << 10 : usual;
  };
  constexpr int64_t kUsualReach = 32 << 20;  // A core seldom reaches more, however large the cache is in all.
  traits.nearest_cache_bytes = size_at("0", traits.nearest_cache_bytes);
  traits.own_cache_bytes = size_at("2", traits.own_cache_bytes);
  traits.usable_cache_bytes = std::min(size_at("3", kUsualReach), kUsualReach);
}

MemoryTraits memory_traits = traits_of_machine();

}  // namespace meshcomm::internal
