// Each rule about a simulated communicator's start, polling, failure and end, kept and then broken.
#include <unistd.h>

#include <thread>

#include "tests/simulator/rig.h"
#include "tests/support/catch.h"

namespace meshcomm::test {
namespace {

using std::vector;

ncclResult_t join(int size, const ncclUniqueId& id, int rank, ncclConfig_t* config = nullptr) {
  ncclComm_t comm = nullptr;
  return ncclCommInitRankConfig(&comm, size, id, rank, config);
}

ncclResult_t async_error(ncclComm_t comm) {
  ncclResult_t error = ncclSuccess;
  SUCCEEDS(ncclCommGetAsyncError(comm, &error));
  return error;
}

// On rank 0, runs `body` while a first all-reduce on `stream` is in progress, because rank 1 never makes its own.
Body while_in_progress(const std::function<void(ncclComm_t comm, cudaStream_t stream)>& body) {
  return [=](Process& self) {
    ncclComm_t comm = self.connect(false);
    cudaStream_t stream = new_stream();
    if (self.rank != 0) return;
    EXPECT_EQ(sum(zeros(1), comm, stream), ncclInProgress);
    body(comm, stream);
  };
}

cudaGraph_t capture_sum(ncclComm_t comm) {
  int* const data = zeros(1);
  cudaStream_t stream = new_stream();
  cudaGraph_t graph = nullptr;
  SUCCEEDS(gpu.stream_begin_capture(stream, cudaStreamCaptureModeThreadLocal));
  SUCCEEDS(sum(data, comm, stream));
  SUCCEEDS(gpu.stream_end_capture(stream, &graph));
  return graph;
}

TEST_CASE("A bad initialisation is refused") {
  passes(1, [](Process& self) {
    const ncclUniqueId id = self.shared_id();
    EXPECT_EQ(join(0, id, 0), ncclInvalidArgument);
    EXPECT_EQ(join(1, id, 1), ncclInvalidArgument);
    ncclConfig_t zeroed{};
    EXPECT_EQ(join(1, id, 0, &zeroed), ncclInvalidArgument);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.minCTAs = 2;
    EXPECT_EQ(join(1, id, 0, &config), ncclInvalidArgument);
  });
  is_refused("second communicator", 1, [](Process& self) {
    const ncclUniqueId id = self.shared_id();
    SUCCEEDS(join(1, id, 0));
    join(1, id, 0);
  });
  is_refused("rank 0 of a unique id was taken twice", 2, [](Process& self) { join(2, self.shared_id(), 0); });
  is_refused("for nranks", 2, [](Process& self) { join(2 + self.rank, self.shared_id(), self.rank); });
  passes(2, [](Process& self) {
    const ncclUniqueId id = self.shared_id();
    if (self.rank == 0) return;
    self.wait_for_exit_of(0);
    EXPECT_EQ(join(2, id, 1), ncclSystemError);
  });
}

TEST_CASE("Ranks share a GPU only under different NCCL_HOSTIDs") {
  const auto share = [](bool as_two_hosts) {
    return [=](Process& self) {
      if (as_two_hosts) setenv("NCCL_HOSTID", std::to_string(self.rank).c_str(), 1);
      EXPECT_EQ(join(2, self.shared_id(), self.rank), as_two_hosts ? ncclSuccess : ncclInvalidUsage);
    };
  };
  passes(2, share(false), {.gpus = 1});
  passes(2, share(true), {.gpus = 1});
}

TEST_CASE("With no driver, an initialisation fails and leaves a group open") {
  const auto try_to_join = [](Process& self) {
    EXPECT_EQ(join(1, self.shared_id(), 0), ncclUnhandledCudaError);
    EXPECT_EQ(simulator::leaks(), "1 open groups");
  };
  passes(1, try_to_join, {.driver = false});
  is_refused("group open", 1, [](Process&) { std::thread(ncclGroupStart).join(); });
}

TEST_CASE("Communicators and connections take from the GPU's memory") {
  const auto run_out = [](Process& self) { EXPECT_EQ(sum(zeros(1), self.connect()), ncclUnhandledCudaError); };
  passes(2, run_out, {.memory_mib = 40});
}

TEST_CASE("Nothing may follow a call that is still in progress") {
  is_refused("cudaEventRecord on a stream whose NCCL call is still in progress", 2,
             while_in_progress([](ncclComm_t, cudaStream_t stream) { record(stream); }));
  is_refused("the fill kernel on a stream whose", 2,
             while_in_progress([](ncclComm_t, cudaStream_t stream) { fill(zeros(1), 1, 0, stream); }));
  passes(2, while_in_progress([](ncclComm_t comm, cudaStream_t stream) {
           EXPECT_EQ(async_error(comm), ncclInProgress);
           EXPECT_EQ(sum(zeros(1), comm), ncclInvalidArgument);
           EXPECT_EQ(ncclCommDestroy(comm), ncclInvalidArgument);
           EXPECT_EQ(simulator::census().open_groups, 1);
           ncclGroupEnd();
           SUCCEEDS(ncclCommAbort(comm));
           SUCCEEDS(gpu.stream_synchronize(stream));
         }));
}

TEST_CASE("A non-blocking communicator asks for polls and keeps its errors") {
  passes(2, [](Process& self) {
    ncclComm_t comm = self.warm(false);
    int* const data = zeros(1);
    int polled = 0;
    for (int round = 0; round < 30; ++round) {
      const ncclResult_t result = sum(data, comm);
      polled += result == ncclInProgress;
      SUCCEEDS(settle(comm, result));
    }
    EXPECT(polled > 0 && polled < 30);
    SUCCEEDS(gpu.device_synchronize());
    EXPECT_EQ(ncclSend(data, 1, ncclInt, 2, comm, nullptr), ncclInvalidArgument);
    EXPECT_EQ(async_error(comm), ncclInvalidArgument);
    EXPECT_EQ(sum(data, comm), ncclInvalidArgument);

    setenv("NCCL_COMM_BLOCKING", "1", 1);
    comm = self.connect(false);
    for (int round = 0; round < 30; ++round) SUCCEEDS(sum(data, comm));
    SUCCEEDS(gpu.device_synchronize());
  });
  is_refused("another thread's stream", 2,
             [](Process& self) { sum(zeros(1), self.connect(false), cudaStreamPerThread); });
}

TEST_CASE("Two threads may not share a communicator or launch to one device") {
  const auto meanwhile = [](const std::function<void(ncclComm_t in_use, ncclComm_t other)>& call) {
    return [=](Process& self) {
      ncclComm_t in_use = self.connect();
      ncclComm_t other = self.connect();
      if (self.rank != 0) return;
      std::thread([=] { sum(zeros(1), in_use, new_stream()); }).detach();
      while (simulator::counters().connections == 0) std::this_thread::yield();
      call(in_use, other);
    };
  };
  is_refused("two threads are inside", 2, meanwhile([](ncclComm_t in_use, ncclComm_t) { async_error(in_use); }));
  is_refused("two threads are inside", 2, meanwhile([](ncclComm_t in_use, ncclComm_t) { ncclCommAbort(in_use); }));
  is_refused("two threads launch to device 0", 2,
             meanwhile([](ncclComm_t, ncclComm_t other) { sum(zeros(1), other, new_stream()); }));
}

TEST_CASE("Aborting a parent lets go a thread that is inside its child, if they share resources") {
  const bool shares = GENERATE(false, true);
  passes(2, [=](Process& self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.splitShare = shares;
    ncclComm_t parent = nullptr;
    ncclComm_t child = nullptr;
    const ncclResult_t result = ncclCommInitRankConfig(&parent, 2, self.shared_id(), self.rank, &config);
    SUCCEEDS(settle(parent, result));
    config.blocking = 1;
    SUCCEEDS(ncclCommSplit(parent, 0, self.rank, &child, &config));
    SUCCEEDS(settle(parent, ncclInProgress));
    int* const data = zeros(1);
    if (self.rank == 1) {
      self.barrier();
      if (!shares) SUCCEEDS(sum(data, child));
      return SUCCEEDS(gpu.device_synchronize());
    }
    const auto first_use = [&] { EXPECT_EQ(sum(data, child), shares ? ncclInternalError : ncclSuccess); };
    EXPECT(blocks_until(first_use, [&] {
      SUCCEEDS(ncclCommAbort(parent));
      self.barrier();
    }));
    SUCCEEDS(gpu.device_synchronize());
  });
}

TEST_CASE("A dead peer leaves the stream stuck until an abort, which leaves garbage") {
  const bool remote_errors = GENERATE(false, true);
  const auto outlive_rank_0 = [=](Process& self) {
    ncclComm_t comm = self.warm();
    self.barrier();
    if (self.rank == 0) _exit(0);
    self.wait_for_exit_of(0);
    int* const data = zeros(1);
    SUCCEEDS(sum(data, comm));
    EXPECT(stays_busy(nullptr));
    EXPECT_EQ(async_error(comm), remote_errors && self.rank != 2 ? ncclRemoteError : ncclSuccess);
    if (self.rank != 2) self.wait_for_exit_of(2);
    SUCCEEDS(ncclCommAbort(comm));
    EXPECT_EQ(download(data, 1), vector{kPoisonedInt});
  };
  passes(4, outlive_rank_0, {.remote_errors = remote_errors});
}

TEST_CASE("An injected error or stall holds the kernels") {
  passes(2, [](Process& self) {
    ncclComm_t comm = self.warm();
    int* const data = upload<int>({1});
    simulator::stall_nccl_kernels();
    SUCCEEDS(sum(data, comm));
    EXPECT(stays_busy(nullptr));
    simulator::stall_nccl_kernels(false);
    EXPECT_EQ(download(data, 1), vector{2});

    simulator::fail_call("ncclAllReduce", ncclSystemError);
    EXPECT_EQ(sum(data, comm), ncclSystemError);
    simulator::pause_streams();
    SUCCEEDS(sum(data, comm));
    simulator::raise_async_error(ncclRemoteError, "a cable came out");
    simulator::pause_streams(false);
    EXPECT(stays_busy(nullptr));
    EXPECT_EQ(async_error(comm), ncclRemoteError);
    EXPECT_EQ(std::string(ncclGetLastError(comm)), "a cable came out");
    EXPECT_EQ(ncclCommDestroy(comm), ncclRemoteError);
    EXPECT_EQ(simulator::census().communicators, 1);
  });
}

TEST_CASE("A lone abort hangs behind another communicator's kernel, and a group of aborts does not") {
  const bool together = GENERATE(false, true);
  passes(2, [=](Process& self) {
    ncclComm_t comms[] = {self.warm(), self.warm()};
    if (self.rank != 0) return;
    SUCCEEDS(sum(zeros(1), comms[1]));
    const auto abort_first = [&] { SUCCEEDS(ncclCommAbort(comms[0])); };
    const auto abort_second = [&] { SUCCEEDS(ncclCommAbort(comms[1])); };
    if (together) {
      SUCCEEDS(grouped([&] {
        abort_first();
        abort_second();
      }));
    } else {
      EXPECT(blocks_until(abort_first, abort_second));
    }
    EXPECT_EQ(simulator::census().communicators, 0);
  });
}

TEST_CASE("A communicator ends once, on all its ranks, after its graphs") {
  is_refused("a communicator that was destroyed", 1, [](Process& self) {
    ncclComm_t comm = self.connect();
    SUCCEEDS(ncclCommAbort(comm));
    async_error(comm);
  });
  is_refused("was finalized", 1, [](Process& self) {
    ncclComm_t comm = self.connect();
    SUCCEEDS(ncclCommFinalize(comm));
    EXPECT_EQ(ncclCommFinalize(comm), ncclInvalidArgument);
    sum(zeros(1), comm);
  });
  for (const auto end : {ncclCommFinalize, ncclCommDestroy}) {
    is_refused("would hang: a graph", 2, [=](Process& self) {
      ncclComm_t comm = self.warm();
      capture_sum(comm);
      end(comm);
    });
  }
  passes(2, [](Process& self) {
    ncclComm_t comm = self.warm();
    cudaGraph_t graph = capture_sum(comm);
    EXPECT(blocks_until([=] { ncclCommAbort(comm); }, [=] { gpu.graph_destroy(graph); }));

    comm = self.connect();
    const auto destroy = [=] { SUCCEEDS(ncclCommDestroy(comm)); };
    if (self.rank == 0) return EXPECT(blocks_until(destroy, [&] { self.barrier(); }));
    self.barrier();
    destroy();
  });
}

}  // namespace
}  // namespace meshcomm::test
