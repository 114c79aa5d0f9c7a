#include "meshcomm/tools/core_binding.h"

#include <algorithm>
#include <fstream>
#include <map>

#include "absl/strings/numbers.h"

namespace meshcomm::internal {
namespace {

// A CPU of which the kernel says nothing is a core of its own on node 0.
int numa_node_of(const std::filesystem::path& cpu_folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(cpu_folder, ignored)) {
    const std::string name = entry.path().filename();
    if (int node = 0; name.starts_with("node") && absl::SimpleAtoi(name.substr(4), &node)) return node;
  }
  return 0;
}

// The allowed cores of each NUMA node that has any.
std::vector<std::vector<Cpus>> cores_by_node(const Cpus& allowed, const std::filesystem::path& topology) {
  std::map<int, std::map<int, Cpus>> found;
  for (const int cpu : allowed) {
    const std::filesystem::path folder = topology / ("cpu" + std::to_string(cpu));
    int first_thread = cpu;
    std::ifstream(folder / "topology/thread_siblings_list") >> first_thread;
    found[numa_node_of(folder)][first_thread].push_back(cpu);
  }
  std::vector<std::vector<Cpus>> nodes;
  for (const auto& node : found) {
    nodes.emplace_back();
    for (const auto& core : node.second) nodes.back().push_back(core.second);
  }
  return nodes;
}

// Share `index` of `count` even ones, and at least one unit.
Cpus share_of(const std::vector<Cpus>& units, size_t index, size_t count) {
  const size_t first = index * units.size() / count;
  const size_t end = std::max(first + 1, (index + 1) * units.size() / count);
  Cpus cpus;
  for (size_t unit = first; unit < end; ++unit) cpus.insert(cpus.end(), units[unit].begin(), units[unit].end());
  std::sort(cpus.begin(), cpus.end());
  return cpus;
}

// One for each node, and each further one where it leaves the ranks most cores.
std::vector<size_t> ranks_by_node(const std::vector<std::vector<Cpus>>& nodes, size_t ranks) {
  std::vector<size_t> counts(nodes.size(), 1);
  for (size_t placed = nodes.size(); placed < ranks; ++placed) {
    size_t best = 0;
    for (size_t node = 1; node < nodes.size(); ++node) {
      if (nodes[node].size() * (counts[best] + 1) > nodes[best].size() * (counts[node] + 1)) best = node;
    }
    ++counts[best];
  }
  return counts;
}

}  // namespace

std::vector<Cpus> deal_cores(const Cpus& allowed, int ranks, const std::filesystem::path& topology) {
  const std::vector<std::vector<Cpus>> nodes = cores_by_node(allowed, topology);
  std::vector<Cpus> shares;
  if (ranks < std::ssize(nodes)) {
    std::vector<Cpus> whole_nodes;
    whole_nodes.reserve(nodes.size());
    for (const std::vector<Cpus>& cores : nodes) whole_nodes.push_back(share_of(cores, 0, 1));
    for (int rank = 0; rank < ranks; ++rank) shares.push_back(share_of(whole_nodes, rank, ranks));
    return shares;
  }
  const std::vector<size_t> counts = ranks_by_node(nodes, ranks);
  for (size_t node = 0; node < nodes.size(); ++node) {
    for (size_t index = 0; index < counts[node]; ++index) shares.push_back(share_of(nodes[node], index, counts[node]));
  }
  return shares;
}

}  // namespace meshcomm::internal
