#include "meshcomm/core/settings.h"

#include <cstdlib>

#include "tests/support/catch.h"
#include "tests/support/checks.h"

namespace meshcomm::internal {
namespace {

absl::StatusOr<Settings> with_variable(const char* name, const char* value) {
  setenv(name, value, 1);
  absl::StatusOr<Settings> settings = Settings::from_env();
  unsetenv(name);
  return settings;
}

TEST_CASE("a timeout is read however it is typed") {
  for (const char* text : {"120", " 120\r\n", "120s", "2m", "2 M", "2min", "120 sec", "1m60s", "120.0", "120000ms"}) {
    CAPTURE(text);
    CHECK(VALUE(with_variable("MESHCOMM_TIMEOUT", text)).timeout == absl::Minutes(2));
  }
  CHECK(VALUE(with_variable("MESHCOMM_TIMEOUT", " ")).timeout == absl::Minutes(10));
}

TEST_CASE("a keyword is read in any case") {
  CHECK(VALUE(with_variable("MESHCOMM_DEVICE", " CPU ")).device == DeviceKind::cpu);
  CHECK(VALUE(with_variable("MESHCOMM_LOG", "Debug")).log.level == LogLevel::debug);
}

TEST_CASE("a bad setting names its variable") {
  for (const char* text : {"soon", "0", "-3s", "1,5"}) {
    EXPECT_ERROR(with_variable("MESHCOMM_TIMEOUT", text), kInvalidArgument, "MESHCOMM_TIMEOUT", text);
  }
  EXPECT_ERROR(with_variable("MESHCOMM_DEVICE", "tpu"), kInvalidArgument, "MESHCOMM_DEVICE", "cpu, cuda");
  EXPECT_ERROR(with_variable("MESHCOMM_LOG", "loud"), kInvalidArgument, "MESHCOMM_LOG", "loud");
}

}  // namespace
}  // namespace meshcomm::internal
