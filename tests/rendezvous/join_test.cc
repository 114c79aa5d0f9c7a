#include <linux/tcp.h>
#include <netinet/in.h>
#include <sched.h>

#include <csignal>
#include <future>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/rendezvous/meeting.h"
#include "meshcomm/rendezvous/sockets.h"
#include "tests/rendezvous/planes.h"
#include "tests/support/catch.h"
#include "tests/support/hosts.h"

namespace meshcomm::test {
namespace {

using internal::Endpoint;
using internal::FileDescriptor;
using internal::FrameKind;
using internal::FrameSocket;
using internal::join_at;
using internal::join_by_sharing;
using Words = std::vector<std::string>;

FileDescriptor connect_when_listening(const Endpoint& endpoint) {
  FileDescriptor socket;
  eventually([&] { return (socket = internal::connect_to(endpoint, absl::Now() + kPatience)).valid(); });
  return socket;
}

internal::Frame await_frame(FrameSocket& socket) {
  std::optional<internal::Frame> frame;
  eventually([&] { return (frame = socket.receive(internal::kFrameLimit)).has_value(); });
  return std::move(frame).value_or(internal::Frame{});
}

// A guest that goes no further than its seat.
FrameSocket take_seat(const HeldPort& port, int rank, int size) {
  FrameSocket host(connect_when_listening(Endpoint::loopback(port.number())));
  host.queue(internal::encode_arrival({"", rank, size, absl::InfiniteFuture(), {.host_name = "node7"}}));
  host.flush();
  EXPECT(await_frame(host).kind == FrameKind::seated);
  return host;
}

// More connections than are kept, silent or all but, and then noise: bare, behind a plausible header, and in whole
// frames.
std::vector<FileDescriptor> pester(const Endpoint& endpoint) {
  std::vector<FileDescriptor> silent(200);
  for (FileDescriptor& socket : silent) socket = connect_when_listening(endpoint);
  for (int index = 0; index < 100; ++index) ::send(silent[index].get(), "m", 1, MSG_NOSIGNAL);
  std::mt19937 random(7);
  for (int round = 0; round < 150; ++round) {
    std::string noise(random() % 60, '\0');
    for (char& byte : noise) byte = static_cast<char>(random() % (round % 2 == 0 ? 256 : 3));
    FrameSocket socket(connect_when_listening(endpoint));
    if (round % 3 == 0) {
      socket.queue({random() % 2 == 0 ? FrameKind::arrival : FrameKind::hello, noise});
      socket.flush();
    } else {
      noise.insert(0, round % 3 == 1 ? "mesh" : "");
      ::send(socket.socket().get(), noise.data(), noise.size(), MSG_NOSIGNAL);
    }
  }
  return silent;
}

// How many of this process's TCP connections have been sent anything.
int answered_connections() {
  int count = 0;
  for (const std::string& name : proc_entries("fd")) {
    tcp_info info = {};
    socklen_t size = sizeof(info);
    getsockopt(std::stoi(name), IPPROTO_TCP, TCP_INFO, &info, &size);
    count += info.tcpi_data_segs_out > 0 ? 1 : 0;
  }
  return count;
}

TEST_CASE("every rank gets the same member table, and listens for TCP only in a world of several hosts") {
  const Spread spread = GENERATE(Spread::one_host, Spread::many_hosts);
  require_all_ok(run_planes(3, spread, [&](ControlPlane& plane, int rank) {
    EXPECT(plane.rank() == GlobalRank(rank));
    EXPECT_EQ(plane.members()[rank].process_id, getpid());
    cpu_set_t mask;
    sched_getaffinity(0, sizeof(mask), &mask);
    for (const internal::Member& member : plane.members()) {
      EXPECT_EQ(member.host_name, own_host_name());
      EXPECT_EQ(std::ssize(member.cores), CPU_COUNT(&mask));
      for (const int core : member.cores) EXPECT(CPU_ISSET(core, &mask));
    }
    EXPECT_EQ(plane.members()[1].host_id == plane.members()[2].host_id, spread == Spread::one_host);
    EXPECT_EQ(listening_addresses(), spread == Spread::one_host ? Words{} : Words{"127.0.0.1"});
  }));
}

TEST_CASE("an address works however it is written") {
  const std::string host = GENERATE("localhost", " LocalHost", "127.0.0.1", "::1", "[::1]");
  const bool is_ipv6 = host.find(':') != std::string::npos;
  if (is_ipv6 && !internal::hold_port(VALUE(Endpoint::resolve("::1", 0)).front()).valid()) {
    WARN("skipped: this machine has no IPv6 loopback");
    return;
  }
  const HeldPort port(is_ipv6 ? "::1" : "127.0.0.1");
  const std::string number = std::to_string(port.number());
  require_all_ok(run_processes(2, [&](int rank) {
    use(join_at(host + ":" + number + "\n", GlobalRank(rank), 2, {.host_id = std::to_string(rank)}, kPatience));
    use(join_with_variables(absl::StrCat("WORLD_SIZE=2 RANK=", rank, " MASTER_PORT=", number,
                                         " MASTER_ADDR=", absl::StripAsciiWhitespace(host))));
  }));
}

TEST_CASE("a host name that does not resolve does not matter on one host") {
  const HeldPort port;
  require_all_ok(run_processes(2, [&](int rank) {
    use(join_with_variables(absl::StrCat("WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=nowhere.invalid RANK=", rank,
                                         " MASTER_PORT=", port.number())));
  }));
}

TEST_CASE("a host's own name need not resolve, and another that does not is named") {
  const std::optional<Hosts> hosts = Hosts::create(1);  // It has no name server.
  if (!hosts) return;
  require_all_ok(run_processes(2, [&](int rank) {
    hosts->enter(0);
    use(join_with_variables(absl::StrCat("WORLD_SIZE=2 MASTER_PORT=29500 MASTER_ADDR=host0 RANK=", rank)));
    EXPECT_ERROR(join_at("other.invalid:29500", GlobalRank(1), 2, {}, absl::Milliseconds(20)), kDeadlineExceeded,
                 "\"other.invalid\" does not resolve");
  }));
}

TEST_CASE("rank 0 and the ranks beside it publish the address by which another host came, whichever they used") {
  const std::string beside = GENERATE("host0", "10.77.2.1");  // A name that does not resolve, and its other network.
  const std::optional<Hosts> hosts = Hosts::create(2);
  if (!hosts) return;
  require_all_ok(run_processes(3, [&](int rank) {
    hosts->enter(rank / 2);
    const std::string host = rank == 0 ? "host0" : rank == 1 ? beside : hosts->address(0);
    Plane plane = VALUE(join_at(host + ":29500", GlobalRank(rank), 3, {}, kPatience));
    for (int member = 0; member < 3; ++member) EXPECT_EQ(plane->members()[member].address, hosts->address(member / 2));
    use(std::move(plane));
  }));
}

TEST_CASE("worlds can follow each other at one address, and several can be open at once") {
  const HeldPort port;
  require_all_ok(run_processes(4, [&](int rank) {
    std::vector<Plane> planes(20);
    for (int round = 0; round < 100; ++round) {
      Plane& plane = planes[round % planes.size()];
      plane = VALUE(join(port, rank, 4));
      plane->start({});
      greet_all(*plane);
    }
  }));
}

TEST_CASE("threads can be ranks, and can meet through a shared text") {
  const Spread spread = GENERATE(Spread::one_host, Spread::many_hosts);
  require_all_ok(run_processes(1, [&](int) {
    std::promise<std::string> promise;
    const std::shared_future<std::string> shared = promise.get_future();
    const auto be_rank = [&, shared](int rank) {
      const auto share = [&, shared](const std::string& text) {
        if (rank == 0) promise.set_value(text);
        return shared.get();
      };
      const internal::Settings settings = {.host_id = spread == Spread::one_host ? "" : std::to_string(rank / 2)};
      use(join_by_sharing(share, GlobalRank(rank), 5, settings, kPatience));
    };
    std::vector<std::future<void>> ranks(5);
    for (int rank = 0; rank < 5; ++rank) ranks[rank] = std::async(std::launch::async, be_rank, rank);
    for (std::future<void>& rank : ranks) rank.get();

    const auto join_given = [](const absl::StatusOr<std::string>& text) {
      return join_by_sharing([&](const std::string&) { return text; }, GlobalRank(1), 5, {}, kPatience);
    };
    EXPECT_ERROR(join_given("hello"), kInvalidArgument, "`share`", "hello");
    EXPECT_ERROR(join_given(absl::AbortedError("the store is down")), kAborted, "the store is down");
  }));
}

TEST_CASE("a bad address, rank, size or token is refused at once") {
  for (const char* address : {"", "localhost", "localhost:", ":80", "::1", "[::1]", "a:0", "a:65536", "tcp://a:1"}) {
    EXPECT_ERROR(join_at(address, GlobalRank(0), 2, {}, kPatience), kInvalidArgument, "host:port", address);
  }
  const HeldPort port;
  EXPECT_ERROR(join(port, 2, 2), kInvalidArgument, "GlobalRank(2)", "world of 2");
  EXPECT_ERROR(join(port, -1, 2), kInvalidArgument, "GlobalRank(-1)");
  EXPECT_ERROR(join(port, 0, 1 << 30), kInvalidArgument, "65536");
  EXPECT_ERROR(join_at(port.address(), GlobalRank(0), 2, {.token = std::string(5000, 'x')}, kPatience),
               kInvalidArgument, "MESHCOMM_TOKEN");
}

TEST_CASE("two processes that claim one rank are named on all, and on a rank that comes later") {
  const int claimed = GENERATE(0, 1);
  const HeldPort port;
  const Gate told;
  require_all_ok(run_processes(4, [&](int index) {
    if (index == 2) told.await(1);
    EXPECT_ERROR(join(port, index == 3 ? claimed : index, 3), kFailedPrecondition,
                 "two processes claim global rank " + std::to_string(claimed), "pid ");
    told.arrive();
  }));
}

TEST_CASE("ranks that disagree about the size are named on all") {
  const HeldPort port;
  const Gate told;
  require_all_ok(run_processes(3, [&](int rank) {
    if (rank == 1) told.await(1);  // Or it would complete a world of two.
    EXPECT_ERROR(join(port, rank, rank == 2 ? 3 : 2), kFailedPrecondition, "global rank 0 on ", "says 2",
                 "global rank 2 on ", "says 3");
    told.arrive();
  }));
}

TEST_CASE("ranks that never come are listed on every rank that did, at the earliest deadline") {
  const HeldPort port;
  const int hasty = GENERATE(0, 2);
  require_all_ok(run_processes(2, [&](int index) {
    const int rank = index * 2;
    EXPECT_ERROR(join(port, rank, 7, Spread::one_host, rank == hasty ? absl::Seconds(1) : absl::InfiniteDuration()),
                 kDeadlineExceeded, "global ranks 1, 3-6 did not come", "2 of 7");
  }));
  EXPECT_ERROR(join(port, 1, 2, Spread::one_host, absl::Milliseconds(20)), kDeadlineExceeded,
               "global rank 0 did not come", port.address());
}

TEST_CASE("when rank 0 dies at start-up every survivor is told so, and on which host") {
  const HeldPort port;
  const std::vector<Outcome> outcomes = run_processes(4, [&](int rank) {
    if (rank != 0) {
      return EXPECT_ERROR(join(port, rank, 5, Spread::many_hosts), kUnavailable,
                          "global rank 0 on " + own_host_name() + " went away during rendezvous");
    }
    // The last seat stays empty, and the host is killed once it has seated the others.
    [[maybe_unused]] const auto killer = std::async(std::launch::async, [&] {
      eventually([&] { return answered_connections() == 3; });
      raise(SIGKILL);
    });
    EXPECT_OK(join(port, 0, 5, Spread::many_hosts));
  });
  CHECK(outcomes[0].signal == SIGKILL);
  require_all_ok({outcomes.begin() + 1, outcomes.end()});
}

TEST_CASE("another rank that goes away during rendezvous is named") {
  const HeldPort port;
  const Gate gone;
  require_all_ok(run_processes(3, [&](int rank) {
    if (rank == 2) {
      take_seat(port, 2, 3);
      return gone.arrive();
    }
    if (rank == 1) gone.await(1);
    EXPECT_ERROR(join(port, rank, 3), kUnavailable, "global rank 2 on node7 went away during rendezvous");
  }));
}

TEST_CASE("a port that another program holds is reported as such") {
  const FileDescriptor listener = inheritable_listener();
  const std::string address = "127.0.0.1:" + std::to_string(Endpoint::near_end(listener).port());
  require_all_ok(run_processes(4, [&](int index) {
    if (index % 2 == 0) {
      return EXPECT_ERROR(join_at(address, GlobalRank(index / 2), 2, {}, kPatience), kFailedPrecondition, address,
                          "port");
    }
    FileDescriptor client;
    eventually([&] { return (client = internal::accept_from(listener)).valid(); });
    const std::string reply = "HTTP/1.1 400 Bad Request\r\n\r\n";
    EXPECT(write(client.get(), reply.data(), reply.size()) > 0);
  }));
}

TEST_CASE("rank 0 says so when it may not open a connection for each rank") {
  const HeldPort port;
  require_all_ok(run_processes(3, [&](int rank) {
    if (rank != 0) return EXPECT(!join(port, rank, 3).ok());
    std::vector<FileDescriptor> hoard;
    limit_open_files(64);
    while (hoard.emplace_back(dup(STDOUT_FILENO)).valid()) continue;
    hoard.resize(hoard.size() - 5);  // Room for two listeners, a poller and one guest.
    EXPECT_ERROR(join(port, 0, 3), kResourceExhausted, "each of 3 ranks", "ulimit -n");
  }));
}

TEST_CASE("noise, silence and a rank with another token neither join nor disturb the meeting") {
  const HeldPort port;
  require_all_ok(run_processes(2, [&](int rank) {
    const auto join_with = [&](int as, const std::string& token) {
      return join_at(port.address(), GlobalRank(as), 2, {.token = token}, kPatience);
    };
    std::vector<FileDescriptor> silent;
    if (rank == 1) {
      silent = pester(Endpoint::loopback(port.number()));
      for (const char* token : {"", "secreT"}) EXPECT_ERROR(join_with(1, token), kPermissionDenied, "MESHCOMM_TOKEN");
      EXPECT_ERROR(join_with(0, "another job"), kFailedPrecondition, "another job or program holds the port");
    }
    use(join_with(rank, "secret"));
  }));
}

TEST_CASE("noise, silence and a wrong secret do not disturb the control links") {
  const Spread spread = GENERATE(Spread::one_host, Spread::many_hosts);
  const Gate pestered;
  require_all_ok(run_planes(2, spread, [&](ControlPlane& plane, int rank) {
    plane.start({});
    const internal::Member& peer = plane.members()[1 - rank];
    const Endpoint endpoint =
        spread == Spread::one_host ? Endpoint::abstract(peer.socket_name) : Endpoint::loopback(peer.port);
    const std::vector<FileDescriptor> silent = pester(endpoint);

    FrameSocket forger(connect_when_listening(endpoint));
    forger.queue(
        {FrameKind::hello, internal::Encoder().text(std::string(32, '0')).number(rank).number(1 - rank).take()});
    forger.queue({FrameKind::message, "forged", "greeting"});
    forger.flush();
    eventually([&] {
      EXPECT(!forger.receive(internal::kFrameLimit));
      return forger.ended();
    });
    pestered.arrive();
    pestered.await(2);
    greet_all(plane);
  }));
}

}  // namespace
}  // namespace meshcomm::test
