// Choosing a device, loading NCCL, and making and ending communicators.
#include <dlfcn.h>

#include <csignal>
#include <thread>

#include "absl/time/clock.h"
#include "meshcomm/backends/nccl/nccl_api.h"
#include "meshcomm/collectives/nccl_access.h"
#include "meshcomm/core/cuda/device_choice.h"
#include "tests/collectives/op_model.h"
#include "tests/nccl/gpus.h"

namespace meshcomm::test {
namespace {

void in_process(const simulator::Options& options, const std::function<void()>& body) {
  require_all_ok(run_processes(1, [&](int) {
    simulator::install(options);
    body();
  }));
}

absl::StatusOr<Device> choose(int local_rank, int local_size, std::optional<Device> wanted = {}) {
  return internal::choose_device(wanted, {}, local_rank, local_size, {GlobalRank(0), {internal::LogLevel::off}});
}

TEST_CASE("each rank of a host gets a GPU of its own, or is told what to do") {
  in_process({.gpus = 2}, [] {
    EXPECT_EQ(VALUE(choose(1, 2)), Device::cuda(1));
    EXPECT_EQ(VALUE(choose(1, 8, Device::cpu())), Device::cpu());
    EXPECT_ERROR(choose(0, 3), kFailedPrecondition, "3 ranks but 2 GPUs", "MESHCOMM_DEVICE=cpu");
    EXPECT_ERROR(choose(0, 1, Device::cuda(2)), kInvalidArgument, "no cuda:2", "0 to 1");
    EXPECT_ERROR(Tensor::empty({1}, DType::int8, Device::cuda(2)), kInvalidArgument, "no cuda:2");
    setenv("NCCL_HOSTID", "posing", 1);
    EXPECT_EQ(VALUE(choose(2, 3)), Device::cuda(0));
  });
  in_process({.gpus = 8}, [] {
    setenv("CUDA_VISIBLE_DEVICES", "5", 1);
    EXPECT_EQ(VALUE(choose(5, 8)), Device::cuda(0));
  });
}

TEST_CASE("with no driver a world is on the CPU, unless it was told otherwise") {
  in_process({.driver = false}, [] {
    EXPECT_EQ(VALUE(World::from_env()).device(), Device::cpu());
    EXPECT_ERROR(World::from_env({Device::cuda(0)}), kFailedPrecondition, "no NVIDIA driver", "Install");
    EXPECT_ERROR(Tensor::empty({1}, DType::int8, Device::cuda(0)), kFailedPrecondition, "no NVIDIA driver");
    setenv("MESHCOMM_DEVICE", " CUDA ", 1);
    EXPECT_ERROR(World::from_env(), kFailedPrecondition, "no NVIDIA driver");
  });
}

TEST_CASE("a GPU that cannot be used is an error and never the CPU") {
  in_process({}, [] {
    simulator::fail_call("cudaGetDeviceCount", cudaErrorInsufficientDriver);
    EXPECT_ERROR(World::from_env(), kFailedPrecondition, "Update the driver", "MESHCOMM_DEVICE=cpu");
  });
  in_process({.nccl_version = 22501},
             [] { EXPECT_ERROR(World::from_env(), kFailedPrecondition, "NCCL 2.25.1 is too old", "2.26.2 or later"); });
  in_process({}, [] {
    setenv("MESHCOMM_NCCL_LIBRARY", "/no/such/libnccl.so.2", 1);
    EXPECT_ERROR(World::from_env(), kFailedPrecondition, "MESHCOMM_NCCL_LIBRARY", "/no/such/libnccl.so.2");
  });
  in_process({}, [] {
    setenv("MESHCOMM_NCCL_LIBRARY", "libm.so.6", 1);
    EXPECT_ERROR(internal::nccl::load_nccl_api(), kFailedPrecondition, "does not say its version", "Install NCCL");
  });
}

TEST_CASE("the real NCCL loads and has every function that we call", "[hardware]") {
  require_all_ok(run_processes(1, [](int) {
    unsetenv("MESHCOMM_NCCL_LIBRARY");
    const internal::nccl::NcclApi& api = *VALUE(internal::nccl::load_nccl_api());
    Dl_info library{};
    EXPECT(dladdr(reinterpret_cast<void*>(api.all_reduce), &library) != 0);
    EXPECT(std::string(library.dli_fname).find("libnccl.so.2") != std::string::npos);
    EXPECT_EQ(api.all_to_all != nullptr && api.gather != nullptr && api.scatter != nullptr, api.version >= 22803);
    EXPECT_EQ(api.group_start(), ncclSuccess);
    EXPECT_EQ(api.group_end(), ncclSuccess);
    EXPECT_ERROR(internal::nccl::nccl_error(api, api.group_end(), "end"), kFailedPrecondition, "invalid usage");
  }));
}

TEST_CASE("every operation is right on the oldest NCCL, in either mode alone, and with strict checks", "[hardware]") {
  const Job job =
      GENERATE(gpu_job(3, {.compute_capability = 80, .nccl_version = 22602}),
               gpu_job(3, {.seed = 2}, {"NCCL_COMM_BLOCKING=1"}), gpu_job(3, {.seed = 4}, {"NCCL_COMM_BLOCKING=0"}),
               gpu_job(3, {.seed = 3, .one_kernel_at_a_time = true}, {"MESHCOMM_CHECK=Strict"}));
  on_ranks(job, [](const World& world) {
    uint64_t seed = 0;
    for (const OpKind kind : kDataOps) {
      for (const int form : {0, 1, 2, 3, 4}) {
        check_trial(world, world.group(),
                    {.kind = kind,
                     .rows = 5,
                     .columns = 3,
                     .uneven = form % 2 == 1,
                     .in_place = form / 2 == 1,
                     .started = form == 4,
                     .seed = ++seed});
      }
    }
  });
}

TEST_CASE("CUDA tensors cross hosts, and a send needs no third member", "[hardware]") {
  Job job = gpu_job(3);
  job.before_joining = [install = job.before_joining](int rank) {
    install(rank);
    if (std::getenv("NCCL_HOSTID") == nullptr) setenv("CUDA_VISIBLE_DEVICES", std::to_string(rank).c_str(), 1);
    setenv("MESHCOMM_HOST_ID", std::to_string(rank).c_str(), 1);
  };
  const Gate left;
  on_ranks(job, [&](const World& world) {
    if (is_rank(world, 0)) {
      EXPECT_OK(world.close());
      return left.arrive();
    }
    left.await(1);
    const Tensor tensor = filled(world, 9, world.rank().value());
    EXPECT_OK(is_rank(world, 1) ? world.group().send(tensor, GlobalRank(2))
                                : world.group().recv(tensor, GlobalRank(1)));
    EXPECT_EQ(values_of(tensor), Ints(9, 1));
  });
}

TEST_CASE("a tensor on another GPU, or misaligned for a reduction, is refused and the group still works") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Tensor elsewhere = VALUE(Tensor::empty({1}, DType::int64, Device::cuda(7)));
    EXPECT_ERROR(world.group().all_reduce(elsewhere), kInvalidArgument, "on cuda:7", "WorldOptions::device");
    const Tensor tensor = filled(world, 2, 1);
    const Tensor askew = VALUE(Tensor::view(static_cast<char*>(tensor.data()) + 1, {1}, DType::int64, world.device()));
    EXPECT_ERROR(world.group().all_reduce(askew), kInvalidArgument, "not aligned");
    EXPECT_OK(world.group().all_reduce(tensor));
    EXPECT_EQ(values_of(tensor), Ints{2, 2});
  });
}

