// Control planes in real processes, on a loopback port that the test holds.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "meshcomm/rendezvous/join.h"
#include "tests/support/checks.h"
#include "tests/support/gate.h"
#include "tests/support/processes.h"

namespace meshcomm::test {

using internal::ControlPlane;
using Plane = std::unique_ptr<ControlPlane>;

inline constexpr absl::Duration kPatience = absl::Seconds(60);

// A free port, which nothing but a rank 0 can take while this lives.
class HeldPort {
 public:
  explicit HeldPort(const std::string& address = "127.0.0.1");
  int number() const { return number_; }
  std::string address() const { return "127.0.0.1:" + std::to_string(number_); }

 private:
  internal::FileDescriptor socket_;
  int number_;
};

// Listens on a free port, and unlike the library's sockets reaches a forked child.
internal::FileDescriptor inheritable_listener(const std::string& address = "127.0.0.1");

// On one host the links are Unix sockets; with a host for each rank they are TCP.
enum class Spread { one_host, many_hosts };

internal::Joined join(const HeldPort& port, int rank, int size, Spread spread = Spread::one_host,
                      absl::Duration timeout = kPatience);
// These replace this process's environment with "NAME=value NAME=value".
void set_environment(const std::string& variables);
internal::Joined join_with_variables(const std::string& variables, const internal::Settings& settings = {});
// Checks that every rank can reach every other.
void use(internal::Joined joined);
// Calls `body` in `size` processes, each with a plane that has not been started.
std::vector<Outcome> run_planes(int size, Spread spread, const std::function<void(ControlPlane&, int rank)>& body);

absl::StatusOr<ControlPlane::Message> receive(ControlPlane& plane, int from, const std::string& topic = "");
void send(ControlPlane& plane, int to, std::string payload, const std::string& topic = "");
// Every rank sends to every other, and checks what it gets.
void greet_all(ControlPlane& plane);
// For use inside a test's process: all exited with 0, and printed nothing.
void expect_all_ok(const std::vector<Outcome>& outcomes);
std::string own_host_name();
// The addresses on which this process listens for TCP.
std::vector<std::string> listening_addresses();
void limit_open_files(size_t count);
// The entries of a folder under /proc/self.
std::vector<std::string> proc_entries(const std::string& folder);

}  // namespace meshcomm::test
