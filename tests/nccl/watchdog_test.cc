// Ranks that disagree, die or stall on GPUs, and errors from NCCL and CUDA. Aborted work must never look good.
#include <nccl.h>

#include <csignal>
#include <thread>

#include "absl/time/clock.h"
#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/group_access.h"
#include "tests/nccl/gpus.h"

namespace meshcomm::test {
namespace {

using simulator::Mismatch;

absl::Status start_and_wait(const ProcessGroup& group, const Op& op, const CallOptions& options = {}) {
  MESHCOMM_ASSIGN_OR_RETURN(const Work work, group.start({op}, options));
  return work.wait();
}

// A tensor, after an all-reduce that has made the group's connections.
Tensor warmed(const World& world, const ProcessGroup& group) {
  Tensor tensor = filled(world, 4, 1);
  EXPECT_OK(start_and_wait(group, op::AllReduce{tensor, tensor}));
  return tensor;
}

void require_survivors_ok(std::vector<Outcome> outcomes, int victim) {
  CHECK(outcomes[victim].signal == SIGKILL);
  outcomes.erase(outcomes.begin() + victim);
  require_all_ok(outcomes);
}

TEST_CASE("ranks that disagree on GPUs are shown both calls, whether NCCL hangs or gives garbage", "[hardware]") {
  // With strict checks the calls never reach NCCL, where the simulator would end the test.
  const Job job = GENERATE(gpu_job(3, {.mismatch = Mismatch::hang}), gpu_job(3, {.mismatch = Mismatch::garbage}),
                           gpu_job(3, {}, {"MESHCOMM_CHECK=strict"}));
  on_ranks(job, [](const World& world) {
    const bool odd = is_rank(world, 1);
    const auto expect_disagreement = [&](const auto& call, std::string_view first, std::string_view second) {
      const Context context{std::string(first)};
      const ProcessGroup group = VALUE(world.new_group(global_ranks({0, 1, 2})));
      const Tensor tensor = warmed(world, group);
      EXPECT_OK(world.group().barrier());
      EXPECT_ERROR(call(group, tensor), kFailedPrecondition, "ranks disagree", first, second, "global rank 1 on ");
      EXPECT_EQ(group.all_reduce(tensor), group.status());
      CUDA_OK(set_device(world.device().index()));
      CUDA_OK(device_synchronize());
    };
    expect_disagreement(
        [&](const ProcessGroup& group, const Tensor& tensor) {
          return start_and_wait(group, op::AllReduce{tensor, tensor, odd ? ReduceOp::max : ReduceOp::sum});
        },
        "max", "sum");
    expect_disagreement(
        [&](const ProcessGroup& group, const Tensor& tensor) {
          return start_and_wait(group, op::AllReduce{tensor, tensor}, {.label = odd ? "bucket 1" : "bucket 2"});
        },
        "bucket 1", "bucket 2");
    expect_disagreement(
        [&](const ProcessGroup& group, const Tensor& tensor) {
          const Tensor used = odd ? VALUE(tensor.to(Device::cpu())) : tensor;
          return start_and_wait(group, op::AllReduce{used, used});
        },
        "int64[4] on cuda, sum", "int64[4], sum");
    expect_disagreement(
        [&](const ProcessGroup& group, const Tensor& tensor) {
          if (odd) EXPECT_ERROR(group.all_reduce(Tensor()), kInvalidArgument, "");
          group.all_reduce(tensor).IgnoreError();
          return await_failure(group);
        },
        "after 1 refused call", "all_reduce(");
    warmed(world, world.group());
  });
}

TEST_CASE("sends and uneven all_to_alls whose sizes do not match fail on both sides", "[hardware]") {
  const Mismatch mismatch = GENERATE(Mismatch::hang, Mismatch::garbage);
  on_ranks(gpu_job(2, {.mismatch = mismatch}), [](const World& world) {
    const ProcessGroup pair = VALUE(world.new_group(global_ranks({0, 1})));
    const Op half = is_rank(world, 0) ? Op(op::Send{filled(world, 4, 0), GlobalRank(1)})
                                      : Op(op::Recv{filled(world, 3, 0), GlobalRank(0)});
    EXPECT_ERROR(start_and_wait(pair, half), kFailedPrecondition, "message 1", "send(int64[4]", "recv(int64[3]");

    const op::Rows rows = is_rank(world, 0) ? op::Rows{1, 3} : op::Rows{1, 1};
    const op::AllToAll exchange{filled(world, rows[0] + rows[1], 0), filled(world, 2, 0), rows, {1, 1}};
    EXPECT_ERROR(start_and_wait(world.group(), exchange), kFailedPrecondition, "has 3 elements for global rank 1",
                 "expects 1");
  });
}

TEST_CASE("close vouches for blocking calls", "[hardware]") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Tensor tensor = warmed(world, world.group());
    absl::Status status = world.group().all_reduce(tensor, ReduceOp::sum, {.label = is_rank(world, 0) ? "a" : "b"});
    status.Update(world.close());
    EXPECT_ERROR(status, kFailedPrecondition, "label \"a\"", "label \"b\"");
  });
}

