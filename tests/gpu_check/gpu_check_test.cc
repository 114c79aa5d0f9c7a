// The GPU benchmarks and the packed gpu-check, on the simulator. No time that they print is looked at.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "tests/simulator/simulator.h"
#include "tests/support/catch.h"
#include "tests/support/processes.h"

namespace meshcomm::test {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

void check_text(const std::string& text, const Words& parts) {
  INFO(text);
  for (const std::string& part : parts) CHECK(text.find(part) != std::string::npos);
}

void check_outcome(const Outcome& outcome, int exit_code, const Words& parts) {
  INFO(outcome.output);
  CHECK(outcome.signal == 0);
  CHECK(outcome.exit_code == exit_code);
  check_text(outcome.output, parts);
}

Outcome run_job(int ranks, const std::string& program, const Words& flags, const simulator::Options& options = {}) {
  const std::string bin = BUILD_DIRECTORY "/bin/";
  Words command = {bin + "meshcomm", "run", "-n", std::to_string(ranks), bin + program};
  command.insert(command.end(), flags.begin(), flags.end());
  return run_program(command, simulator::environment(options));
}

TEST_CASE("On GPUs the benchmarks check and time raw NCCL beside meshcomm") {
  const std::string program = GENERATE("all_gather_perf", "broadcast_perf");
  Words flags = {"-b", "64",     "-e",        "64K",   "-f", "32",       "-n",
                 "2",  "--mesh", "dp=2,tp=2", "--dim", "tp", "--device", "cuda"};
  check_outcome(run_job(4, program, flags), 0, {"Simulated GPU", "# raw NCCL", "% of NCCL", "values : 0 OK"});
  check_outcome(run_job(4, program, flags, {.driver = false}), 1, {"no NVIDIA driver"});
  flags.back() = "CPU";
  const Outcome on_cpu = run_job(4, program, flags);
  check_outcome(on_cpu, 0, {"values : 0 OK"});
  CHECK(on_cpu.output.find("NCCL") == std::string::npos);
}

TEST_CASE("gpu_perf times packing and calls, or says why it cannot") {
  check_outcome(run_job(1, "gpu_perf", {"pack", "1"}), 0, {"1 MiB on Simulated GPU", "cudaMemcpy", "65536"});
  check_outcome(run_job(2, "gpu_perf", {"calls"}), 0, {"NCCL and one event record"});
  check_outcome(run_job(1, "gpu_perf", {"calls"}), 1, {"two or more ranks"});
  check_outcome(run_job(1, "gpu_perf", {"pack"}, {.driver = false}), 1, {"no NVIDIA driver"});
  check_outcome(run_job(1, "gpu_perf", {"pack", "lots"}), 2, {"MIB is \"lots\""});
}

#ifdef PACK_SCRIPT
TEST_CASE("A packed folder stands alone, and its report never claims more than was run") {
  struct Folder {
    ~Folder() { fs::remove_all(path); }
    fs::path path = fs::temp_directory_path() / ("meshcomm gpu-check " + std::to_string(getpid()));
  } folder;
  const fs::path packed = folder.path / "packed";
  const auto pack = [](const fs::path& to) { return run_program({"python3", PACK_SCRIPT, BUILD_DIRECTORY, to}); };
  check_outcome(pack(packed), 0, {"Packed"});
  check_outcome(pack(folder.path), 1, {"is in use"});

  const auto check_run = [&](Words flags, int exit_code, const Words& parts) {
    const fs::path report = folder.path / "report";
    flags.insert(flags.begin(), {packed / "gpu-check", "--report", report});
    const bool is_simulated = flags.back() == "--simulate";
    check_outcome(run_program(flags, is_simulated ? Words{} : Words{"CUDA_VISIBLE_DEVICES="}), exit_code, {});
    std::ostringstream text;
    text << std::ifstream(report).rdbuf();
    check_text(text.str(), parts);
  };
  check_run({}, 1, {"NOTHING WAS CHECKED", "NVIDIA driver"});
  check_run({"--only", "all_gather_perf", "--simulate"}, 0,
            {"SIMULATED, PASSED: 2 passed", "no GPU took part", "raw NCCL"});
  check_run({"--only", "captured and replayed", "--simulate"}, 0, {"SIMULATED, PASSED: 2 passed", "test nccl: "});
  check_run({"--only", "on 64 ranks", "--simulate"}, 0, {": 1 passed", "left out: too many ranks"});
  check_run({"--only", "memcheck", "--simulate"}, 3, {"INCOMPLETE", "not run: it needs a real GPU"});
  fs::remove(packed / "bin" / "gpu_perf");
  check_run({"--only", "bench pack", "--simulate"}, 1, {"SIMULATED, FAILED: 1 passed, 1 failed"});

  const Outcome libraries =
      run_program({"ldd", packed / "bin" / "nccl_test"}, {"LD_LIBRARY_PATH=" + (packed / "lib").string()});
  std::istringstream lines(libraries.output);
  int ours = 0;
  for (std::string line; std::getline(lines, line);) {
    if (line.find("absl") == std::string::npos && line.find("meshcomm") == std::string::npos) continue;
    check_text(line, {packed / "lib"});
    ++ours;
  }
  CHECK(ours > 0);
}
#endif

}  // namespace
}  // namespace meshcomm::test
