// What the hardware allows between the first two cores that this process may use. Prints a name and a value a line.
#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#include "bench/timing.h"
#include "meshcomm/core/bulk_copy.h"

namespace {

constexpr int64_t kCopiedBytes = 64 << 20;

std::vector<int> usable_cores() {
  cpu_set_t set;
  sched_getaffinity(0, sizeof(set), &set);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

// The median time of `work(index)` on all of `cores` at once.
double seconds_on(const std::vector<int>& cores, const std::function<void(int)>& work) {
  constexpr int kRounds = 9;
  std::vector<double> times;
  std::atomic<size_t> arrivals = 0;
  const auto take_part = [&](int index) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cores[index], &set);
    sched_setaffinity(0, sizeof(set), &set);
    size_t expected = 0;
    const auto meet = [&] {
      expected += cores.size();
      for (++arrivals; arrivals < expected;) {
      }
      return std::chrono::steady_clock::now();
    };
    for (int round = 0; round < kRounds; ++round) {
      const auto began = meet();
      work(index);
      const std::chrono::duration<double> taken = meet() - began;
      if (index == 0) times.push_back(taken.count());
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(cores.size());
    for (int index = 0; index < std::ssize(cores); ++index) threads.emplace_back(take_part, index);
  }
  return meshcomm::bench::median(times);
}

double round_trip_seconds(const std::vector<int>& pair) {
  constexpr int kTrips = 10'000;
  struct alignas(128) {
    std::atomic<int> turn = 0;
  } line;
  const auto bounce = [&](int index) {
    for (int trip = 0; trip < kTrips; ++trip) {
      while (line.turn.load(std::memory_order_acquire) != index) {
      }
      line.turn.store(1 - index, std::memory_order_release);
    }
  };
  return seconds_on(pair, bounce) / kTrips;
}

double copy_gbps(const std::vector<int>& cores, bool streaming) {
  const std::vector<std::byte> from(kCopiedBytes, std::byte{1});
  std::vector<std::byte> to(kCopiedBytes);
  const int64_t share = kCopiedBytes / std::ssize(cores);
  const auto copy = [&](int index) {
    if (streaming) return meshcomm::internal::stream_bytes(&to[index * share], &from[index * share], share);
    std::memcpy(&to[index * share], &from[index * share], share);
  };
  return kCopiedBytes / seconds_on(cores, copy) / 1e9;
}

}  // namespace

int main() {
  std::vector<int> pair = usable_cores();
  if (pair.size() < 2) {
    std::fputs("machine_limits: this needs two cores.\n", stderr);
    return 1;
  }
  pair.resize(2);
  std::printf("round_trip_us %.3f\n", round_trip_seconds(pair) * 1e6);
  std::printf("memcpy_gbps %.1f\n", copy_gbps({pair[0]}, false));
  std::printf("streaming_gbps %.1f\n", copy_gbps({pair[0]}, true));
  std::printf("streaming_on_two_cores_gbps %.1f\n", copy_gbps(pair, true));
}
