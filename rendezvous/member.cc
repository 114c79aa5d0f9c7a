#include "meshcomm/rendezvous/member.h"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/rendezvous/cpu_mask.h"

namespace meshcomm::internal {
namespace {

uint64_t namespace_id(const char* path) {
  struct stat status = {};
  stat(path, &status);
  return status.st_ino;
}

}  // namespace

std::string network_id() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return absl::StrCat(boot_id, "/", namespace_id("/proc/thread-self/ns/net"));
}

uint64_t pid_namespace_id() { return namespace_id("/proc/self/ns/pid"); }

Member describe_this_process(const std::string& host_id_setting) {
  utsname system = {};
  uname(&system);
  const uint64_t host_id = hash_text(absl::StrCat(network_id(), "/", pid_namespace_id(), "/", host_id_setting));
  return {.host_name = system.nodename,
          .host_id = absl::StrCat(absl::Hex(host_id)),
          .cores = allowed_cpus(),
          .process_id = getpid(),
          .user_id = geteuid()};
}

}  // namespace meshcomm::internal
