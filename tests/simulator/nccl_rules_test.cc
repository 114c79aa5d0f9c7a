// Each rule of the simulated NCCL's traffic, kept and then broken.
#include <cmath>
#include <set>

#include "tests/simulator/rig.h"
#include "tests/support/catch.h"

namespace meshcomm::test {
namespace {

using std::vector;

template <class T>
T reduced(ncclComm_t comm, T value, ncclDataType_t dtype, ncclRedOp_t op) {
  T* const data = upload<T>({value});
  SUCCEEDS(ncclAllReduce(data, data, 1, dtype, op, comm, nullptr));
  return download(data, 1)[0];
}

TEST_CASE("Every operation gives the right data, blocking or not") {
  const int size = GENERATE(1, 3, 64);
  const bool is_blocking = GENERATE(true, false);
  passes(size, [=](Process& self) {
    ncclComm_t comm = self.connect(is_blocking);
    const int root = size - 1;
    const auto blocks = [&](const std::function<int(int)>& value) {
      vector<int> values(size);
      for (int block = 0; block < size; ++block) values[block] = value(block);
      return values;
    };
    const int* const in = upload(blocks([&](int block) { return 100 * self.rank + block; }));
    int* const out = zeros(size);
    const auto gives = [&](ncclResult_t result, const vector<int>& expected, bool is_used = true) {
      SUCCEEDS(settle(comm, result));
      if (is_used) EXPECT_EQ(download(out, expected.size()), expected);
    };
    const int total = 100 * size * (size - 1) / 2;
    const vector<int> firsts = blocks([](int block) { return 100 * block; });
    int* const at_root = self.rank == root ? out : nullptr;
    gives(ncclBroadcast(in, out, 1, ncclInt, root, comm, nullptr), {100 * root});
    gives(ncclAllReduce(in, out, 1, ncclInt, ncclSum, comm, nullptr), {total});
    gives(ncclReduce(in, at_root, 1, ncclInt, ncclMax, root, comm, nullptr), {100 * root}, at_root != nullptr);
    gives(ncclAllGather(in, out, 1, ncclInt, comm, nullptr), firsts);
    gives(ncclReduceScatter(in, out, 1, ncclInt, ncclSum, comm, nullptr), {total + size * self.rank});
#if NCCL_VERSION_CODE >= 22803
    gives(ncclGather(in, at_root, 1, ncclInt, root, comm, nullptr), firsts, at_root != nullptr);
    gives(ncclAlltoAll(in, out, 1, ncclInt, comm, nullptr), blocks([&](int block) { return 100 * block + self.rank; }));
    gives(ncclScatter(at_root ? in : nullptr, out, 1, ncclInt, root, comm, nullptr), {100 * root + self.rank});
#endif
    const int previous = (self.rank + size - 1) % size;
    const auto shift = [&] {
      SUCCEEDS(ncclRecv(out, 1, ncclInt, previous, comm, nullptr));
      SUCCEEDS(ncclSend(in, 1, ncclInt, (self.rank + 1) % size, comm, nullptr));
    };
    gives(grouped(shift), {100 * previous});
    SUCCEEDS(settle(comm, ncclCommFinalize(comm)));
    SUCCEEDS(ncclCommDestroy(comm));
    EXPECT_EQ(simulator::leaks(), "2 allocations");
  });
}

TEST_CASE("A global rank passed as root is refused") {
  // Global ranks 4 and 5 are ranks 0 and 1 of their communicator.
  passes(2, [](Process& self) {
    ncclComm_t comm = self.connect();
    int* const data = upload<int>({self.rank + 4});
    EXPECT_EQ(ncclBroadcast(data, data, 1, ncclInt, 4, comm, nullptr), ncclInvalidArgument);
    EXPECT_EQ(std::string(ncclGetLastError(comm)), "ncclBroadcast : invalid root 4 among 2 ranks");
    SUCCEEDS(ncclBroadcast(data, data, 1, ncclInt, 0, comm, nullptr));
    EXPECT_EQ(download(data, 1), vector{4});
  });
}

TEST_CASE("Arguments are checked in NCCL's order, even at count 0") {
  const auto check = [](Process& self) {
    const auto bad_dtype = static_cast<ncclDataType_t>(12);
    const auto refusal = [](ncclComm_t comm, int root, ncclDataType_t dtype, ncclRedOp_t op) {
      EXPECT_EQ(ncclReduce(nullptr, nullptr, 0, dtype, op, root, comm, nullptr), ncclInvalidArgument);
      return std::string(ncclGetLastError(nullptr));
    };
    ncclComm_t comm = self.connect();
    EXPECT(refusal(nullptr, -1, bad_dtype, ncclNumOps).ends_with("null"));
    EXPECT(refusal(comm, -1, bad_dtype, ncclNumOps).ends_with("root -1 among 1 ranks"));
    EXPECT(refusal(comm, 0, bad_dtype, ncclNumOps).ends_with("type 12"));
    EXPECT(refusal(comm, 0, ncclInt, ncclNumOps).ends_with("operation 5"));
    EXPECT(refusal(comm, 0, static_cast<ncclDataType_t>(10), ncclSum).ends_with("sm90"));
  };
  passes(1, check, {.compute_capability = 80});
}

TEST_CASE("An older NCCL lacks the newer dtypes and functions") {
  const simulator::Options old = {.nccl_version = 22203};
  const auto move_float8 = [](Process& self) {
    int version = 0;
    SUCCEEDS(ncclGetVersion(&version));
    EXPECT_EQ(version, 22203);
    EXPECT_EQ(ncclSend(nullptr, 0, static_cast<ncclDataType_t>(10), 0, self.connect(), nullptr), ncclInvalidArgument);
  };
  passes(1, move_float8, old);
#if NCCL_VERSION_CODE >= 22803
  const auto exchange = [](Process& self) { ncclAlltoAll(zeros(1), zeros(1), 1, ncclInt, self.connect(), nullptr); };
  is_refused("does not exist in this version", 1, exchange, old);
#endif
}

TEST_CASE("NCCL's buffers must be valid, ordered, and apart or in place") {
  const auto gather_from = [](int shift) {
    return [=](Process& self) {
      int* const data = upload(vector(2, self.rank));
      SUCCEEDS(ncclAllGather(data + (self.rank + shift) % 2, data, 1, ncclInt, self.connect(), nullptr));
      EXPECT_EQ(download(data, 2), vector{0, 1});
    };
  };
  passes(2, gather_from(0));
  is_refused("overlap and are not in place", 2, gather_from(1));
  is_refused("too short", 2,
             [](Process& self) { ncclAllGather(zeros(1), zeros(1), 1, ncclInt, self.connect(), nullptr); });
  is_refused("null buffer", 2, [](Process& self) { sum(nullptr, self.connect()); });
  is_refused("cudaFree of memory that ncclAllReduce may still be using", 2, [](Process& self) {
    int* const data = zeros(1);
    SUCCEEDS(sum(data, self.connect()));
    gpu.free(data);
  });
  is_refused("memory that ncclAllReduce uses on another stream", 2, [](Process& self) {
    int* const data = zeros(1);
    SUCCEEDS(gpu.load_kernels());
    SUCCEEDS(sum(data, self.connect(), new_stream()));
    fill(data, 1, 0, nullptr);
  });
  passes(2, [](Process& self) {  // Launches on one communicator order each other.
    ncclComm_t comm = self.connect();
    int* const data = upload<int>({1});
    for (int round = 0; round < 3; ++round) SUCCEEDS(sum(data, comm, new_stream()));
    EXPECT_EQ(download(data, 1), vector{8});
  });
}

TEST_CASE("The root of a broadcast in place may read its buffer meanwhile") {
  passes(2, [](Process& self) {
    ncclComm_t comm = self.warm();
    int* const data = upload<int>({7 + self.rank});
    int* const copy = zeros(1);
    if (self.rank == 1) self.barrier();
    cudaStream_t stream = new_stream();
    SUCCEEDS(ncclBroadcast(data, data, 1, ncclInt32, 0, comm, stream));
    if (self.rank == 0) {
      EXPECT(stays_busy(stream));
      cudaStream_t beside = new_stream();
      SUCCEEDS(gpu.memcpy_async(copy, data, sizeof(int), cudaMemcpyDeviceToDevice, beside));
      SUCCEEDS(gpu.stream_synchronize(beside));
      self.barrier();
    }
    EXPECT_EQ(download(self.rank == 0 ? copy : data, 1), vector{7});
  });
}

TEST_CASE("Ranks that disagree are named, or hang, or get garbage") {
  const auto differ = [](const std::function<void(int rank, int* data, ncclComm_t comm)>& calls) {
    return [=](Process& self) {
      int* const data = zeros(4);
      calls(self.rank, data, self.connect());
      EXPECT_EQ(download(data, 1), vector{kPoisonedInt});
    };
  };
  const Body counts = differ([](int rank, int* data, ncclComm_t comm) { sum(data, comm, nullptr, rank + 1); });
  is_refused("rank 0 called ncclAllReduce of 1 int32, sum and rank 1 called ncclAllReduce of 2 int32, sum", 2, counts);
  passes(2, counts, {.mismatch = simulator::Mismatch::garbage});
  const auto hang = [](Process& self) {
    SUCCEEDS(sum(zeros(2), self.connect(), nullptr, self.rank + 1));
    EXPECT(stays_busy(nullptr));
  };
  passes(2, hang, {.mismatch = simulator::Mismatch::hang});

  is_refused("float32", 2, differ([](int rank, int* data, ncclComm_t comm) {
               ncclAllReduce(data, data, 1, rank == 0 ? ncclInt : ncclFloat, ncclSum, comm, nullptr);
             }));
  is_refused("max", 2, differ([](int rank, int* data, ncclComm_t comm) {
               ncclAllReduce(data, data, 1, ncclInt, rank == 0 ? ncclSum : ncclMax, comm, nullptr);
             }));
  is_refused("root 1", 2, differ([](int rank, int* data, ncclComm_t comm) {
               ncclBroadcast(data, data, 1, ncclInt, rank, comm, nullptr);
             }));
  is_refused("ncclBroadcast", 2, differ([](int rank, int* data, ncclComm_t comm) {
               rank == 0 ? sum(data, comm) : ncclBroadcast(data, data, 1, ncclInt, 0, comm, nullptr);
             }));
  is_refused("in a group of 2", 2, differ([](int rank, int* data, ncclComm_t comm) {
               const auto both = [&] { SUCCEEDS(sum(data, comm) | sum(data + 1, comm)); };
               rank == 0 ? both() : static_cast<void>(grouped(both));
             }));
  is_refused("ncclSend of 0 int32 and rank 1 called ncclRecv of 1", 2, differ([](int rank, int* data, ncclComm_t comm) {
               if (rank == 0) SUCCEEDS(ncclSend(data, 0, ncclInt, 1, comm, nullptr));
               rank == 0 ? ncclSend(data, 1, ncclInt, 1, comm, nullptr) : ncclRecv(data, 1, ncclInt, 0, comm, nullptr);
               gpu.device_synchronize();
             }));
}

TEST_CASE("Two communicators need one order") {
  const auto crossed = [](Process& self) {
    ncclComm_t comms[] = {self.warm(), self.warm()};
    int* const data = zeros(2);
    cudaStream_t streams[] = {new_stream(), new_stream()};
    SUCCEEDS(sum(data, comms[self.rank], streams[0]));
    SUCCEEDS(gpu.stream_synchronize(streams[1]));  // Any wait of the host starts all that can start.
    SUCCEEDS(sum(data + 1, comms[1 - self.rank], streams[1]));
    EXPECT_EQ(simulator::counters().unordered_launches, 1);
    return streams[1];
  };
  is_refused("order two communicators differently", 2, crossed);
  const auto finishes = [&](Process& self) {
    SUCCEEDS(gpu.stream_synchronize(crossed(self)) | gpu.device_synchronize());
  };
  passes(2, finishes, {.mismatch = simulator::Mismatch::hang});
  const auto deadlocks = [&](Process& self) { EXPECT(stays_busy(crossed(self))); };
  passes(2, deadlocks, {.max_delay_us = 0, .one_kernel_at_a_time = true, .mismatch = simulator::Mismatch::hang});
}

TEST_CASE("A first use blocks the host, and a send is never buffered") {
  passes(2, [](Process& self) {
    ncclComm_t comm = self.connect();
    int* const data = upload<int>({self.rank + 1});
    const auto transfer = [&] {
      SUCCEEDS(self.rank == 0 ? ncclSend(data, 1, ncclInt, 1, comm, nullptr)
                              : ncclRecv(data, 1, ncclInt, 0, comm, nullptr));
    };
    const auto rank_0_first = [&](const std::function<void()>& call) {
      if (self.rank == 0) return EXPECT(blocks_until(call, [&] { self.barrier(); }));
      self.barrier();
      call();
    };
    if (self.rank == 0) SUCCEEDS(sum(data, comm, nullptr, 0));  // No peer is needed at count 0.
    rank_0_first([&] { SUCCEEDS(sum(data, comm)); });
    rank_0_first(transfer);
    SUCCEEDS(gpu.device_synchronize());
    rank_0_first([&] {
      transfer();
      SUCCEEDS(gpu.stream_synchronize(nullptr));
    });
    EXPECT_EQ(download(data, 1), vector{3});
    EXPECT_EQ(simulator::counters().connections, 2);
  });
}

TEST_CASE("The first sends and recvs of a pair must connect the same directions") {
  const auto exchange_grouped_on = [](int ranks) {
    return [=](Process& self) {
      ncclComm_t comm = self.connect();
      int* const data = upload<int>({self.rank + 1, 0});
      const auto exchange = [&] {
        SUCCEEDS(ncclSend(data, 1, ncclInt, 1 - self.rank, comm, nullptr));
        SUCCEEDS(ncclRecv(data + 1, 1, ncclInt, 1 - self.rank, comm, nullptr));
      };
      self.rank < ranks ? static_cast<void>(grouped(exchange)) : exchange();
      EXPECT_EQ(download(data + 1, 1), vector{2 - self.rank});
    };
  };
  passes(2, exchange_grouped_on(2));
  is_refused("connect different directions", 2, exchange_grouped_on(1));
  is_refused("connect different directions", 2, exchange_grouped_on(0));
}

TEST_CASE("A group is dropped by one bad call, and is no sequence") {
  passes(1, [](Process& self) {
    ncclComm_t comm = self.connect();
    int* const data = upload<int>({1, 2});
    EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
    SUCCEEDS(grouped([] { EXPECT_EQ(simulator::census().open_groups, 1); }));
    EXPECT_EQ(ncclSend(data, 1, ncclInt, 0, comm, nullptr), ncclInvalidUsage);
    const auto copy_and_fail = [&] {
      SUCCEEDS(ncclSend(data, 1, ncclInt, 0, comm, nullptr) | ncclRecv(data + 1, 1, ncclInt, 0, comm, nullptr));
      EXPECT_EQ(ncclSend(data, 1, ncclInt, 1, comm, nullptr), ncclInvalidArgument);
    };
    EXPECT_EQ(grouped(copy_and_fail), ncclInvalidArgument);
    EXPECT_EQ(download(data, 2), vector{1, 2});
    SUCCEEDS(grouped([&] {  // One rank's collective does not wait for the group's end.
      SUCCEEDS(ncclBroadcast(data, data + 1, 1, ncclInt, 0, comm, nullptr));
      EXPECT_EQ(download(data, 2), vector{1, 1});
    }));
  });
  is_refused("one depends on the other", 2, [](Process& self) {
    ncclComm_t comm = self.connect();
    int* const data = zeros(1);
    grouped([&] {
      SUCCEEDS(sum(data, comm) | ncclSend(data, 1, ncclInt, 1 - self.rank, comm, nullptr) |
               ncclRecv(nullptr, 0, ncclInt, 1 - self.rank, comm, nullptr));
    });
  });
  is_refused("mixes blocking and non-blocking", 2, [](Process& self) {
    ncclComm_t comms[] = {self.connect(true), self.connect(false)};
    grouped([&] { SUCCEEDS(sum(zeros(1), comms[0]) | sum(zeros(1), comms[1])); });
  });
  is_refused("mixes traffic", 2, [](Process& self) {
    ncclComm_t comm = self.connect();
    grouped([&] {
      SUCCEEDS(sum(zeros(1), comm) | ncclCommInitRankConfig(&comm, 2, self.shared_id(), self.rank, nullptr));
    });
  });
}

TEST_CASE("All ranks capture an operation or none does") {
  const auto replay_on = [](int ranks, bool is_warm = true) {
    return [=](Process& self) {
      ncclComm_t comm = is_warm ? self.warm() : self.connect();
      int* const data = upload<int>({1});
      cudaStream_t stream = new_stream();
      cudaGraph_t graph = nullptr;
      cudaGraphExec_t instance = nullptr;
      SUCCEEDS(gpu.stream_begin_capture(stream, cudaStreamCaptureModeGlobal));
      if (!is_warm) return EXPECT_EQ(sum(data, comm, stream), ncclUnhandledCudaError);
      EXPECT_EQ(grouped([&] { SUCCEEDS(sum(data, comm, stream) | sum(data, comm, new_stream())); }), ncclInvalidUsage);
      SUCCEEDS(sum(data, comm, stream));
      SUCCEEDS(gpu.stream_end_capture(stream, &graph));
      SUCCEEDS(gpu.graph_instantiate(&instance, graph, 0));
      for (int round = 0; round < 3; ++round) {
        SUCCEEDS(self.rank < ranks ? +gpu.graph_launch(instance, stream) : +sum(data, comm, stream));
      }
      EXPECT_EQ(download(data, 1), vector{8});
    };
  };
  passes(2, replay_on(2));
  passes(2, replay_on(2, false));
  is_refused("from a graph", 2, replay_on(1));
}

TEST_CASE("The arithmetic is NCCL's") {
  passes(3, [](Process& self) {
    ncclComm_t comm = self.connect();
    EXPECT_EQ(reduced<int8_t>(comm, 67, ncclInt8, ncclAvg), -18);  // 201 wraps to -55.
    const float nan_on_one = self.rank == 1 ? NAN : static_cast<float>(self.rank);
    EXPECT_EQ(reduced(comm, nan_on_one, ncclFloat, ncclMax), 2);
    EXPECT_EQ(reduced(comm, nan_on_one, ncclFloat, ncclMin), 0);
    // In bfloat16 a third is 171/512, so the mean of 5, 0 and 0 is 1.671875 and not the nearer 1.6640625.
    EXPECT_EQ(reduced<uint16_t>(comm, self.rank == 0 ? 0x40a0 : 0, ncclBfloat16, ncclAvg), 0x3fd6);
  });

  // 256 + 1 + 1 in bfloat16 is 258 only when the 256 comes last.
  std::set<std::string> sums;
  for (int seed = 0; seed < 10; ++seed) {
    const auto add = [](Process& self) {
      std::printf("%x", reduced<uint16_t>(self.connect(), self.rank == 0 ? 0x4380 : 0x3f80, ncclBfloat16, ncclSum));
    };
    sums.insert(simulate(3, add, {.seed = seed})[0].output);
  }
  CHECK(sums == std::set<std::string>{"4380", "4381"});
}

}  // namespace
}  // namespace meshcomm::test
