#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace meshcomm::internal {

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

}  // namespace meshcomm::internal
