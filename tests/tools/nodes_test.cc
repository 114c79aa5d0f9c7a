// `meshcomm run` on several nodes, which here are launchers on loopback that count as different hosts.
#include <csignal>

#include "absl/strings/str_cat.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/tools/job.h"
#include "tests/tools/commands.h"

namespace meshcomm::test {
namespace {

using internal::Endpoint;

// Runs a launcher for each of `flags` at once. In `script`, $0 is the scripted rank.
std::vector<Outcome> run_nodes(const Words& flags, const std::string& script, const char* timeout = "60s") {
  const internal::FileDescriptor port = internal::hold_port(Endpoint::loopback(0));
  const int number = Endpoint::near_end(port).port();
  return run_processes(flags.size(), [&](int node) {
    const std::string command =
        absl::StrCat("exec env MESHCOMM_DEVICE=cpu MESHCOMM_TOKEN= MESHCOMM_TIMEOUT=", timeout,
                     " MESHCOMM_HOST_ID=", node, R"( "$0" run --nnodes=)", flags.size(), " --node_rank ", node,
                     " --master-addr localhost --master_port=", number, " ", flags[node], R"( sh -c "$1" "$2")");
    execlp("sh", "sh", "-c", command.c_str(), MESHCOMM_COMMAND, script.c_str(), SCRIPTED_RANK, nullptr);
  });
}

TEST_CASE("nodes with different numbers of ranks form one world, with one run id and token") {
  const std::vector<Outcome> nodes = run_nodes(
      {"--nproc-per-node 2", "", "--nproc_per_node=3"},
      R"sh(echo $("$0") $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $TORCHELASTIC_RUN_ID$MESHCOMM_TOKEN)sh");
  require_all_ok(nodes);
  const std::string shared = nodes[1].output.substr(nodes[1].output.rfind(' '), 65);
  REQUIRE(shared.size() == 65);
  CHECK(sorted_lines(nodes[0].output) == Words{"0 of 6 0/2 0/3" + shared, "1 of 6 1/2 0/3" + shared});
  CHECK(sorted_lines(nodes[1].output) == Words{"2 of 6 0/1 1/3" + shared});
  CHECK(sorted_lines(nodes[2].output) ==
        Words{"3 of 6 0/3 2/3" + shared, "4 of 6 1/3 2/3" + shared, "5 of 6 2/3 2/3" + shared});
}

TEST_CASE("every node names the same first failure, and exits with its code") {
  const auto [how, code] = GENERATE(std::pair("crash", 128 + SIGKILL), std::pair("close", 7), std::pair("abort", 7));
  for (const Outcome& node : run_nodes({"-n1", "-n1", "-n2"}, absl::StrCat(R"(exec "$0" )", how))) {
    check_outcome(node, code, {"run: rank 1 (pid ", " on ", ") failed first", "3 ranks failed after it."});
  }
}

TEST_CASE("all nodes restart together, even one whose ranks had finished") {
  const std::vector<Outcome> nodes =
      run_nodes({"--max-restarts 3", "--max_restarts 3"},
                R"([ $TORCHELASTIC_RESTART_COUNT = 2 ] && exec "$0"; [ $TORCHELASTIC_RESTART_COUNT != $RANK ])");
  for (int node = 0; node < 2; ++node) {
    check_outcome(nodes[node], 0, {"run: rank 0 ", "run: rank 1 ", "Restart 2 of 3.", absl::StrCat(node, " of 2\n")});
  }
}

TEST_CASE("a failure stops the ranks of other nodes, though they are in no world") {
  const internal::FileDescriptor port = internal::hold_port(Endpoint::loopback(0));
  const int number = Endpoint::near_end(port).port();
  require_all_ok(run_processes(3, [&](int node) {
    const internal::JobResult result =
        VALUE(internal::run_job({.command = {"sh", "-c", "[ $RANK = 2 ] && exit 5; exec sleep 100"},
                                 .report_time = {},
                                 .node_count = 3,
                                 .node_rank = node,
                                 .master_port = number}));
    EXPECT_EQ(result.exit_code(), 5);
    EXPECT_EQ(result.stopped_ranks, 2);
  }));
}

TEST_CASE("a launcher that goes away is named, and the job is not restarted") {
  const int lost = GENERATE(0, 2);
  const auto [signal, how] = GENERATE(std::pair("KILL", "died"), std::pair("TERM", "it got SIGTERM"));
  const std::vector<Outcome> nodes =
      run_nodes(Words(3, "--max-restarts 1"),
                absl::StrCat(R"("$0"; [ $RANK != )", lost, " ] || { kill -", signal, " $PPID; exec sleep 100; }"));
  for (int node = 0; node < 3; ++node) {
    if (node != lost) check_outcome(nodes[node], 1, {absl::StrCat("the launcher of node ", lost, " on "), how});
    CHECK(!absl::StrContains(nodes[node].output, "Restart"));
  }
}

TEST_CASE("launchers that cannot agree all say why, and start nothing") {
  const std::pair<Words, std::string> cases[] = {
      {{"", "--max-restarts 2"}, "--max-restarts is 0 on node 0 and 2 on node 1"},
      {{"", "--nnodes 3"}, "nodes disagree about --nnodes"},
      {{"", "", "--node-rank 1"}, "two processes claim node 1"},
  };
  for (const auto& [flags, message] : cases) {
    for (const Outcome& node : run_nodes(flags, "echo started")) {
      check_outcome(node, 1, {message});
      CHECK(!absl::StrContains(node.output, "started"));
    }
  }
  check_outcome(run_nodes({"--nnodes 3"}, "true", "50ms")[0], 1, {"nodes 1, 2 did not come", "1 of 3 nodes"});
}

}  // namespace
}  // namespace meshcomm::test
