#include "meshcomm/rendezvous/heartbeat.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>

#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {

// TCP_USER_TIMEOUT would cover data in flight, but it also ends a connection whose reader is stopped.
void start_heartbeat(const FileDescriptor& socket) {
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 4);
}

bool has_fallen_silent(const FileDescriptor& socket) {
  tcp_info info = {};
  socklen_t size = sizeof(info);
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  // A reader whose buffer is full may drop what is sent again, and yet be there.
  const bool is_full = info.tcpi_snd_wnd == 0 && info.tcpi_segs_in > 0;
  const int unanswered = info.tcpi_probes + (is_full ? 0 : info.tcpi_retransmits);
  const std::chrono::milliseconds silence(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
  return unanswered >= 2 && silence >= kLongestSilence;
}

}  // namespace meshcomm::internal
