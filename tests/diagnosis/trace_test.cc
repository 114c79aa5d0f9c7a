// The flight recorder's files, `meshcomm trace`, and NVTX.
#include <csignal>
#include <fstream>

#include "absl/time/clock.h"
#include "tests/diagnosis/backends.h"
#include "tests/tools/commands.h"

namespace meshcomm::test {
namespace {

Job traced(Backend backend, int size, const std::string& directory) {
  Job job = job_on(backend, size);
  job.before_joining = [=](int rank) {
    choose_backend(backend, rank);
    setenv("MESHCOMM_TRACE", directory.c_str(), 1);
  };
  return job;
}

void check_report(Words arguments, const Words& parts, int exit_code = 0) {
  arguments.insert(arguments.begin(), "trace");
  check_outcome(meshcomm(arguments), exit_code, parts);
}

TEST_CASE("the trace names the first call at which ranks diverged, though they were killed at once") {
  EVERY_BACKEND(backend);
  const Scratch directory;
  run_ranks(traced(backend, 3, directory.file("not yet made")), [](const World& world) {
    const ProcessGroup group = warm_group(world, {0, 1, 2});
    EXPECT_OK(world.group().barrier());
    const Tensor tensor = tensor_of(world, {1}, {1});
    // The root goes on, and learns of it later.
    group.broadcast(tensor, GroupRank(0), {.label = rank_of(world) == 1 ? "bias" : "weight"}).IgnoreError();
    while (group.barrier().ok()) {
    }
    raise(SIGKILL);
  });
  check_report({directory.file(".")},
               {"of 3 ranks", "Failures:\n  global rank", "ranks disagree",
                "The ranks first diverge at collective 2 on a group (global ranks 0,1,2):\n  global rank",
                "label \"weight\")\n", "  global rank 1: broadcast(int64[1]", "label \"bias\")\n"});
}

TEST_CASE("the trace shows which rank left no file, and what a rank outside the failed group did last") {
  EVERY_BACKEND(backend);
  const Scratch directory;
  const Gate ready;
  run_ranks(traced(backend, 3, directory.file(".")), [&](const World& world) {
    const int rank = rank_of(world);
    const ProcessGroup pair = rank < 2 ? warm_group(world, {0, 1}) : ProcessGroup();
    EXPECT_OK(world.group().barrier({.label = "all here"}));
    ready.meet(world);
    if (rank == 0) complete(pair, sum_of_ones(world)).IgnoreError();
    const auto is_written = [](const auto& file) {
      return file.path().string().ends_with("rank2.meshcomm-trace.json");
    };
    while (rank != 1 && std::none_of(std::filesystem::directory_iterator(directory.file(".")), {}, is_written)) {
      absl::SleepFor(absl::Milliseconds(5));
    }
    raise(SIGKILL);
  });
  check_report({directory.file(".")},
               {"No file from global rank 1.", "diverge at collective 2 on a group (global ranks 0,1)",
                "global rank 1: left no file", "global rank 2: finished barrier(label \"all here\")"});
}

TEST_CASE("the trace names the slowest rank and not one that it held up, and makes a timeline") {
  EVERY_BACKEND(backend);
  const Scratch directory;
  on_ranks(traced(backend, 3, directory.file(".")), [](const World& world) {
    const int rank = rank_of(world);
    const ProcessGroup first = rank > 0 ? warm_group(world, {1, 2}) : ProcessGroup();
    const ProcessGroup second = rank < 2 ? warm_group(world, {0, 1}) : ProcessGroup();
    for (int step = 0; step < 3; ++step) {
      if (rank == 2) absl::SleepFor(absl::Milliseconds(150));
      if (rank > 0) EXPECT_OK(first.barrier({.label = "\"</script>\xff"}));
      if (rank < 2) EXPECT_OK(complete(second, sum_of_ones(world)));
    }
    EXPECT_OK(complete_batch(world.group(), {sum_of_ones(world), sum_of_ones(world)}));
  });
  const std::string timeline = directory.file("timeline.json");
  check_report({directory.file("."), "--perfetto", timeline}, {"agree on every call", "The slowest is " + culprit(2)});
  const Outcome checked = run_program({"python3", "-c", R"(
import json, sys
events = json.load(open(sys.argv[1]))["traceEvents"]
ranks = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
slices = [e for e in events if e["ph"] == "X"]
barriers = [e for e in slices if "</script>" in e["name"]]
assert len(ranks) == 3 and len(barriers) == 6, events
assert sum(e["dur"] for e in barriers if "rank 1 " in ranks[e["pid"]]) > 100_000, barriers
assert sum(e["name"].endswith(" and 1 more") for e in slices) == 3, slices
assert min(e["ts"] for e in slices) == 0)",
                                       timeline});
  require_all_ok({checked});
}

TEST_CASE("a recorder that has gone round keeps the last calls, and a rank that is behind is named") {
  const Scratch directory;
  run_ranks(traced(Backend::shared_memory, 2, directory.file(".")), [](const World& world) {
    const Tensor tensor = tensor_of(world, {1}, {1});
    for (int call = 0; call < 5000 + rank_of(world); ++call)
      world.group().broadcast(tensor, GroupRank(0)).IgnoreError();
  });
  check_report({directory.file(".")},
               {"diverge at collective 5001 on the world group", "global rank 0: did not make it"});
}

TEST_CASE("files of version 1 can be read") {
  check_report({TRACE_V1}, {"global rank 0: all_reduce(float32[4], sum, label \"bucket 2\")",
                            "global rank 1: all_reduce(float32[4], sum, label \"bucket 3\")",
                            "The slowest is global rank 1 on node1. It came last to 1 call, and caused 2ms"});
}

TEST_CASE("a file that cannot be read is named, and the rest are merged") {
  const Scratch directory;
  check_report({directory.file(".")}, {"holds no trace", "MESHCOMM_TRACE"}, 1);
  check_report({directory.file("absent")}, {"could not read the directory"}, 1);
  check_report({}, {"DIR"}, 2);
  std::filesystem::copy(TRACE_V1, directory.file("."));
  check_report({directory.file("."), "--perfetto", directory.file(".")}, {"could not write"}, 1);
  const std::string outside = R"({"version":1,"world":"w","rank":2,"size":2,"host":"","written":0,"closed":true,)"
                              R"("failure":"","groups":[]})";
  for (const auto& [text, problem] :
       std::vector<std::pair<std::string, std::string>>{{"", "is damaged"},
                                                        {std::string(100'000, '['), "is damaged"},
                                                        {R"({"version":1})", "is damaged"},
                                                        {outside, "is damaged: a rank"},
                                                        {R"({"version":2})", "has format version 2"}}) {
    std::ofstream(directory.file("bad.meshcomm-trace.json")) << text;
    check_report({directory.file(".")}, {"bad.meshcomm-trace.json " + problem, "first diverge"}, 1);
  }
}

TEST_CASE("a trace directory that cannot be made is an error that names the variable") {
  require_all_ok(run_processes(1, [](int) {
    setenv("MESHCOMM_TRACE", "/dev/null/traces", 1);
    EXPECT_ERROR(World::from_env(), kInvalidArgument, "MESHCOMM_TRACE is \"/dev/null/traces\"");
  }));
}

#ifdef NVTX_PRINTER
TEST_CASE("under a profiler, each call is an NVTX range") {
  EVERY_BACKEND(backend);
  Job job{2};
  job.before_joining = [&](int rank) {
    choose_backend(backend, rank);
    setenv("NVTX_INJECTION64_PATH", NVTX_PRINTER, 1);
  };
  const std::vector<Outcome> outcomes = run_ranks(job, [](const World& world) {
    EXPECT_OK(world.group().barrier({.label = "first"}));
    EXPECT_OK(complete_batch(world.group(), {sum_of_ones(world), sum_of_ones(world)}));
  });
  require_all_ok(outcomes);
  const std::string group = " on the world group (global ranks 0,1)\npop\n";
  CHECK(outcomes[0].output == "domain meshcomm\npush barrier(label \"first\")" + group + "push all_reduce(int64[4]" +
                                  (backend == Backend::nccl ? " on cuda" : "") + ", sum) and 1 more" + group);
}
#endif

}  // namespace
}  // namespace meshcomm::test
