#include "tests/support/gate.h"

#include <sys/mman.h>

#include "absl/time/clock.h"
#include "tests/support/checks.h"

namespace meshcomm::test {

void eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  while (!condition()) {
    EXPECT(absl::Now() < deadline);
    absl::SleepFor(absl::Milliseconds(2));
  }
}

std::shared_ptr<void> map_shared(size_t bytes) {
  void* const pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EXPECT(pages != MAP_FAILED);
  return {pages, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

}  // namespace meshcomm::test
