#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/rendezvous/cpu_mask.h"
#include "meshcomm/tools/core_binding.h"
#include "meshcomm/tools/job.h"
#include "tests/tools/commands.h"

namespace meshcomm::test {
namespace {

// Script lines by which rank 0 goes on only once rank 1 has reached them.
constexpr char kMeet[] =
    R"(touch "$SCRATCH/$RANK"; while [ $RANK = 0 ] && [ ! -e "$SCRATCH/1" ]; do sleep 0.01; done; )";

// As `meshcomm run` would, but with a report time that a busy machine does not use up.
Outcome run_patiently(const Words& command, int size, absl::Duration report_time) {
  return run_processes(1, [&](int) {
    setenv("MESHCOMM_DEVICE", "cpu", 1);
    const internal::JobResult result = VALUE(internal::run_job(
        {.command = command, .size = size, .report_time = report_time, .term_time = absl::Seconds(30)}));
    std::cerr << result.describe();
    _exit(result.exit_code());
  })[0];
}

// Waits for the processes whose numbers are in `file` to end.
void check_all_end(const std::string& file, int count) {
  std::ifstream pids(file);
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  for (std::string pid; pids >> pid; --count) {
    const auto is_alive = [&] {
      std::string state;
      std::ifstream("/proc/" + pid + "/stat") >> state >> state >> state;
      return !state.empty() && state != "Z";
    };
    while (is_alive() && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(5));
    CHECK(!is_alive());
  }
  CHECK(count == 0);
}

TEST_CASE("the command gives its version and help, and names a subcommand that it lacks") {
  check_outcome(meshcomm({"--version"}), 0, {"meshcomm 0."});
  check_outcome(meshcomm({"--help"}), 0, {"  run "});
  check_outcome(meshcomm({"run", "--help"}), 0, {"meshcomm run -n N PROGRAM [ARGS...]"});
  check_outcome(meshcomm({}), 2, {"Usage:"});
  check_outcome(meshcomm({"walk"}), 2, {"no command \"walk\""});
}

TEST_CASE("ranks get torchrun's variables, over any that were set") {
  const Outcome outcome = run_script(
      2,
      "echo $RANK $LOCAL_RANK $ROLE_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $ROLE_WORLD_SIZE $GROUP_RANK $GROUP_WORLD_SIZE "
      "$MASTER_ADDR $TORCHELASTIC_RESTART_COUNT $TORCHELASTIC_USE_AGENT_STORE $OMP_NUM_THREADS ${#MESHCOMM_TOKEN}",
      {"RANK=9", "TORCHELASTIC_USE_AGENT_STORE=True", "OMP_NUM_THREADS=", "MESHCOMM_TOKEN="});
  CHECK(sorted_lines(outcome.output) ==
        Words{"0 0 0 2 2 2 0 1 127.0.0.1 0 False 1 32", "1 1 1 2 2 2 0 1 127.0.0.1 0 False 1 32"});
  CHECK(run_script(2, "echo $OMP_NUM_THREADS $MESHCOMM_TOKEN", {"OMP_NUM_THREADS=5", "MESHCOMM_TOKEN=mine"}).output ==
        "5 mine\n5 mine\n");
}

TEST_CASE("arguments reach the program untouched") {
  const Words arguments = {"-n", "7", "--help", "--", "", "a  b", "run", "[x,y]", "$HOME", "--version", "++", "-h"};
  for (Words command : {Words{"run", "-n", "1"}, Words{"run", "-n1", "--"}}) {
    command.insert(command.end(), {"printf", "<%s>"});
    command.insert(command.end(), arguments.begin(), arguments.end());
    CHECK(meshcomm(command).output == "<-n><7><--help><--><><a  b><run><[x,y]><$HOME><--version><++><-h>");
  }
}

TEST_CASE("a bad flag or program gets one line that names it") {
  const Scratch scratch;
  std::ofstream(scratch.file("plain")) << "#!/bin/sh\n";
  std::ofstream(scratch.file("dos")) << "#!/bin/sh\r\n";
  std::filesystem::permissions(scratch.file("dos"), std::filesystem::perms::owner_all);
  const std::tuple<Words, int, std::string> cases[] = {
      {{"run", "true"}, 2, "-n 4"},
      {{"run", "-n"}, 2, "-n"},
      {{"run", "-n", "2"}, 2, "give the program"},
      {{"run", "-n", "0", "true"}, 2, "-n is \"0\""},
      {{"run", "-n", "two", "true"}, 2, "-n is \"two\""},
      {{"run", "-n", "99999999999", "true"}, 2, "from 1 to 4096"},
      {{"run", "--nnodes", "1:4", "true"}, 2, "--nnodes is \"1:4\""},
      {{"run", "--nnodes=2", "--node_rank=2", "true"}, 2, "--node-rank is \"2\". Give a whole number from 0 to 1"},
      {{"run", "--nnodes=2", "--master-port=0", "true"}, 2, "--master-port is \"0\""},
      {{"run", "-n1", "--master-addr", "node1:80", "true"}, 2, "--master-addr is \"node1:80\""},
      {{"run", "-n1", "--max-restarts=-1", "true"}, 2, "--max-restarts is \"-1\""},
      {{"run", "--ranks", "2", "true"}, 2, "no flag --ranks"},
      {{"run", "-n", "3", "no-such-program"}, 127, "\"no-such-program\": it is not on PATH"},
      {{"run", "-n", "3", scratch.file("absent")}, 127, "no such file"},
      {{"run", "-n", "3", scratch.file("plain")}, 126, "not executable"},
      {{"run", "-n", "3", scratch.file("dos")}, 126, "carriage return"},
      {{"run", "-n", "3", scratch.file("")}, 126, "directory"},
  };
  for (const auto& [arguments, exit_code, part] : cases) {
    const Outcome outcome = meshcomm(arguments);
    check_outcome(outcome, exit_code, {"meshcomm run: ", part});
    CHECK(sorted_lines(outcome.output).size() == 1);
  }
}

TEST_CASE("jobs that start at once each form their own worlds, also behind a shell") {
  const Outcome outcome = run_program(
      {"sh", "-c", R"(for job in 1 2 3; do "$0" run -n 2 sh -c '"$0"; exit $?' "$1" & done; "$0" run -n 3 "$1"; wait)",
       MESHCOMM_COMMAND, SCRIPTED_RANK});
  CHECK(sorted_lines(outcome.output) ==
        Words{"0 of 2", "0 of 2", "0 of 2", "0 of 3", "1 of 2", "1 of 2", "1 of 2", "1 of 3", "2 of 3"});
}

TEST_CASE("a program runs unchanged under Open MPI's mpirun") {
  if (!absl::StrContains(run_program({"mpirun", "--version"}).output, "Open MPI")) {
    WARN("skipped: Open MPI is not installed");
    return;
  }
  check_outcome(run_program({"mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3", SCRIPTED_RANK}), 0,
                {"0 of 3\n", "1 of 3\n", "2 of 3\n"});
}

TEST_CASE("the rank that failed first is blamed, even if it exits after those that followed it") {
  for (int repeat = 0; repeat < 3; ++repeat) {
    check_outcome(meshcomm({"run", "-n", "4", SCRIPTED_RANK, "crash"}, {"MESHCOMM_DEVICE=cpu"}), 128 + SIGKILL,
                  {"run: rank 1 ", "failed first: it was killed by SIGKILL."});
    for (const char* how : {"close", "abort"}) {
      check_outcome(run_patiently({SCRIPTED_RANK, how}, 4, absl::Minutes(1)), 7,
                    {"rank 1 (pid ", "failed first: it exited with code 7."});
    }
  }
}

TEST_CASE("after a failure the others may report, and are then stopped") {
  const Scratch scratch;
  const std::string script = "trap 'echo terminated; exit 9' TERM; " + std::string(kMeet) + R"(
      [ $RANK = 0 ] && exit 3
      sleep 0.05; echo reported; kill -STOP $$; sleep 100)";
  check_outcome(run_patiently({"env", scratch.variable(), "sh", "-c", script}, 2, absl::Seconds(5)), 3,
                {"reported\nterminated\n", "rank 0 ", "exited with code 3. Stopped 1 rank."});
  CHECK(internal::JobSpec().report_time == absl::Seconds(1));
}

TEST_CASE("a failed job is restarted as often as allowed, and not after a signal") {
  const auto run = [](const std::string& restarts, const std::string& script) {
    return meshcomm({"run", "-n2", "--max-restarts", restarts, "sh", "-c", script, SCRIPTED_RANK},
                    {"MESHCOMM_DEVICE=cpu"});
  };
  const std::string crash_twice = R"([ $TORCHELASTIC_RESTART_COUNT -lt 2 ] && exec "$0" crash; exec "$0")";
  check_outcome(run("5", crash_twice), 0, {"run: rank 1 ", "Restart 1 of 5.", "Restart 2 of 5.", "0 of 2", "1 of 2"});
  check_outcome(run("1", crash_twice), 128 + SIGKILL, {"Restart 1 of 1."});
  const Outcome signalled = run("1", "kill -TERM $PPID; sleep 100");
  check_outcome(signalled, 128 + SIGTERM, {"got SIGTERM"});
  CHECK(!absl::StrContains(signalled.output, "Restart"));
}

TEST_CASE("tagged output keeps each rank's lines whole and on their own stream") {
  const std::string script = R"(printf 'in '; sleep 0.05; echo parts; echo error >&2; seq 30000; printf 'a\rb\r\nend')";
  const auto run_with = [&](const std::string& redirection) {
    return run_program(
        {"sh", "-c", R"("$0" run -n 2 --tag-output sh -c "$1" )" + redirection, MESHCOMM_COMMAND, script});
  };
  CHECK(sorted_lines(run_with(">/dev/null").output) == Words{"[0] error", "[1] error"});
  std::string expected;
  for (const std::string tag : {"[0] ", "[1] "}) {
    for (const char* line : {"in parts\n", "a\n", "b\n", "end\n"}) expected += tag + line;
    for (int line = 1; line <= 30000; ++line) expected += tag + std::to_string(line) + "\n";
  }
  const bool is_whole = sorted_lines(run_with(R"(2>/dev/null | tr '\r' '\n')").output) == sorted_lines(expected);
  CHECK(is_whole);
}

TEST_CASE("cores are dealt whole, NUMA node by NUMA node, from those that are allowed") {
  // Two nodes of four cores, numbered alternately, whose second threads are CPUs 8 to 15.
  const Scratch machine;
  internal::Cpus all;
  for (int cpu = 0; cpu < 16; ++cpu) {
    const std::string folder = machine.file("cpu" + std::to_string(cpu));
    std::filesystem::create_directories(folder + "/node" + std::to_string(cpu % 2));
    std::filesystem::create_directories(folder + "/topology");
    std::ofstream(folder + "/topology/thread_siblings_list") << cpu % 8 << "," << cpu % 8 + 8 << "\n";
    all.push_back(cpu);
  }
  using Shares = std::vector<internal::Cpus>;
  const auto deal = [&](const internal::Cpus& cpus, int ranks) {
    return internal::deal_cores(cpus, ranks, machine.file(""));
  };
  CHECK(deal(all, 1) == Shares{all});
  CHECK(deal(all, 3) == Shares{{0, 2, 8, 10}, {4, 6, 12, 14}, {1, 3, 5, 7, 9, 11, 13, 15}});
  CHECK(deal({0, 1, 2, 4, 8}, 4) == Shares{{0, 8}, {2}, {4}, {1}});
  CHECK(deal({0, 1, 8}, 4) == Shares{{0, 8}, {0, 8}, {1}, {1}});
  CHECK(deal({20, 21}, 2) == Shares{{20}, {21}});
}

TEST_CASE("bound ranks run on their share of the launcher's own CPUs") {
  const std::string script =
      "echo $RANK $(nproc) $(grep Cpus_allowed_list /proc/self/status | grep -o '[0-9]*' | head -1)";
  const Outcome outcome =
      meshcomm({"run", "-n2", "--bind-to-cores", "env", "-u", "OMP_NUM_THREADS", "sh", "-c", script});
  Words expected;
  for (const internal::Cpus& cpus : internal::deal_cores(internal::allowed_cpus(), 2)) {
    expected.push_back(absl::StrCat(expected.size(), " ", cpus.size(), " ", cpus.front()));
  }
  CHECK(sorted_lines(outcome.output) == expected);
}

TEST_CASE("a rank that ignores SIGTERM is killed") {
  const Scratch scratch;
  require_all_ok(run_processes(1, [&](int) {
    setenv("SCRATCH", scratch.file("").c_str(), 1);
    const std::string script =
        R"(trap '' TERM; sleep 100 & echo $$ $! >>"$SCRATCH/pids"; )" + std::string(kMeet) + "[ $RANK = 1 ] && wait";
    const internal::JobResult result = VALUE(internal::run_job(
        {.command = {"sh", "-c", script}, .size = 2, .report_time = {}, .term_time = absl::Milliseconds(50)}));
    EXPECT_EQ(result.exit_code(), 1);
    EXPECT_EQ(result.stopped_ranks, 1);
  }));
  check_all_end(scratch.file("pids"), 4);
}

TEST_CASE("signals are passed on to every rank") {
  const auto [name, number] =
      GENERATE(std::pair("INT", SIGINT), std::pair("TERM", SIGTERM), std::pair("USR1", SIGUSR1));
  const std::string signal = name;
  const auto run_and_signal = [&](const std::string& trap) {
    const Scratch scratch;
    return run_script(2, trap + kMeet + "[ $RANK = 0 ] && kill -" + signal + " $PPID; while :; do sleep 0.01; done",
                      {scratch.variable()});
  };
  check_outcome(run_and_signal("trap 'echo saved $RANK; exit 0' " + signal + "; "), 0, {"saved 0", "saved 1"});
  check_outcome(run_and_signal(""), 128 + number, {"SIG" + signal});
}

TEST_CASE("nothing that a rank started outlives the launcher, however that ends") {
  const Scratch scratch;
  const bool killed = GENERATE(false, true);
  // `timeout` moves to a process group of its own.
  const std::string start = R"(sleep 100 & first=$!; timeout 100 sleep 100 & echo $$ $first $! >>"$SCRATCH/pids"; )";
  const Outcome outcome =
      run_script(2, start + kMeet + (killed ? "[ $RANK = 0 ] && kill -KILL $PPID; wait" : ""), {scratch.variable()});
  CHECK(outcome.exit_code == 0);
  CHECK(outcome.signal == (killed ? SIGKILL : 0));
  check_all_end(scratch.file("pids"), 6);
}

}  // namespace
}  // namespace meshcomm::test
