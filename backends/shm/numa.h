#pragma once

#include "meshcomm/backends/shm/shared_memory.h"

namespace meshcomm::internal::shm {

// If this thread may run on one NUMA node only, has `memory` take its pages there, whichever process touches them
// first.
void place_on_own_node(const SharedMemory& memory);

}  // namespace meshcomm::internal::shm