TEST_CASE("a killed rank is named, and the streams of all groups come free", "[hardware]") {
  const int victim = GENERATE(0, 2);
  const Gate ready;
  const auto body = [&](const World& world) {
    const ProcessGroup other = VALUE(world.new_group(global_ranks({2, 1, 0})));
    const Tensor first = warmed(world, world.group());
    const Tensor second = warmed(world, other);
    if (is_rank(world, victim)) {
      ready.meet(world);
      raise(SIGKILL);
    }
    const ProcessGroup survivors = VALUE(world.new_group(global_ranks({1, 2 - victim})));
    const Tensor third = warmed(world, survivors);
    ready.meet(world);
    const absl::StatusOr<Work> work = other.start({op::AllReduce{second, second}});
    world.group().all_reduce(first).IgnoreError();
    const std::string name = "global rank " + std::to_string(victim) + " on ";
    EXPECT_ERROR(work.ok() ? work->wait() : work.status(), kUnavailable, name);
    EXPECT_ERROR(await_failure(world.group()), kUnavailable, name);
    values_of(first);
    EXPECT_OK(start_and_wait(survivors, op::AllReduce{third, third}));
    EXPECT_EQ(values_of(third), Ints(4, 4));
  };
  require_survivors_ok(run_ranks(gpu_job(3), body), victim);
}

TEST_CASE("a call that is made just after another group has failed is not aborted with that one", "[hardware]") {
  const Gate ready;
  on_ranks(gpu_job(2), [&](const World& world) {
    const ProcessGroup failing = VALUE(world.new_group(global_ranks({0, 1})));
    const Tensor stuck = warmed(world, failing);
    const Tensor tensor = warmed(world, world.group());
    ready.meet(world);
    if (is_rank(world, 0)) {
      EXPECT_OK(failing.all_reduce(stuck));
      internal::GroupAccess::fail(failing, absl::CancelledError("enough")).IgnoreError();
    }
    EXPECT_ERROR(await_failure(failing), kCancelled, "enough");
    EXPECT_OK(start_and_wait(world.group(), op::AllReduce{tensor, tensor}));
    EXPECT_EQ(values_of(tensor), Ints(4, 4));
  });
}

TEST_CASE("a death ends a first use, and a replay", "[hardware]") {
  const bool is_replay = GENERATE(false, true);
  const bool remote_errors = GENERATE(false, true);
  const Gate ready;
  const auto body = [&](const World& world) {
    const ProcessGroup group = world.group();
    const CallOptions on{new_stream(world)};
    const Tensor tensor = warmed(world, group);
    std::optional<Graph> graph;
    if (is_replay) graph.emplace(on.stream, [&] { EXPECT_OK(group.all_reduce(tensor, ReduceOp::sum, on)); });
    if (is_replay && is_rank(world, 0)) graph->launch();
    ready.meet(world);
    if (is_rank(world, 1)) raise(SIGKILL);
    if (!is_replay) group.recv(tensor, GlobalRank(1), on).IgnoreError();
    CUDA_OK(stream_synchronize(on.stream));
    EXPECT_ERROR(group.status(), kUnavailable, "global rank 1 on ", " died");
  };
  require_survivors_ok(run_ranks(gpu_job(2, {.remote_errors = remote_errors}), body), 1);
}