TEST_CASE("a world that cannot be made says why on every rank") {
  const auto expect_failure = [](Job job, const std::function<void(int)>& spoil, const std::string& cause) {
    job.before_joining = [install = job.before_joining, spoil](int rank) {
      install(rank);
      spoil(rank);
    };
    for (const Outcome& outcome : run_ranks(job, [](const World&) {})) {
      INFO(outcome.output);
      CHECK(outcome.exit_code == 1);
      CHECK(outcome.output.find(cause) != std::string::npos);
    }
  };
  expect_failure(
      gpu_job(2), [](int rank) { setenv("MESHCOMM_DEVICE", rank == 0 ? "cpu" : "cuda", 1); }, "on GPUs, or none");
  expect_failure(
      gpu_job(2), [](int) { setenv("CUDA_VISIBLE_DEVICES", "3", 1); }, "NCCL could not connect the group");
  expect_failure(
      gpu_job(2), [](int) { setenv("CUDA_VISIBLE_DEVICES", "0", 1); }, "Each rank needs a GPU of its own");
  expect_failure(
      gpu_job(2), [](int) { simulator::fail_call("ncclGetUniqueId", ncclSystemError); }, "make an id");
}

TEST_CASE("making a communicator ends at its deadline, at a death, or at an abort") {
  enum class End { deadline, death, abort };
  const End end = GENERATE(End::deadline, End::death, End::abort);
  const std::string step = GENERATE("ncclCommInitRankConfig", "ncclCommSplit");
  Job job = gpu_job(2);
  if (end == End::deadline) job.options.timeout = absl::Seconds(3);
  const std::vector<Outcome> outcomes = run_ranks(job, [&](const World& world) {
    if (is_rank(world, 1)) simulator::hang_call(step);
    const std::jthread ender([&] {
      absl::SleepFor(absl::Milliseconds(500));
      if (is_rank(world, 1)) raise(end == End::death ? SIGKILL : SIGSTOP);
      if (end == End::abort) world.abort(absl::CancelledError("enough"));
    });
    const absl::Status status = world.new_group(global_ranks({0, 1})).status();
    if (end == End::deadline) EXPECT_ERROR(status, kDeadlineExceeded, "set-up of a group", "global rank 1 on ");
    if (end == End::death) EXPECT_ERROR(status, kUnavailable, "set-up of a group", "global rank 1 on ");
    if (end == End::abort) EXPECT_ERROR(status, kCancelled, "enough");
  });
  require_all_ok({outcomes[0]});
}

