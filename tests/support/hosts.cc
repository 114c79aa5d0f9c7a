#include "tests/support/hosts.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <fstream>
#include <sstream>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "tests/support/checks.h"
#include "tests/support/processes.h"

namespace meshcomm::test {
namespace {

using internal::FileDescriptor;

constexpr int kNetworks = 2;

bool write_file(const char* path, const std::string& text) {
  return static_cast<bool>(std::ofstream(path) << text << std::flush);
}

// Makes the caller root in a user namespace of its own.
bool become_root() {
  const std::string user = absl::StrCat("0 ", geteuid(), " 1");
  const std::string group = absl::StrCat("0 ", getegid(), " 1");
  return unshare(CLONE_NEWUSER) == 0 && write_file("/proc/self/setgroups", "deny") &&
         write_file("/proc/self/uid_map", user) && write_file("/proc/self/gid_map", group);
}

// Fails, harmlessly, for a caller that is in it already.
void join_user_namespace(const FileDescriptor& user) {
  if (user.valid()) setns(user.get(), CLONE_NEWUSER);
}

}  // namespace

std::optional<Hosts::Namespaces> Hosts::make_namespaces(const std::string& name) {
  const bool makes_user = geteuid() != 0 && !user_.valid();
  const pid_t child = fork();
  EXPECT(child >= 0);
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    join_user_namespace(user_);
    if ((!makes_user || become_root()) && unshare(CLONE_NEWNET | CLONE_NEWUTS) == 0 &&
        sethostname(name.data(), name.size()) == 0) {
      raise(SIGSTOP);
    }
    _exit(errno);
  }
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, WUNTRACED), child);
  if (!WIFSTOPPED(status)) {
    std::printf("Skipped: this user may not make network namespaces: %s.\n",
                std::generic_category().message(WEXITSTATUS(status)).c_str());
    return std::nullopt;
  }
  const auto hold = [&](const char* kind) {
    return FileDescriptor(open(absl::StrCat("/proc/", child, "/ns/", kind).c_str(), O_RDONLY | O_CLOEXEC));
  };
  Namespaces made{hold("net"), hold("uts")};
  if (makes_user) user_ = hold("user");
  kill(child, SIGKILL);
  waitpid(child, &status, 0);
  EXPECT(made.network.valid() && made.name.valid());
  return made;
}

std::optional<Hosts> Hosts::create(int count, Family family) {
  Hosts hosts(family);
  for (int host = -1; host < count; ++host) {
    std::optional<Namespaces> made = hosts.make_namespaces(host < 0 ? "switches" : absl::StrCat("host", host));
    if (!made) return std::nullopt;
    (host < 0 ? hosts.switches_ : hosts.hosts_.emplace_back()) = *std::move(made);
  }

  std::string wiring;
  for (int network = 0; network < kNetworks; ++network) {
    absl::SubstituteAndAppend(&wiring, "link add switch$0 up type bridge mcast_snooping 0\n", network);
    for (int host = 0; host < count; ++host) {
      absl::SubstituteAndAppend(
          &wiring, "link add port$0-$1 up master switch$0 type veth peer name eth$0 netns /proc/self/fd/$2\n", network,
          host, hosts.hosts_[host].network.get());
    }
  }
  hosts.run_ip(hosts.switches_, wiring);
  for (int host = 0; host < count; ++host) {
    std::string commands = "link set lo up\n";
    for (int network = 0; network < kNetworks; ++network) {
      absl::SubstituteAndAppend(&commands, "address add $1$2 dev eth$0\nlink set eth$0 up\n", network,
                                hosts.address(host, network), family == Family::ipv4 ? "/24" : "/64 nodad");
    }
    hosts.run_ip(hosts.hosts_[host], commands);
  }
  return hosts;
}

std::string Hosts::address(int host, int network) const {
  return absl::Substitute(family_ == Family::ipv4 ? "10.77.$0.$1" : "fd77:$0::$1", network + 1, host + 1);
}

void Hosts::enter(const Namespaces& namespaces) const {
  join_user_namespace(user_);
  EXPECT(setns(namespaces.network.get(), CLONE_NEWNET) == 0 && setns(namespaces.name.get(), CLONE_NEWUTS) == 0);
}

void Hosts::run_ip(const Namespaces& where, const std::string& commands) const {
  const Outcome outcome = run_processes(1, [&](int) {
    enter(where);
    for (const Namespaces& host : hosts_) fcntl(host.network.get(), F_SETFD, 0);
    const int input = memfd_create("ip commands", 0);
    EXPECT(pwrite(input, commands.data(), commands.size(), 0) == std::ssize(commands));
    dup2(input, STDIN_FILENO);
    execlp("ip", "ip", "-batch", "-", nullptr);
    throw std::runtime_error("could not run ip, which comes with iproute2");
  })[0];
  const Context context(commands + outcome.output);
  EXPECT(outcome.ok());
}

void Hosts::cut(int host) const {
  run_ip(switches_, absl::Substitute("link set port0-$0 nomaster\nlink set port1-$0 nomaster\n", host));
}

void Hosts::mend(int host) const {
  run_ip(switches_, absl::Substitute("link set port0-$0 master switch0\nlink set port1-$0 master switch1\n", host));
}

Hosts::Counters Hosts::counters(const std::string& interface) {
  std::ifstream table("/proc/self/net/dev");
  std::string word;
  while (table >> word && word != interface + ":") {
  }
  int64_t columns[9] = {};
  for (int64_t& column : columns) table >> column;
  EXPECT(table.good());
  return {columns[0], columns[8]};
}

}  // namespace meshcomm::test