TEST_CASE("the deadline ends a first use that the peer never makes, in either mode", "[hardware]") {
  const bool is_collective = GENERATE(false, true);
  const Job job = GENERATE(gpu_job(2), gpu_job(2, {}, {"NCCL_COMM_BLOCKING=0"}),
                           gpu_job(2, {}, {"NCCL_COMM_SPLIT_SHARE_RESOURCES=0"}));
  on_ranks(job, [&](const World& world) {
    const ProcessGroup group = VALUE(world.new_group(global_ranks({0, 1})));
    const Tensor tensor = filled(world, 4, 1);
    if (is_rank(world, 0)) {
      const Op op = is_collective ? Op(op::AllReduce{tensor, tensor}) : Op(op::Recv{tensor, GlobalRank(1)});
      EXPECT_ERROR(group.run(op, {.timeout = absl::Milliseconds(500)}), kDeadlineExceeded,
                   "waited 500ms for\n  global rank 1 on ");
    }
    EXPECT_ERROR(await_failure(group), kDeadlineExceeded, "global rank 1 on ");
    EXPECT_EQ(values_of(warmed(world, world.group())), Ints(4, 2));
  });
}

TEST_CASE("a batch makes no further call once its group has been aborted") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Tensor tensor = warmed(world, world.group());
    world.group().barrier().IgnoreError();
    if (is_rank(world, 1)) return EXPECT_ERROR(await_failure(world.group()), kCancelled, "enough");
    const Tensor other = filled(world, 4, 1);
    const int64_t before = simulator::call_count("ncclAllReduce");
    simulator::hang_call("ncclAllReduce");
    const std::jthread ender([&] {
      eventually([&] { return simulator::call_count("ncclAllReduce") > before; });
      world.abort(absl::CancelledError("enough"));
      eventually([] { return simulator::call_count("ncclCommAbort") > 0; });
      simulator::hang_call("ncclAllReduce", false);
    });
    EXPECT_ERROR(world.group().start({op::AllReduce{tensor, tensor}, op::AllReduce{other, other}}), kCancelled,
                 "enough");
    EXPECT_EQ(simulator::call_count("ncclAllReduce"), before + 1);
  });
}

TEST_CASE("a rank that leaves without making the call is named", "[hardware]") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Tensor tensor = warmed(world, world.group());
    const bool leaves = is_rank(world, 1);
    const absl::Status status = leaves ? world.close() : start_and_wait(world.group(), op::AllReduce{tensor, tensor});
    if (leaves && status.ok()) return;  // It was gone before the news came.
    EXPECT_ERROR(status, kUnavailable, "global rank 1 on ");
  });
}

TEST_CASE("at the deadline, the error names the stuck call and who is missing", "[hardware]") {
  on_ranks(gpu_job(3), [](const World& world) {
    const ProcessGroup group = VALUE(world.new_group(global_ranks({0, 1, 2})));
    const Tensor tensor = warmed(world, group);
    if (!is_rank(world, 2)) {
      EXPECT_OK(group.all_reduce(tensor, ReduceOp::sum, {.timeout = absl::Seconds(1), .label = "stuck"}));
      group.all_reduce(tensor, ReduceOp::sum, {.label = "later"}).IgnoreError();
      const std::clock_t before = std::clock();
      values_of(tensor);
      // The real CUDA and NCCL spin meanwhile.
      if (!uses_real_gpus()) EXPECT(std::clock() - before < CLOCKS_PER_SEC * 3 / 4);
    }
    EXPECT_ERROR(await_failure(group), kDeadlineExceeded, "label \"stuck\"", "waited 1s for\n  global rank 2 on ",
                 "is not in any call");
    EXPECT_OK(world.group().barrier());
  });
}

