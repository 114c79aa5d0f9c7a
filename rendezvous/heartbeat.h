// Heartbeats on TCP connections. They are TCP's own keep-alive probes, which the peer's kernel answers. So they tell a
// cut link or a vanished host from a process that is stopped, or starved of CPU time, and they cost no wake-up.
#pragma once

#include <chrono>

#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

inline constexpr std::chrono::milliseconds kLongestSilence(3500);

// Probes each second in which nothing has come. Connections that a listener accepts inherit this.
void start_heartbeat(const FileDescriptor& socket);

// Whether the other host has acknowledged nothing for kLongestSilence, though it was asked more than once. By itself
// the kernel gives up on an idle connection a little later, but on one with data in flight only after many minutes.
bool has_fallen_silent(const FileDescriptor& socket);

}  // namespace meshcomm::internal
