#pragma once

#include <cstdint>

namespace meshcomm::test {

// How often this thread has called operator new.
int64_t allocation_count();

}  // namespace meshcomm::test
