// What takes real interfaces to show, on hosts made of network namespaces.
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/collectives/op_model.h"
#include "tests/support/catch.h"
#include "tests/support/hosts.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

using Family = Hosts::Family;
using Words = std::vector<std::string>;

constexpr int64_t kMiB = 1 << 20;

Job placed_on(const Hosts& hosts, const std::vector<int>& host_of_rank) {
  return {.size = static_cast<int>(host_of_rank.size()),
          .before_joining = [&hosts, host_of_rank](int rank) { hosts.enter(host_of_rank[rank]); }};
}

// What this rank's host received and sent while all ranks made the call.
Hosts::Counters traffic_of(const World& world, const std::function<absl::Status()>& call,
                           const std::string& interface = "eth0") {
  const Hosts::Counters before = Hosts::counters(interface);
  EXPECT_OK(world.group().barrier());
  EXPECT_OK(call());
  EXPECT_OK(world.group().barrier());
  const Hosts::Counters after = Hosts::counters(interface);
  return {after.received - before.received, after.sent - before.sent};
}

// Packet headers, acknowledgements and the odd retransmission are counted too.
void expect_about(int64_t counted, int64_t payload) {
  const Context context(absl::StrCat(counted, " bytes were counted for a payload of ", payload));
  EXPECT(counted >= payload && counted <= payload + payload / 8 + kMiB);
}

// Runs `meshcomm run` on every host, and returns what it printed on the first.
std::string run_on_all(const Hosts& hosts, int ranks_on_each, const Words& program, const Words& environment = {}) {
  const std::vector<Outcome> outcomes = run_processes(hosts.count(), [&](int host) {
    hosts.enter(host);
    Words command = {MESHCOMM_COMMAND,   "run",
                     "--nnodes",         absl::StrCat(hosts.count()),
                     "--node-rank",      absl::StrCat(host),
                     "--master-addr",    hosts.address(0),
                     "--nproc-per-node", absl::StrCat(ranks_on_each)};
    command.insert(command.end(), program.begin(), program.end());
    const Outcome outcome = run_program(command, environment);
    std::fputs(outcome.output.c_str(), stdout);
    EXPECT(outcome.ok());
  });
  require_all_ok(outcomes);
  return outcomes[0].output;
}

TEST_CASE("a 64 MiB broadcast on 2 hosts of 2 ranks crosses the link once") {
  const std::optional<Hosts> hosts = Hosts::create(2);
  if (!hosts) return;
  on_ranks(placed_on(*hosts, {0, 0, 1, 1}), [](const World& world) {
    const bool is_root = world.rank() == GlobalRank(1);
    const Tensor tensor = VALUE(Tensor::from_vector(Bytes(64 * kMiB, is_root ? 7 : 0), {64 * kMiB}));
    const Hosts::Counters traffic = traffic_of(world, [&] { return world.group().broadcast(tensor, GlobalRank(1)); });
    expect_about(traffic.received + traffic.sent, 64 * kMiB);
    EXPECT_EQ(values_of<uint8_t>(VALUE(tensor.narrow(0, 64 * kMiB - 1, 1))), Bytes{7});
  });
}

TEST_CASE("a payload enters each of 3 uneven hosts once, and a group on one host stays off the network") {
  const std::optional<Hosts> hosts = Hosts::create(3);
  if (!hosts) return;
  on_ranks(placed_on(*hosts, {0, 1, 2, 1, 0, 1}), [](const World& world) {
    constexpr int64_t kPiece = 3 * kMiB;
    const ProcessGroup group = world.group();
    const Tensor whole = VALUE(world.empty({world.size() * kPiece}, DType::uint8));
    const Tensor piece = VALUE(whole.narrow(0, world.rank().value() * kPiece, kPiece));
    expect_about(traffic_of(world, [&] { return group.all_gather(piece, whole); }).received,
                 (world.size() - world.local_size()) * kPiece);

    const std::string own_host = VALUE(world.host_of(world.rank()));
    const Hosts::Counters traffic = traffic_of(world, [&] { return group.broadcast(whole, GlobalRank(3)); });
    expect_about(traffic.received, own_host == "host1" ? 0 : whole.nbytes());
    expect_about(traffic.sent, own_host == "host0" ? 0 : whole.nbytes());

    const ProcessGroup local = VALUE(world.new_group(global_ranks(own_host == "host0"   ? std::vector{0, 4}
                                                                  : own_host == "host1" ? std::vector{1, 3, 5}
                                                                                        : std::vector{2})));
    for (const char* interface : {"eth0", "lo"}) {
      expect_about(traffic_of(
                       world, [&] { return local.all_reduce(whole); }, interface)
                       .sent,
                   0);
    }
  });
}

