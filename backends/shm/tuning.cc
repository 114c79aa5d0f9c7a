#include "meshcomm/backends/shm/tuning.h"

#include <unistd.h>

namespace meshcomm::internal::shm {

bool outgrows_cache(int64_t bytes) {
  // A core seldom has the use of more than this, whatever the socket reports in all.
  constexpr int64_t kUsualShare = 32 << 20;
  static const int64_t reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
  return bytes >= (reported > 0 ? std::min(reported, kUsualShare) : kUsualShare);
}

}  // namespace meshcomm::internal::shm
