#include "meshcomm/rendezvous/launcher_line.h"

#include <chrono>

#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {

// Not absl::Now(), which each process estimates for itself.
int64_t LauncherLine::now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void LauncherLine::tell(Standing standing, int rank) const {
  if (socket_name_.empty()) return;
  const Endpoint launcher = Endpoint::abstract(socket_name_);
  const FileDescriptor socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const timeval patience = absl::ToTimeval(absl::Milliseconds(200));
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  const std::string report =
      Encoder().text(token_).number(static_cast<int>(standing)).number(rank).number(now()).take();
  sendto(socket.get(), report.data(), report.size(), MSG_NOSIGNAL, launcher.data(), launcher.size());
}

std::optional<LauncherLine::Report> LauncherLine::parse(std::string_view datagram) const {
  Decoder fields(datagram);
  const bool has_token = same_secret(fields.text(), token_);
  Report report = {static_cast<Standing>(fields.number(1)), static_cast<int>(fields.number())};
  if (!has_token || !fields.ok()) return std::nullopt;
  report.time = fields.number(INT64_MAX / 2);  // 0 from a program that was built with an older library.
  return report;
}

}  // namespace meshcomm::internal
