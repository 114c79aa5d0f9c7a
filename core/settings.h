#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "meshcomm/core/log.h"

namespace meshcomm::internal {

enum class DeviceKind { cpu, cuda };

// The MESHCOMM_ variables. Case and surrounding spaces do not matter in a keyword, and an empty value is unset.
struct Settings {
  // MESHCOMM_DEVICE: cpu or cuda. Unset: a GPU if the machine has one.
  std::optional<DeviceKind> device;
  // MESHCOMM_TIMEOUT: "30s", "10m", or a bare number of seconds.
  absl::Duration timeout = absl::Minutes(10);
  // MESHCOMM_CHECK: default, or strict to compare a call on CUDA tensors with the peers' before it is launched.
  bool strict_checks = false;
  // MESHCOMM_LOG: debug, info, warning, error or off.
  LogSettings log;
  // MESHCOMM_TRACE: the directory in which each rank writes its last calls. Unset: it writes none.
  std::string trace_directory;
  // MESHCOMM_HOST_ID: ranks with different values count as different hosts.
  std::string host_id;
  // MESHCOMM_TOKEN: only peers that have the same value may join.
  std::string token;
  // MESHCOMM_SOCKET_IFNAME: network interfaces, by name, of which the first that a host has links it to the others.
  // Unset: the one that routes to the rendezvous.
  std::string interfaces;

  // A bad value is an error that names the variable.
  static absl::StatusOr<Settings> from_env();
};

// MESHCOMM_NCCL_LIBRARY: the file to load in place of libnccl.so.2. A process loads one, whatever its worlds.
std::optional<std::string> nccl_library_setting();

// The variable without its surrounding spaces; nothing if that leaves it empty.
std::optional<std::string> read_variable(const char* name);

}  // namespace meshcomm::internal