TEST_CASE("groups used in different orders fail at the deadline, showing where the peer is", "[hardware]") {
  on_ranks(gpu_job(2, {.mismatch = Mismatch::hang}), [](const World& world) {
    std::vector<ProcessGroup> groups = {world.group(), VALUE(world.new_group(global_ranks({0, 1})))};
    warmed(world, groups[0]);
    const Tensor tensor = warmed(world, groups[1]);
    if (is_rank(world, 1)) std::swap(groups[0], groups[1]);
    for (const ProcessGroup& group : groups) {
      EXPECT_OK(group.all_reduce(tensor, ReduceOp::sum, {.timeout = absl::Seconds(2)}));
    }
    for (const ProcessGroup& group : groups) {
      EXPECT_ERROR(await_failure(group), kDeadlineExceeded, "which is in all_reduce(", "and in all_reduce(");
    }
  });
}

TEST_CASE("NCCL's asynchronous error fails the work, with NCCL's own text") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Tensor tensor = warmed(world, world.group());
    simulator::stall_nccl_kernels();
    const Work work = VALUE(world.group().start({op::AllReduce{tensor, tensor}}));
    world.group().barrier().IgnoreError();
    if (is_rank(world, 1)) simulator::raise_async_error(ncclRemoteError, "link down on port 3");
    EXPECT_ERROR(work.wait(), kUnavailable, "global rank 1 on ", "link down on port 3");
    EXPECT(work.done());
    EXPECT_ERROR(work.wait_on(nullptr), kUnavailable, "link down");
  });
}

TEST_CASE("work that an abort let through never reports success") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Tensor tensor = warmed(world, world.group());
    simulator::stall_nccl_kernels();
    const Work work = VALUE(world.group().start({op::AllReduce{tensor, tensor}}));
    EXPECT_OK(work.wait_on(nullptr));
    world.group().barrier().IgnoreError();
    if (is_rank(world, 0)) world.abort(absl::CancelledError("the loss is NaN"));
    EXPECT(values_of(tensor) != Ints(4, 4));
    EXPECT_ERROR(work.wait(), kCancelled, "the loss is NaN");
  });
}

TEST_CASE("wait and close do not vouch for a call whose peer has failed, however late the news is", "[hardware]") {
  const bool closes = GENERATE(false, true);
  const bool peer_drops_group = GENERATE(false, true);
  const Gate launched, answered;
  // With strict checks, the ranks are known to agree before their kernels run.
  on_ranks(gpu_job(2, {}, {"MESHCOMM_CHECK=strict"}), [&](const World& world) {
    std::optional<ProcessGroup> group = VALUE(world.new_group(global_ranks({0, 1})));
    const Tensor tensor = filled(world, 4, 1);
    Work work = VALUE(group->start({op::AllReduce{tensor, tensor}}));
    CUDA_OK(set_device(world.device().index()));
    CUDA_OK(device_synchronize());
    launched.meet(world);
    if (is_rank(world, 0)) {
      internal::GroupAccess::channel(*group)->health().adopt(
          absl::CancelledError("the loss is NaN"));  // This tells nobody.
      EXPECT_ERROR(work.wait(), kCancelled, "the loss is NaN");
      work = Work();
      if (peer_drops_group) group.reset();
    }
    EXPECT_OK(world.group().barrier());
    if (is_rank(world, 0)) return answered.await(1);
    const absl::Status status = closes ? world.close() : work.wait();
    EXPECT(std::string(status.message()).find("the loss is NaN") != std::string::npos);
    EXPECT_OK(world.group().status());
    answered.arrive();
  });
}

