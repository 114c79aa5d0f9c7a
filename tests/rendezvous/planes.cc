#include "tests/rendezvous/planes.h"

#include <sys/resource.h>

#include <filesystem>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::test {

HeldPort::HeldPort(const std::string& address) {
  const internal::Endpoint endpoint = VALUE(internal::Endpoint::resolve(address, 0)).front();
  socket_ = internal::hold_port(endpoint);
  EXPECT(socket_.valid());
  number_ = internal::Endpoint::near_end(socket_).port();
}

internal::FileDescriptor inheritable_listener(const std::string& address) {
  return internal::FileDescriptor(
      dup(internal::listen_at(VALUE(internal::Endpoint::resolve(address, 0)).front()).get()));
}

internal::Joined join(const HeldPort& port, int rank, int size, Spread spread, absl::Duration timeout) {
  const internal::Settings settings = {.host_id = spread == Spread::one_host ? "" : std::to_string(rank)};
  return internal::join_at(port.address(), GlobalRank(rank), size, settings, timeout);
}

void set_environment(const std::string& variables) {
  clearenv();
  for (const absl::string_view variable : absl::StrSplit(variables, ' ', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(variable, '=');
    setenv(parts.first.c_str(), parts.second.c_str(), 1);
  }
}

internal::Joined join_with_variables(const std::string& variables, const internal::Settings& settings) {
  set_environment(variables);
  return internal::join_from_env(settings, kPatience);
}

void use(internal::Joined joined) {
  const Plane plane = VALUE(std::move(joined));
  plane->start({});
  greet_all(*plane);
}

std::vector<Outcome> run_planes(int size, Spread spread, const std::function<void(ControlPlane&, int)>& body) {
  const HeldPort port;
  return run_processes(size, [&](int rank) { body(*VALUE(join(port, rank, size, spread)), rank); });
}

absl::StatusOr<ControlPlane::Message> receive(ControlPlane& plane, int from, const std::string& topic) {
  return plane.receive(GlobalRank(from), topic, absl::Now() + kPatience, [] { return absl::OkStatus(); });
}

void send(ControlPlane& plane, int to, std::string payload, const std::string& topic) {
  plane.send(GlobalRank(to), topic, {std::move(payload)});
}

void greet_all(ControlPlane& plane) {
  const int size = plane.members().size();
  const int rank = plane.rank().value();
  for (int step = 1; step < size; ++step) send(plane, (rank + step) % size, std::to_string(rank), "greeting");
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) EXPECT_EQ(VALUE(receive(plane, peer, "greeting")).payload, std::to_string(peer));
  }
}

void expect_all_ok(const std::vector<Outcome>& outcomes) {
  for (const Outcome& outcome : outcomes) {
    EXPECT_EQ(outcome.output, "");
    EXPECT(outcome.ok());
  }
}

std::string own_host_name() {
  char name[256] = "";
  gethostname(name, sizeof(name) - 1);
  return name;
}

std::vector<std::string> listening_addresses() {
  std::vector<std::string> addresses;
  for (const std::string& name : proc_entries("fd")) {
    const internal::FileDescriptor socket(dup(std::stoi(name)));
    int listening = 0;
    socklen_t size = sizeof(listening);
    getsockopt(socket.get(), SOL_SOCKET, SO_ACCEPTCONN, &listening, &size);
    const auto near = internal::Endpoint::near_end(socket);
    if (listening != 0 && near.family() != AF_UNIX) addresses.push_back(near.address());
  }
  return addresses;
}

void limit_open_files(size_t count) {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = count;
  EXPECT(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

std::vector<std::string> proc_entries(const std::string& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/" + folder)) {
    names.push_back(entry.path().filename());
  }
  return names;
}

}  // namespace meshcomm::test