TEST_CASE("a death or an abort at any moment of making and first using a group is named", "[hardware]") {
  const bool dies = GENERATE(true, false);
  const int milliseconds = GENERATE(5, 50, 150, 400);
  INFO(dies << " " << milliseconds);
  const Gate ready;
  const std::vector<Outcome> outcomes = run_ranks(gpu_job(2), [&](const World& world) {
    const GlobalRank peer(1 - world.rank().value());
    const Tensor in = filled(world, 4, 1), out = filled(world, 4, 0);
    const auto make_and_use = [&]() -> absl::Status {
      MESHCOMM_ASSIGN_OR_RETURN(const ProcessGroup group, world.new_group(global_ranks({1, 0})));
      MESHCOMM_ASSIGN_OR_RETURN(
          const Work work,
          group.start({op::AllReduce{in, in}, op::Send{filled(world, 4, 1), peer}, op::Recv{out, peer}}));
      return work.wait();
    };
    ready.meet(world);
    const std::jthread ender([&] {
      if (is_rank(world, 0)) return;
      absl::SleepFor(absl::Milliseconds(milliseconds));
      if (dies) raise(SIGKILL);
      world.abort(absl::UnavailableError("enough"));
    });
    absl::Status status;
    while (status.ok()) status = make_and_use();
    EXPECT_ERROR(status, kUnavailable, "global rank 1 on ", dies ? " died" : "enough");
    world.close().IgnoreError();
  });
  require_all_ok(dies ? std::vector{outcomes[0]} : outcomes);
}

TEST_CASE("dropped groups give their communicators back, and close gives back the rest") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Tensor tensor = filled(world, 1, 0);
    for (int round = 0; round < 10; ++round) {
      const ProcessGroup group = VALUE(world.new_group(global_ranks({1, 0})));
      EXPECT_OK(VALUE(group.start({op::AllReduce{tensor, tensor}})).wait());
    }
    eventually([&] {
      EXPECT_OK(world.new_group(global_ranks({0, 1})));
      const int64_t groups = simulator::census().communicators / 2;
      const std::vector<std::string> counts = VALUE(world.group().all_gather_bytes(groups <= 4 ? "few" : "many"));
      return counts == std::vector<std::string>{"few", "few"};
    });
    EXPECT_OK(world.close());
    const simulator::Census left = simulator::census();
    EXPECT_EQ(left.communicators + left.streams + left.open_groups, 0);
  });
}

TEST_CASE("a framework can use a group's ncclComm_t", "[hardware]") {
  on_ranks(gpu_job(2), [](const World& world) {
    const ProcessGroup reversed = VALUE(world.new_group(global_ranks({1, 0})));
    const Tensor tensor = filled(world, 3, world.rank().value());
    const internal::nccl::NcclApi& api = *VALUE(internal::nccl::load_nccl_api());
    ncclComm_t comm = VALUE(nccl_communicator(reversed));
    Stream stream = new_stream(world);
    EXPECT_EQ(api.broadcast(tensor.data(), tensor.data(), 3, ncclInt64, 0, comm, stream), ncclSuccess);
    EXPECT_EQ(values_on(stream, tensor), Ints(3, 1));
    EXPECT_ERROR(nccl_communicator(VALUE(world.new_group({world.rank()}))), kFailedPrecondition, "one member");
    EXPECT_OK(world.group().barrier());
    EXPECT_OK(world.close());
    EXPECT_ERROR(nccl_communicator(reversed), kFailedPrecondition, "closed");
  });
}

}  // namespace
}  // namespace meshcomm::test