TEST_CASE("traffic takes the interface that reaches rank 0, or the one that is named, over IPv4 and IPv6") {
  const std::optional<Hosts> hosts = Hosts::create(2, GENERATE(Family::ipv4, Family::ipv6));
  if (!hosts) return;
  for (const std::string names : {"", "eth1", " ib0 , eth1,eth0"}) {
    require_all_ok(run_processes(3, [&](int rank) {
      hosts->enter(rank / 2);
      setenv("MESHCOMM_SOCKET_IFNAME", names.c_str(), 1);
      const std::string host = hosts->address(0);
      const World world = VALUE(
          World::connect((absl::StrContains(host, ":") ? "[" + host + "]" : host) + ":29500", GlobalRank(rank), 3));
      const Tensor tensor = VALUE(world.empty({4 * kMiB}, DType::uint8));
      for (const std::string interface : {"eth0", "eth1"}) {
        const Hosts::Counters traffic = traffic_of(
            world, [&] { return world.group().broadcast(tensor, GlobalRank(2)); }, interface);
        expect_about(traffic.received + traffic.sent, (interface == "eth0") == names.empty() ? 4 * kMiB : 0);
      }
      for (const OpKind kind : kDataOps) check_trial(world, world.group(), {.kind = kind, .rows = 10'000});
      EXPECT_OK(world.close());
    }));
  }
}

TEST_CASE("a link that is cut in the middle of a transfer is found, and one that is soon mended does no harm") {
  const std::optional<Hosts> hosts = Hosts::create(2);
  if (!hosts) return;
  const auto body = [&](const World& world) {
    const ProcessGroup group = world.group();
    const Tensor tensor = VALUE(world.empty({kMiB}, DType::uint8));
    const bool cuts = world.rank() == GlobalRank(2);
    EXPECT_OK(group.all_reduce(tensor));
    if (cuts) hosts->cut(1);
    const Work interrupted = VALUE(group.start({op::AllReduce{tensor, tensor}}));
    if (cuts) hosts->mend(1);
    EXPECT_OK(interrupted.wait());

    EXPECT_OK(group.barrier());
    if (cuts) hosts->cut(1);
    absl::Status status;
    while (status.ok()) status = group.all_reduce(tensor);
    EXPECT_ERROR(status, kUnavailable, cuts ? " on host0" : "global rank 2 on host1");
  };
  require_all_ok(run_ranks(placed_on(*hosts, {0, 0, 1}), body));
}

TEST_CASE("the demo runs over 2 hosts of 2 ranks") {
  const std::optional<Hosts> hosts = Hosts::create(2);
  if (!hosts) return;
  const std::string output = run_on_all(*hosts, 2, {EXPORT_WEIGHTS, "--mesh", GENERATE("pp=2,tp=2", "tp=4")});
  INFO(output);
  CHECK(absl::StrContains(output, "\nPassed"));
}

void check_conformance(int host_count, int ranks_on_each, const Words& environment) {
  const std::optional<Hosts> hosts = Hosts::create(host_count);
  if (!hosts) return;
  const std::string folder = VECTORS;
  const Words program = {CONFORMANCE, "--join", folder + "/distribute.jsonl", folder + "/mesh.jsonl",
                         folder + "/redistribute.jsonl"};
  const std::string output = run_on_all(*hosts, ranks_on_each, program, environment);
  INFO(output);
  CHECK(absl::StrContains(output, " passed, 0 failed"));
  CHECK(!absl::StrContains(output, "not run"));
}

TEST_CASE("the conformance vectors pass on 2 hosts and on 3") {
  check_conformance(2, 4, {});
  check_conformance(3, 3, {});
}

#ifdef SIMULATOR
TEST_CASE("the conformance vectors pass on the simulated GPUs of 2 hosts") {
  check_conformance(2, 4, {"MESHCOMM_DEVICE=cuda", "MESHCOMM_NCCL_LIBRARY=" SIMULATOR});
}
#endif

}  // namespace
}  // namespace meshcomm::test
