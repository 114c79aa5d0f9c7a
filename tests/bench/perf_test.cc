// What the *_perf programs print, not how fast they are.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "bench/perf/collectives.h"
#include "bench/perf/driver.h"
#include "tests/support/catch.h"
#include "tests/support/checks.h"
#include "tests/support/processes.h"

namespace meshcomm::test {
namespace {

using Words = std::vector<std::string>;

Outcome run_perf(int ranks, const std::string& command) {
  Words words = absl::StrSplit(command, ' ');
  words[0] = PROGRAMS + words[0];
  words.insert(words.begin(), {PROGRAMS "meshcomm", "run", "-n", std::to_string(ranks)});
  return run_program(words, {"MESHCOMM_DEVICE=cpu"});
}

// Of each data row: size, count, type, redop, root and both #wrong.
std::vector<Words> facts(const Outcome& outcome) {
  require_all_ok({outcome});
  std::vector<Words> rows;
  for (const absl::string_view line : absl::StrSplit(outcome.output, '\n', absl::SkipEmpty())) {
    if (line[0] == '#') continue;
    const Words fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    EXPECT_EQ(fields.size(), 13);
    rows.push_back({fields[0], fields[1], fields[2], fields[3], fields[4], fields[8], fields[12]});
  }
  return rows;
}

bool says(const Outcome& outcome, const std::string& text) { return outcome.output.find(text) != std::string::npos; }

TEST_CASE("broadcast_perf prints a checked row for each root and size") {
  const Outcome outcome = run_perf(2, "broadcast_perf -b 8 -e 64k -f 1024 -r -1 -d half -g 1 -n 2 -u 1");
  EXPECT_EQ(facts(outcome), std::vector<Words>{{"8", "4", "half", "none", "0", "0", "0"},
                                               {"8192", "4096", "half", "none", "0", "0", "0"},
                                               {"8", "4", "half", "none", "1", "0", "0"},
                                               {"8192", "4096", "half", "none", "1", "0", "0"}});
  CHECK(says(outcome, "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : "));
  CHECK(says(outcome, "# Collective test concluded: broadcast_perf\n"));
}

TEST_CASE("all_gather_perf runs on the groups along a mesh dim") {
  EXPECT_EQ(facts(run_perf(8, "all_gather_perf -b 100 -e 2M -i 1M -n 2 --mesh dp=2,tp=4 --dim tp")),
            std::vector<Words>{{"64", "4", "float", "none", "-1", "0", "0"},
                               {"1048640", "65540", "float", "none", "-1", "0", "0"}});
  EXPECT_EQ(facts(run_perf(1, "all_gather_perf --minbytes 8 --maxbytes 8 -c 0 --memory Plain")),
            std::vector<Words>{{"0", "0", "float", "none", "-1", "N/A", "N/A"}});
}

TEST_CASE("every program of the family checks its own kind of result") {
  using Rows = std::vector<Words>;
  const std::pair<std::string, Rows> cases[] = {
      {"all_reduce_perf -d bfloat16 -o all",
       {{"9600", "4800", "bfloat16", "sum", "-1", "0", "0"},
        {"9600", "4800", "bfloat16", "prod", "-1", "0", "0"},
        {"9600", "4800", "bfloat16", "min", "-1", "0", "0"},
        {"9600", "4800", "bfloat16", "max", "-1", "0", "0"},
        {"9600", "4800", "bfloat16", "avg", "-1", "0", "0"}}},
      {"reduce_scatter_perf -d int8 -o AVG", {{"9600", "3200", "int8", "avg", "-1", "0", "0"}}},
      {"reduce_perf -r 2 -d f8e5m2", {{"9600", "9600", "f8e5m2", "sum", "2", "0", "0"}}},
      {"alltoall_perf --memory plain", {{"9600", "800", "float", "none", "-1", "0", "N/A"}}},
      {"gather_perf -r 1", {{"9600", "800", "float", "none", "1", "0", "0"}}},
      {"scatter_perf -r 1 -o max", {{"9600", "800", "float", "none", "1", "0", "0"}}},
      {"sendrecv_perf", {{"9600", "2400", "float", "none", "-1", "0", "N/A"}}}};
  for (const auto& [command, rows] : cases) EXPECT_EQ(facts(run_perf(3, command + " -b 9600 -e 9600 -n 2")), rows);
}

TEST_CASE("the JSON file has the table's rows, and one that cannot be written fails the run") {
  const std::string path = "rows-" + std::to_string(getpid()) + ".json";
  const Outcome outcome = run_perf(2, "alltoall_perf -b 64 -e 128 -f 2 -n 2 -J " + path);
  const nlohmann::json file = nlohmann::json::parse(std::ifstream(path));
  std::filesystem::remove(path);
  CHECK(file.at("name") == "alltoall_perf");
  std::vector<Words> rows;
  for (const nlohmann::json& row : file.at("results")) {
    CHECK(row.at("out_of_place").at("time") > 0);
    rows.push_back({row.at("size").dump(), row.at("count").dump(), row.at("type"), row.at("redop"),
                    row.at("root").dump(), row.at("out_of_place").at("nwrong").dump(),
                    row.at("in_place").at("nwrong").is_null() ? "N/A" : "a number"});
  }
  CHECK(rows.size() == 2);
  EXPECT_EQ(rows, facts(outcome));

  const Outcome refused = run_perf(2, "alltoall_perf -b 64 -e 64 -n 2 -J absent/" + path);
  CHECK(refused.exit_code != 0);
  CHECK(says(refused, "could not write absent/" + path));
}

TEST_CASE("host_perf refuses a bare all-reduce that would spin without a core for each of two ranks") {
  for (const auto& [ranks, cause] : {std::pair{2, "need --bind-to-cores"}, {3, "needs 2 ranks on one host"}}) {
    const Outcome outcome = run_perf(ranks, "host_perf bare");
    INFO(outcome.output);
    CHECK(outcome.exit_code != 0);
    CHECK(says(outcome, cause));
  }
}

TEST_CASE("data that does not arrive is counted and fails the run") {
  bench::Collective idle = bench::collective_of(GENERATE("all_gather_perf", "all_reduce_perf"));
  idle.run = [](const bench::Call&) { return absl::OkStatus(); };
  const Outcome outcome = run_processes(1, [&](int) {
    const char* arguments[] = {"idle_perf", "-b", "64", "-e", "64"};
    EXPECT_EQ(bench::perf_main(idle, 5, const_cast<char**>(arguments)), 1);
  })[0];
  require_all_ok({outcome});
  CHECK(says(outcome, "# Out of bounds values : 16 FAILED"));
}

TEST_CASE("a bad flag, mesh or root gets one message that names it") {
  const std::pair<std::string, std::string> cases[] = {
      {"-b lots", "--minbytes"},         {"-b 2M -e 1M", "is above --maxbytes"},
      {"-b 0 -e 8 -f 2", "never grow"},  {"-n 0", "--iters"},
      {"-g 2", "only 1 is supported"},   {"-d int4", "\"int4\" is not a dtype"},
      {"--sideways", "--sideways"},      {"-r 2", "GroupRank(2) is out of range"},
      {"--mesh tp=3", "tp=3"},           {"--mesh dp=1,tp=2", "Say with --dim"},
      {"--mesh tp=2 --dim pp", "\"pp\""}};
  for (const auto& [flags, cause] : cases) {
    const Outcome outcome = run_perf(2, "broadcast_perf " + flags);
    INFO(outcome.output);
    CHECK((outcome.exit_code != 0 && outcome.signal == 0));
    CHECK(says(outcome, cause));
    CHECK(outcome.output.find("broadcast_perf: ") == outcome.output.rfind("broadcast_perf: "));
  }
}

}  // namespace
}  // namespace meshcomm::test
