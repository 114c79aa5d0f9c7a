#include "meshcomm/rendezvous/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/rendezvous/fork_guard.h"
#include "meshcomm/rendezvous/heartbeat.h"

namespace meshcomm::internal {
namespace {

FileDescriptor no_socket(FileDescriptor failed, int error = errno) {
  ::close(failed.release());
  errno = error;
  return {};
}

}  // namespace

Endpoint::Endpoint(const sockaddr* address, socklen_t size) : size_(size) { std::memcpy(&storage_, address, size); }

absl::StatusOr<std::vector<Endpoint>> Endpoint::look_up(const std::string& host, int port, int flags) {
  const addrinfo hints = {.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); error != 0) {
    return absl::NotFoundError(absl::StrCat("the name \"", host, "\" does not resolve (", gai_strerror(error), ")"));
  }
  std::vector<Endpoint> endpoints;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    endpoints.emplace_back(entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return endpoints;
}

std::optional<Endpoint> Endpoint::numeric(const std::string& address, int port) {
  const absl::StatusOr<std::vector<Endpoint>> found = look_up(address, port, AI_NUMERICHOST);
  return found.ok() ? std::optional(found->front()) : std::nullopt;
}

absl::StatusOr<std::vector<Endpoint>> Endpoint::resolve(const std::string& host, int port) {
  return look_up(host, port, 0);
}

Endpoint Endpoint::loopback(int port) {
  const sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  return {reinterpret_cast<const sockaddr*>(&address), sizeof(address)};
}

Endpoint Endpoint::abstract(const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  Endpoint endpoint;
  endpoint.size_ = offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  std::memcpy(&endpoint.storage_, &address, sizeof(address));
  return endpoint;
}

Endpoint Endpoint::near_end(const FileDescriptor& socket) {
  Endpoint endpoint;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&endpoint.storage_), &endpoint.size_);
  return endpoint;
}

Endpoint Endpoint::far_end(const FileDescriptor& socket) {
  Endpoint endpoint;
  getpeername(socket.get(), reinterpret_cast<sockaddr*>(&endpoint.storage_), &endpoint.size_);
  return endpoint;
}

std::string Endpoint::address() const {
  if (family() == AF_UNIX) return "127.0.0.1";
  char text[NI_MAXHOST] = "";
  getnameinfo(data(), size_, text, sizeof(text), nullptr, 0, NI_NUMERICHOST);
  return std::string(absl::StrContains(text, ".") ? absl::StripPrefix(text, "::ffff:") : text);
}

int Endpoint::port() const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_in address;
  std::memcpy(&address, &storage_, sizeof(address));
  return ntohs(address.sin_port);
}

Endpoint Endpoint::with_port(int port) const {
  Endpoint endpoint = *this;
  const in_port_t bytes = htons(port);
  std::memcpy(reinterpret_cast<char*>(&endpoint.storage_) + offsetof(sockaddr_in, sin_port), &bytes, sizeof(bytes));
  return endpoint;
}

bool Endpoint::is_loopback() const {
  const std::string text = address();
  return text == "::1" || text.starts_with("127.");
}

std::string host_and_port(const std::string& host, int port) {
  return absl::StrContains(host, ":") ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

bool tidy_host(std::string& host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const auto fits_name = [](char c) { return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_'; };
  return Endpoint::numeric(host, 0) || (!host.empty() && std::all_of(host.begin(), host.end(), fits_name));
}

void set_option(const FileDescriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof(value));
}

FileDescriptor open_socket(const Endpoint& endpoint, int type) {
  FileDescriptor socket =
      open_for_this_process([&] { return ::socket(endpoint.family(), type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!socket.valid() || endpoint.family() == AF_UNIX) return socket;
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  start_heartbeat(socket);
  return socket;
}

FileDescriptor listen_at(const Endpoint& endpoint) {
  FileDescriptor socket = open_socket(endpoint);
  if (!socket.valid()) return socket;
  // This lets rank 0 use a port that its launcher holds, or that the last world has only just let go.
  if (endpoint.family() != AF_UNIX && endpoint.port() != 0) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (endpoint.family() == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(socket.get(), endpoint.data(), endpoint.size()) != 0 || listen(socket.get(), SOMAXCONN) != 0) {
    return no_socket(std::move(socket));
  }
  return socket;
}

FileDescriptor listen_everywhere(int port) {
  FileDescriptor socket;
  for (const char* any : {"::", "0.0.0.0"}) {
    if (const std::optional<Endpoint> endpoint = Endpoint::numeric(any, port)) socket = listen_at(*endpoint);
    if (socket.valid() || errno != EAFNOSUPPORT) break;
  }
  return socket;
}

FileDescriptor hold_port(const Endpoint& endpoint) {
  FileDescriptor socket = open_socket(endpoint);
  if (!socket.valid()) return socket;
  if (bind(socket.get(), endpoint.data(), endpoint.size()) != 0) return no_socket(std::move(socket));
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);  // Only now, so that the kernel chose a port that nobody shares.
  return socket;
}

FileDescriptor accept_from(const FileDescriptor& listener) {
  while (true) {
    FileDescriptor socket =
        open_for_this_process([&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (socket.valid() || (errno != ECONNABORTED && errno != EPROTO && errno != EINTR)) return socket;
  }
}

FileDescriptor connect_to(const Endpoint& endpoint, absl::Time deadline) {
  FileDescriptor socket = open_socket(endpoint);
  if (!socket.valid()) return socket;
  if (connect(socket.get(), endpoint.data(), endpoint.size()) != 0 && errno != EINPROGRESS) {
    return no_socket(std::move(socket));
  }
  if (endpoint.family() == AF_UNIX) return socket;
  pollfd writable = {socket.get(), POLLOUT};
  int error = ETIMEDOUT;
  socklen_t size = sizeof(error);
  if (poll_until({&writable, 1}, deadline)) getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) return no_socket(std::move(socket), error);

  // With nobody listening, the kernel may pick the very port that was dialled, and connect the socket to itself.
  const Endpoint near = Endpoint::near_end(socket);
  const Endpoint far = Endpoint::far_end(socket);
  if (near.port() != far.port() || near.address() != far.address()) return socket;
  const linger reset = {.l_onoff = 1, .l_linger = 0};  // So that the port is free at once.
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
  return no_socket(std::move(socket), ECONNREFUSED);
}

std::optional<uint32_t> peer_user(const FileDescriptor& socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer.uid;
}

bool is_another_users(const FileDescriptor& socket) {
  return Endpoint::near_end(socket).family() == AF_UNIX && peer_user(socket) != geteuid();
}

bool poll_until(absl::Span<pollfd> sockets, absl::Time deadline) {
  do {
    const timespec wait = absl::ToTimespec(std::clamp(deadline - absl::Now(), absl::ZeroDuration(), absl::Hours(1)));
    if (ppoll(sockets.data(), sockets.size(), &wait, nullptr) > 0) return true;
  } while (absl::Now() < deadline);
  return false;
}

std::string error_text(int error) { return std::generic_category().message(error); }

absl::StatusOr<std::string> random_secret() {
  std::string bytes(16, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0) return resource_error("draw random bytes");
  return absl::BytesToHexString(bytes);
}

bool same_secret(const std::string& left, const std::string& right) {
  if (left.size() != right.size()) return false;
  int difference = 0;
  for (size_t index = 0; index < left.size(); ++index) difference |= left[index] ^ right[index];
  return difference == 0;
}

}  // namespace meshcomm::internal
