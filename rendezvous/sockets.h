// The system's socket calls. Every socket made here is non-blocking, closes on exec, is of no use to a forked child,
// and if it is TCP has a heartbeat. A call that gives no socket leaves the reason in errno.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

// An IPv4 or IPv6 address and port, or the name of an abstract Unix socket.
class Endpoint {
 public:
  Endpoint() = default;
  Endpoint(const sockaddr* address, socklen_t size);
  static std::optional<Endpoint> numeric(const std::string& address, int port);
  static absl::StatusOr<std::vector<Endpoint>> resolve(const std::string& host, int port);
  static Endpoint loopback(int port);
  static Endpoint abstract(const std::string& name);
  static Endpoint near_end(const FileDescriptor& socket);
  static Endpoint far_end(const FileDescriptor& socket);

  // Numeric. An IPv4 address that came through an IPv6 socket is written as IPv4, and a Unix socket as loopback.
  std::string address() const;
  int port() const;
  Endpoint with_port(int port) const;
  bool is_loopback() const;
  int family() const { return storage_.ss_family; }
  const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return size_; }

 private:
  static absl::StatusOr<std::vector<Endpoint>> look_up(const std::string& host, int port, int flags);

  sockaddr_storage storage_ = {};
  socklen_t size_ = sizeof(storage_);
};

// "host:port", or "[host]:port" for IPv6.
std::string host_and_port(const std::string& host, int port);
// Takes the brackets off an IPv6 address, and refuses what can be neither an address nor a name.
bool tidy_host(std::string& host);

void set_option(const FileDescriptor& socket, int level, int option, int value);
FileDescriptor open_socket(const Endpoint& endpoint, int type = SOCK_STREAM);
FileDescriptor listen_at(const Endpoint& endpoint);
FileDescriptor listen_everywhere(int port);
// Binds a free port of `endpoint`'s address without listening. The kernel then gives it to nobody who asks for any
// port, but listen_at() can still name it.
FileDescriptor hold_port(const Endpoint& endpoint);
FileDescriptor accept_from(const FileDescriptor& listener);
// Gives up at `deadline`, with ETIMEDOUT.
FileDescriptor connect_to(const Endpoint& endpoint, absl::Time deadline);
// The user who made the other end of a Unix socket.
std::optional<uint32_t> peer_user(const FileDescriptor& socket);
bool is_another_users(const FileDescriptor& socket);  // Only ever a Unix socket.

// poll() that outlasts signals. False once `deadline` has come with nothing ready.
bool poll_until(absl::Span<pollfd> sockets, absl::Time deadline);

std::string error_text(int error);

// 128 bits from the kernel, in hexadecimal.
absl::StatusOr<std::string> random_secret();
// Its time does not tell where they differ.
bool same_secret(const std::string& left, const std::string& right);

}  // namespace meshcomm::internal
