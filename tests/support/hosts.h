// Hosts made of network namespaces, for tests.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::test {

// Each host has a name of its own (host0, host1, ...), a loopback interface, and eth0 and eth1 on two separate
// switches. Nothing else can be reached from it. The namespaces have no names, so they vanish with the last process
// that holds them, however it ends.
//
//   const std::optional<Hosts> hosts = Hosts::create(2);
//   if (!hosts) return;
//   on_ranks({.size = 4, .before_joining = [&](int rank) { hosts->enter(rank / 2); }}, ...);
class Hosts {
 public:
  enum class Family { ipv4, ipv6 };

  // Where this user may not make namespaces, prints why, which makes CTest count the test as skipped.
  static std::optional<Hosts> create(int count, Family family = Family::ipv4);

  int count() const { return static_cast<int>(hosts_.size()); }
  std::string address(int host) const { return address(host, 0); }  // Of its eth0.

  // Moves this process, which has been forked and has one thread, onto the host.
  void enter(int host) const { enter(hosts_.at(host)); }
  // From now on the switches drop the host's packets, and tell nobody. Any process may call these, a rank too.
  void cut(int host) const;
  void mend(int host) const;

  // What an interface of the caller's host has counted.
  struct Counters {
    int64_t received = 0, sent = 0;
  };
  static Counters counters(const std::string& interface = "eth0");

 private:
  struct Namespaces {
    internal::FileDescriptor network, name;
  };

  explicit Hosts(Family family) : family_(family) {}

  std::optional<Namespaces> make_namespaces(const std::string& name);
  void enter(const Namespaces& namespaces) const;
  void run_ip(const Namespaces& where, const std::string& commands) const;
  std::string address(int host, int network) const;

  Family family_;
  internal::FileDescriptor user_;  // Owns the others, when this process could not make them by itself.
  Namespaces switches_;
  std::vector<Namespaces> hosts_;
};

}  // namespace meshcomm::test
