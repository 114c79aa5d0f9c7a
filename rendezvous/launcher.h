// All that a rank knows about launchers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace meshcomm::internal {

inline constexpr int kMaxWorldSize = 65536;

// Whether a rank is in its world, or has failed, left or died.
enum class Standing { in, out };

// A rank's line to `meshcomm run`. The order of exits does not show which rank failed first, because the first may
// be the slowest to exit. So ranks report, by datagram, before anyone can react to what they report.
class LauncherLine {
 public:
  static constexpr char kVariable[] = "MESHCOMM_RUN_SOCKET";  // The name of the launcher's abstract socket.
  struct Report {
    Standing standing;
    int rank;
    int64_t time;  // By now(), which orders the reports of different nodes.
  };
  static int64_t now();  // Nanoseconds of the wall clock.

  LauncherLine() = default;  // To nobody.
  LauncherLine(std::string socket_name, std::string token)
      : socket_name_(std::move(socket_name)), token_(std::move(token)) {}

  // Gives up soon, and silently, if the launcher does not take it.
  void tell(Standing standing, int rank) const;
  // For the launcher: what tell() sent, or nothing if `datagram` is anything else.
  std::optional<Report> parse(std::string_view datagram) const;

 private:
  std::string socket_name_;
  std::string token_;
};

// This process's place in a job.
struct Launch {
  int rank = 0;
  int size = 1;
  std::string host;  // Where rank 0 listens. Not needed in a world of one.
  int port = 0;
  bool one_host = false;  // The launcher says that all ranks are on this host.
  LauncherLine line;
};

// From the variables of the innermost launcher; a world of one if there is none. An error names the variables.
absl::StatusOr<Launch> launch_from_env(const std::string& token);

}  // namespace meshcomm::internal
