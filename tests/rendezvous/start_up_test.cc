// Whole worlds at their start: the interface that they choose, an early death, and what they leave behind.
#include <sched.h>
#include <sys/mount.h>

#include <array>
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

namespace meshcomm::test {
namespace {

int count_lines(const char* path) {
  std::ifstream file(path);
  return std::count(std::istreambuf_iterator<char>(file), {}, '\n');
}

TEST_CASE("links use the interface that reaches the rendezvous, unless one is named") {
  if (!run_program({"ip", "-V"}).ok()) {
    WARN("skipped: there is no `ip` command");
    return;
  }
  in_own_network("island", [] {
    const Outcome wired = run_program({"sh", "-ec", R"(
        ip link add slow type veth peer name fast
        ip address add 10.1.0.1/24 dev slow; ip address add fd01::1/64 dev slow nodad
        ip address add 10.2.0.1/24 dev fast; ip address add fd02::1/64 dev fast nodad
        ip link set slow up; ip link set fast up)"});
    EXPECT_EQ(wired.output, "");
    await([] { return internal::interface_addresses().size() == 4; });

    expect_all_ok(run_processes(3, [](int rank) {
      const auto join_by = [&](const char* address, const std::string& names) {
        set_environment(absl::StrCat("MESHCOMM_HOST_ID=", rank));
        setenv("MESHCOMM_SOCKET_IFNAME", names.c_str(), 1);
        return internal::join_at(address, GlobalRank(rank), 3, VALUE(internal::Settings::from_env()), kPatience);
      };
      const std::array<const char*, 3> cases[] = {{"10.1.0.1:1234", "", "10.1.0.1"},
                                                  {"[fd01::1]:1234", "", "fd01::1"},
                                                  {"10.1.0.1:1234", " fast\n", "10.2.0.1"},
                                                  {"[fd01::1]:1234", "absent, fast,slow", "fd02::1"}};
      for (const auto& [address, names, expected] : cases) {
        Plane plane = VALUE(join_by(address, names));
        for (const internal::Member& member : plane->members()) EXPECT_EQ(member.address, expected);
        EXPECT_EQ(listening_addresses(), std::vector<std::string>{expected});
        use(std::move(plane));
      }
      for (const int mistaken : {0, 2}) {
        EXPECT_ERROR(join_by("10.1.0.1:1234", rank == mistaken ? "eth9" : ""), kInvalidArgument,
                     absl::StrCat("global rank ", mistaken, " on island: MESHCOMM_SOCKET_IFNAME is \"eth9\""),
                     "fast, lo, slow");
      }
    }));
  });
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
    await([&] {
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
  in_own_network("island", [] {
    EXPECT(unshare(CLONE_NEWNS | CLONE_NEWIPC) == 0);
    for (const char* folder : {"/dev/shm", "/var/tmp"}) EXPECT(mount("none", folder, "tmpfs", 0, "size=64m") == 0);
    const Counter finished;
    const std::vector<Outcome> outcomes = run_processes(2, [&](int rank) {
      set_environment("MESHCOMM_DEVICE=cpu TMPDIR=/var/tmp");
      const World world = VALUE(World::connect("localhost:1234", GlobalRank(rank), 2, {.timeout = kPatience}));
      constexpr int64_t kBytes = 80 << 20;
      const Tensor tensor = VALUE(world.empty({kBytes}, DType::uint8));
      auto* const bytes = static_cast<uint8_t*>(tensor.data());
      std::fill_n(bytes, kBytes, 7 + rank);
      EXPECT_OK(world.group().broadcast(tensor, GlobalRank(0)));
      EXPECT(bytes[0] == 7 && bytes[kBytes - 1] == 7);
      finished.add();
      finished.await(2);
      raise(SIGKILL);
    });
    for (const Outcome& outcome : outcomes) EXPECT_EQ(outcome.signal, SIGKILL);
    EXPECT(std::filesystem::is_empty("/dev/shm") && std::filesystem::is_empty("/var/tmp"));
    for (const char* table : {"/proc/sysvipc/shm", "/proc/self/net/unix"})
      EXPECT(count_lines(table) <= 1);  // A header.
  });
}

}  // namespace
}  // namespace meshcomm::test
