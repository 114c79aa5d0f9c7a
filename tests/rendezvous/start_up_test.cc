// Whole worlds at their start: the interface that they choose, an early death, and what they leave behind.
#include <sched.h>
#include <sys/mount.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <list>

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/world.h"
#include "meshcomm/rendezvous/interfaces.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/rendezvous/wire.h"
#include "tests/rendezvous/planes.h"
#include "tests/support/catch.h"
#include "tests/support/hosts.h"

namespace meshcomm::test {
namespace {

int count_lines(const char* path) {
  std::ifstream file(path);
  return std::count(std::istreambuf_iterator<char>(file), {}, '\n');
}

TEST_CASE("links use the interface that reaches the rendezvous, unless one is named") {
  const bool is_ipv6 = GENERATE(false, true);
  const std::optional<Hosts> hosts = Hosts::create(2, is_ipv6 ? Hosts::Family::ipv6 : Hosts::Family::ipv4);
  if (!hosts) return;
  require_all_ok(run_processes(3, [&](int rank) {
    hosts->enter(rank / 2);
    eventually([] { return internal::interface_addresses().size() == 2; });
    const auto join_by = [&](const char* names) {
      setenv("MESHCOMM_SOCKET_IFNAME", names, 1);
      return internal::join_at(internal::host_and_port(hosts->address(0), 29500), GlobalRank(rank), 3,
                               VALUE(internal::Settings::from_env()), kPatience);
    };
    const std::pair<const char*, int> networks[] = {{"", 1}, {" eth1\n", 2}, {"absent, eth1,eth0", 2}};
    for (const auto& [names, network] : networks) {
      Plane plane = VALUE(join_by(names));
      const std::string expected = is_ipv6 ? absl::StrCat("fd77:", network, "::", rank / 2 + 1)
                                           : absl::StrCat("10.77.", network, ".", rank / 2 + 1);
      EXPECT_EQ(plane->members()[rank].address, expected);
      EXPECT_EQ(listening_addresses(), std::vector<std::string>{expected});
      use(std::move(plane));
    }
    for (const int mistaken : {0, 2}) {
      EXPECT_ERROR(join_by(rank == mistaken ? "eth9" : ""), kInvalidArgument,
                   absl::StrCat("global rank ", mistaken, " on host", mistaken / 2),
                   "MESHCOMM_SOCKET_IFNAME is \"eth9\"", "eth0, eth1, lo");
    }
  }));
}

TEST_CASE("on 2 hosts of 2 ranks, rank 0's death at any step of start-up is told to all, and nothing else is") {
  const bool while_meeting = GENERATE(true, false);
  const HeldPort port;
  std::vector<Outcome> outcomes = run_processes(4, [&](int rank) {
    set_environment(absl::StrCat("MESHCOMM_DEVICE=cpu MESHCOMM_LOG=warning MESHCOMM_HOST_ID=", rank / 2));
    if (rank != 0) {
      return EXPECT_ERROR(World::connect(port.address(), GlobalRank(rank), 4, {.timeout = kPatience}), kUnavailable,
                          while_meeting ? "global rank 0 on node7 went away during rendezvous"
                                        : "global rank 0 on " + own_host_name() + " died");
    }
    if (!while_meeting) {
      const Plane plane = VALUE(internal::join_at(port.address(), GlobalRank(0), 4, {.host_id = "0"}, kPatience));
      raise(SIGKILL);
    }
    const internal::FileDescriptor listener = internal::listen_at(internal::Endpoint::loopback(port.number()));
    std::list<internal::FrameSocket> guests;
    eventually([&] {
      if (internal::FileDescriptor socket = internal::accept_from(listener); socket.valid()) {
        guests.emplace_back(std::move(socket)).queue({internal::FrameKind::seated, "node7"});
        guests.back().flush();
      }
      return guests.size() == 3;
    });
    raise(SIGKILL);
  });
  CHECK(outcomes[0].signal == SIGKILL);
  outcomes.erase(outcomes.begin());
  require_all_ok(outcomes);
  for (const Outcome& outcome : outcomes) {
    INFO(outcome.output);
    // The cause may be logged, and no more than that.
    CHECK(std::count(outcome.output.begin(), outcome.output.end(), '\n') <= (while_meeting ? 0 : 1));
  }
}

TEST_CASE("a job outgrows a /dev/shm of 64 MiB, and leaves nothing behind when every rank is killed") {
  const std::optional<Hosts> hosts = Hosts::create(1);
  if (!hosts) return;
  require_all_ok(run_processes(1, [&](int) {
    hosts->enter(0);
    EXPECT(unshare(CLONE_NEWNS | CLONE_NEWIPC) == 0 && mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0);
    for (const char* folder : {"/dev/shm", "/var/tmp"}) EXPECT(mount("none", folder, "tmpfs", 0, "size=64m") == 0);
    const Gate finished;
    const std::vector<Outcome> outcomes = run_processes(2, [&](int rank) {
      set_environment("MESHCOMM_DEVICE=cpu TMPDIR=/var/tmp");
      const World world = VALUE(World::connect("localhost:1234", GlobalRank(rank), 2, {.timeout = kPatience}));
      constexpr int64_t kBytes = 80 << 20;
      const Tensor tensor = VALUE(world.empty({kBytes}, DType::uint8));
      auto* const bytes = static_cast<uint8_t*>(tensor.data());
      std::fill_n(bytes, kBytes, 7 + rank);
      EXPECT_OK(world.group().broadcast(tensor, GlobalRank(0)));
      EXPECT(bytes[0] == 7 && bytes[kBytes - 1] == 7);
      finished.arrive();
      finished.await(2);
      raise(SIGKILL);
    });
    for (const Outcome& outcome : outcomes) EXPECT_EQ(outcome.signal, SIGKILL);
    EXPECT(std::filesystem::is_empty("/dev/shm") && std::filesystem::is_empty("/var/tmp"));
    for (const char* table : {"/proc/sysvipc/shm", "/proc/self/net/unix"})
      EXPECT(count_lines(table) <= 1);  // A header.
  }));
}

}  // namespace
}  // namespace meshcomm::test
