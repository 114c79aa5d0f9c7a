// Which CPUs each rank gets under `meshcomm run --bind-to-cores`.
#pragma once

#include <filesystem>
#include <vector>

namespace meshcomm::internal {

using Cpus = std::vector<int>;

// Deals out `allowed` in whole cores, hardware threads together. NUMA nodes get ranks in proportion to their cores,
// in order, and a rank spans several only when there are more nodes than ranks. Ranks share a core only when they
// outnumber the cores. `topology` is the kernel's folder of CPUs.
std::vector<Cpus> deal_cores(const Cpus& allowed, int ranks,
                             const std::filesystem::path& topology = "/sys/devices/system/cpu");

}  // namespace meshcomm::internal
