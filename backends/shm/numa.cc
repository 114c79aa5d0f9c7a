#include "meshcomm/backends/shm/numa.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bitset>

#include "absl/strings/str_cat.h"

namespace meshcomm::internal::shm {

void place_on_own_node(const SharedMemory& memory) {
  unsigned node = 0;
  cpu_set_t cores;
  std::bitset<1024> nodes;
  if (getcpu(nullptr, &node) != 0 || node >= nodes.size() || sched_getaffinity(0, sizeof(cores), &cores) != 0) return;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &cores)) continue;
    if (access(absl::StrCat("/sys/devices/system/node/node", node, "/cpu", core).c_str(), F_OK) != 0) return;
  }
  nodes.set(node);
  // A container may forbid it, which costs only speed. The kernel counts one bit fewer than it is told.
  syscall(SYS_mbind, memory.data(), memory.bytes(), MPOL_PREFERRED, &nodes, nodes.size() + 1, 0);
}

}  // namespace meshcomm::internal::shm