TEST_CASE("an abort ends a group's first captured call") {
  on_ranks(gpu_job(2), [](const World& world) {
    const CallOptions on{new_stream(world)};
    const Tensor tensor = warmed(world, world.group());
    const Tensor message = filled(world, 4, 0);
    world.group().barrier().IgnoreError();
    if (is_rank(world, 1)) {
      EXPECT_ERROR(await_failure(world.group()), kCancelled, "enough");
      return;
    }
    const std::jthread ender([&] {
      eventually([] { return simulator::call_count("ncclRecv") > 0; });
      world.abort(absl::CancelledError("enough"));
    });
    // The all-reduce ties the communicator to the graph, and then the recv waits for its connection.
    CUDA_OK(stream_begin_capture(on.stream, cudaStreamCaptureModeRelaxed));
    EXPECT_ERROR(world.group().start({op::AllReduce{tensor, tensor}, op::Recv{message, GlobalRank(1)}}, on), kCancelled,
                 "enough");
    cudaGraph_t graph = nullptr;
    if (cuda().stream_end_capture(on.stream, &graph) == cudaSuccess) CUDA_OK(graph_destroy(graph));
    EXPECT_OK(world.close());
    eventually([] { return simulator::census().communicators == 0; });
  });
}

TEST_CASE("the deadline holds while a reduction's scratch memory waits for a stuck kernel") {
  on_ranks(gpu_job(2, {.memory_mib = 96}), [](const World& world) {
    const Tensor tensor = warmed(world, world.group());
    if (is_rank(world, 0)) {
      // Its scratch fits only when the pool has given back the dropped block, which waits for the device.
      const Tensor shorts = VALUE(world.empty({4 << 20}, DType::int16));
      EXPECT_OK(Tensor::empty({10 << 20}, DType::uint8, world.device()));
      EXPECT_OK(world.group().all_reduce(tensor, ReduceOp::sum, {.timeout = absl::Seconds(1)}));
      EXPECT_ERROR(world.group().all_reduce(shorts), kDeadlineExceeded, "global rank 1 on ");
    }
    EXPECT_ERROR(await_failure(world.group()), kDeadlineExceeded, "global rank 1 on ");
  });
}

TEST_CASE("a host runs at most 128 calls ahead of its GPU, and a failure ends its wait for room", "[hardware]") {
  on_ranks(gpu_job(2), [](const World& world) {
    const ProcessGroup group = world.group();
    const Tensor tensor = warmed(world, group);
    for (int call = 0; call < 300; ++call) EXPECT_OK(group.all_reduce(tensor, ReduceOp::max));
    EXPECT_OK(start_and_wait(group, op::AllReduce{tensor, tensor}));
    EXPECT_EQ(values_of(tensor), Ints(4, 4));
    if (is_rank(world, 0)) {
      int queued = 0;
      while (queued <= 128 && group.all_reduce(tensor, ReduceOp::max, {.timeout = absl::Seconds(1)}).ok()) ++queued;
      EXPECT(queued <= 128);
    }
    EXPECT_ERROR(await_failure(group), kDeadlineExceeded, "global rank 1 on ");
  });
}

TEST_CASE("a call that NCCL or CUDA fails on one rank fails on all") {
  const std::string function = GENERATE("ncclAllReduce", "ncclSend", "ncclGroupEnd", "cudaLaunchKernel", "cudaMalloc",
                                        "cudaEventRecord", "cudaStreamWaitEvent", "cudaStreamCreateWithPriority");
  INFO(function);
  on_ranks(gpu_job(2), [&](const World& world) {
    const GlobalRank peer(1 - world.rank().value());
    const Tensor column = VALUE(tensor_of(world, iota(8), {4, 2}).narrow(1, 0, 1));
    const std::vector<Op> ops = {op::AllReduce{column, column}, op::Send{filled(world, 1, 0), peer},
                                 op::Recv{filled(world, 1, 0), peer}};
    if (is_rank(world, 1)) simulator::fail_call(function, 1);
    const absl::StatusOr<Work> work = world.group().start(ops);
    EXPECT_ERROR(work.ok() ? work->wait() : work.status(), kInternal, "global rank 1 on ", "could not");
    EXPECT_OK(world.close());
    EXPECT_EQ(simulator::census().communicators + simulator::census().open_groups, 0);
  });
}

}  // namespace
}  // namespace meshcomm::test
