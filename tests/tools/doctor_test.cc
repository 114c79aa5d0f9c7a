#include "tests/tools/commands.h"
#ifdef WITH_SIMULATOR
#include "tests/simulator/simulator.h"
#endif

namespace meshcomm::test {
namespace {

void check_doctor(std::vector<std::string> environment, int exit_code, const std::vector<std::string>& parts) {
  environment.insert(environment.begin(), "MESHCOMM_DEVICE=");
  check_outcome(meshcomm({"doctor"}, environment), exit_code, parts);
}

TEST_CASE("The doctor describes the machine and tries two ranks") {
  check_doctor({"MESHCOMM_DEVICE=cpu"}, 0,
               {"\nCores ", "\nNetwork ", "\nGloo ", "\nGPUs ", "CPU trial   all-reduce on 2 ranks: OK",
                "skipped: MESHCOMM_DEVICE is cpu"});
}

TEST_CASE("The doctor names a bad setting") {
  check_doctor({"MESHCOMM_TIMEOUT=soon"}, 1, {"FAILED", "MESHCOMM_TIMEOUT"});
}

#ifdef WITH_SIMULATOR
TEST_CASE("The doctor tries as many GPUs as there are, up to two") {
  check_doctor(simulator::environment({.gpus = 3}), 0,
               {"GPUs        3", "cuda:2    Simulated GPU, sm_90", "NCCL        2.28.9, from ",
                "GPU trial   all-reduce on 2 ranks: OK"});
  check_doctor(simulator::environment({.gpus = 1}), 0, {"1 rank, as there is 1 GPU: OK"});
  check_doctor(simulator::environment({.driver = false}), 0, {"no NVIDIA driver", "jobs here run on the CPU"});
}

TEST_CASE("The doctor fails where a job on GPUs would") {
  check_doctor(simulator::environment({.gpus = 2, .nccl_version = 21803}), 1, {"NCCL 2.18.3 is too old", "FAILED"});
  check_doctor(simulator::environment({.gpus = 1, .nccl_version = 21803}), 1, {"NCCL 2.18.3 is too old", "FAILED"});
  check_doctor({"MESHCOMM_NCCL_LIBRARY=/nowhere/libnccl.so.2"}, 1, {"cannot be loaded", "FAILED"});
  std::vector<std::string> insisting = simulator::environment({.driver = false});
  insisting.emplace_back("MESHCOMM_DEVICE=cuda");
  check_doctor(insisting, 1, {"no NVIDIA driver", "FAILED"});
}
#endif

}  // namespace
}  // namespace meshcomm::test
