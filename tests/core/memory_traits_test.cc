#include "meshcomm/core/memory_traits.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "tests/support/catch.h"

namespace meshcomm::internal {
namespace {

// The kernel lists a core's data cache, its instruction cache, and then the further levels.
MemoryTraits traits_when_kernel_says(const std::vector<std::string>& sizes) {
  std::string folder = std::filesystem::temp_directory_path() / "meshcomm-caches-XXXXXX";
  REQUIRE(mkdtemp(folder.data()) != nullptr);
  const absl::Cleanup remove = [&] { std::filesystem::remove_all(folder); };
  for (size_t index = 0; index < sizes.size(); ++index) {
    const std::string cache = folder + "/index" + std::to_string(index);
    std::filesystem::create_directory(cache);
    REQUIRE((std::ofstream(cache + "/size") << sizes[index]).good());
  }
  MemoryTraits traits{};
  read_cache_sizes(folder, traits);
  return traits;
}

TEST_CASE("each level of cache has the size that the kernel gives") {
  const MemoryTraits traits = traits_when_kernel_says({"48K\n", "64K\n", "1280K\n", "8192K\n"});
  CHECK(traits.nearest_cache_bytes == 48 << 10);
  CHECK(traits.own_cache_bytes == 1280 << 10);
  CHECK(traits.usable_cache_bytes == 8 << 20);
}

TEST_CASE("a core counts on no more than 32 MiB of the cache that it shares") {
  CHECK(traits_when_kernel_says({"48K\n", "32K\n", "2048K\n", "107520K\n"}).usable_cache_bytes == 32 << 20);
}

TEST_CASE("caches of unknown size count as 32 KiB, 1 MiB and 32 MiB") {
  const MemoryTraits traits = traits_when_kernel_says(std::vector<std::string>(GENERATE(0, 4)));
  CHECK(traits.nearest_cache_bytes == 32 << 10);
  CHECK(traits.own_cache_bytes == 1 << 20);
  CHECK(traits.usable_cache_bytes == 32 << 20);
}

}  // namespace
}  // namespace meshcomm::internal
