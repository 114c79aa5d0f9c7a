#include "meshcomm/core/memory_traits.h"

#include <sys/mman.h>

#include <fstream>
#include <string>

#include "meshcomm/core/file_descriptor.h"
#include "tests/support/catch.h"

namespace meshcomm::internal {
namespace {

int64_t reach_when_kernel_says(const char* size) {
  const FileDescriptor file(memfd_create("cache size", MFD_CLOEXEC));
  const std::string path = "/proc/self/fd/" + std::to_string(file.get());
  REQUIRE((std::ofstream(path) << size).good());
  return cache_reach(path.c_str());
}

TEST_CASE("a core counts on the cache that it shares, up to 32 MiB") {
  CHECK(reach_when_kernel_says("8192K\n") == 8 << 20);
  CHECK(reach_when_kernel_says("107520K\n") == 32 << 20);
}

TEST_CASE("a cache of unknown size counts as 32 MiB") {
  CHECK(reach_when_kernel_says("") == 32 << 20);
  CHECK(cache_reach("/no/such/file") == 32 << 20);
}

}  // namespace
}  // namespace meshcomm::internal
