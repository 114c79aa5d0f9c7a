// Each rule of the simulated CUDA runtime, kept and then broken.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <set>
#include <thread>

#include "absl/time/clock.h"
#include "tests/simulator/rig.h"
#include "tests/support/catch.h"

namespace meshcomm::test {
namespace {

using std::vector;
constexpr int kOnes = 0x01010101;

cudaError_t copy(int* to, const int* from, int count, cudaStream_t stream) {
  return gpu.memcpy_async(to, from, count * sizeof(int), cudaMemcpyDeviceToDevice, stream);
}

// Copies one column of a matrix of 4 by 4 with our copy kernel.
cudaError_t copy_column(int* to, const int* from, cudaStream_t stream, int unit_bytes = 4) {
  const auto args = std::make_unique<internal::cuda::CopyArgs>();
  args->box_count = args->axis_count = args->tiles = 1;
  args->boxes[0] = {.to = reinterpret_cast<std::byte*>(to),
                    .from = reinterpret_cast<const std::byte*>(from),
                    .run_bytes = unit_bytes,
                    .chunks = 4,
                    .run_chunks = 1,
                    .axis_count = 1,
                    .unit_bytes = unit_bytes};
  args->axes[0] = {4, 16, 16};
  return gpu.launch_copy(*args, stream);
}

cudaStream_t capturing_stream(cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal,
                              unsigned flags = cudaStreamNonBlocking) {
  cudaStream_t stream = new_stream(flags);
  SUCCEEDS(gpu.stream_begin_capture(stream, mode));
  return stream;
}

cudaError_t end_capture(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  return gpu.stream_end_capture(stream, &graph);
}

cudaError_t on_another_thread(const std::function<cudaError_t()>& call) {
  cudaError_t result = cudaSuccess;
  std::thread([&] { result = call(); }).join();
  return result;
}

TEST_CASE("A dropped event wait is refused") {
  const auto hand_over = [](bool waits) {
    return [=](Process&) {
      int* const data = zeros(2);
      cudaStream_t producer = new_stream();
      cudaStream_t consumer = new_stream();
      SUCCEEDS(fill(data, 1, 1, producer));
      if (waits) SUCCEEDS(gpu.stream_wait_event(consumer, record(producer), 0));
      absl::SleepFor(absl::Milliseconds(5));  // That the fill is done by now excuses nothing.
      SUCCEEDS(copy(data + 1, data, 1, consumer));
      EXPECT_EQ(download(data, 2), vector{kOnes, kOnes});
    };
  };
  passes(1, hand_over(true));
  is_refused("cudaMemcpyAsync reads memory that the fill kernel uses on another stream", 1, hand_over(false));

  is_refused("no dependency", 1, [](Process&) {
    int* const data = zeros(2);
    cudaStream_t producer = new_stream();
    cudaEvent_t too_early = record(producer);
    SUCCEEDS(copy(data + 1, data, 1, producer));
    SUCCEEDS(gpu.stream_wait_event(nullptr, too_early, 0));
    fill(data, 1, 1, nullptr);
  });
}

TEST_CASE("The legacy stream orders blocking streams and no others") {
  const auto write_twice = [](unsigned flags) {
    return [=](Process&) {
      int* const data = zeros(1);
      SUCCEEDS(fill(data, 1, 2, nullptr));
      SUCCEEDS(fill(data, 1, 3, new_stream(flags)));
      SUCCEEDS(fill(data, 1, 1, nullptr));
      EXPECT_EQ(download(data, 1), vector{kOnes});
    };
  };
  passes(1, write_twice(cudaStreamDefault));
  is_refused("no dependency", 1, write_twice(cudaStreamNonBlocking));
}

TEST_CASE("Boxes that interleave do not race, and boxes that meet do") {
  const auto two_columns = [](int second) {
    return [=](Process&) {
      int* const to = zeros(16);
      const int* const from = upload(vector(16, 7));
      SUCCEEDS(copy_column(to + 1, from, new_stream()));
      SUCCEEDS(copy_column(to + second, from, new_stream()));
      EXPECT_EQ(download(to + 8, 4), vector{0, 7, 7, 0});
    };
  };
  passes(1, two_columns(2));
  is_refused("no dependency", 1, two_columns(1));
}

TEST_CASE("An early free is refused") {
  const auto use_then_free = [](bool waits) {
    return [=](Process&) {
      int* const data = zeros(1);
      SUCCEEDS(fill(data, 1, 1, nullptr));
      for (cudaEvent_t done = record(nullptr); waits && gpu.event_query(done) != cudaSuccess;)
        std::this_thread::yield();
      SUCCEEDS(gpu.free(data));
    };
  };
  passes(1, use_then_free(true));
  is_refused("cudaFree of memory that the fill kernel may still be using", 1, use_then_free(false));
}

TEST_CASE("Bad buffers and stale handles are refused") {
  is_refused("null buffer", 1, [](Process&) { fill(nullptr, 1, 1, nullptr); });
  is_refused("pageable host memory", 1, [](Process& self) { fill(const_cast<int*>(&self.rank), 1, 1, nullptr); });
  is_refused("too short", 1, [](Process&) { fill(zeros(4) + 1, 4, 1, nullptr); });
  is_refused("wrong direction", 1, [](Process& self) { copy(zeros(1), &self.rank, 1, nullptr); });
  is_refused("misaligned", 1, [](Process&) { copy_column(zeros(32) + 1, zeros(32), nullptr, 8); });
  is_refused("overlap", 1, [](Process&) {
    int* const data = zeros(4);
    copy(data + 1, data, 2, nullptr);
  });
  is_refused("memory of device 0", 1, [](Process&) {
    int* const data = zeros(1);
    SUCCEEDS(gpu.set_device(1));
    fill(data, 1, 1, nullptr);
  });
  is_refused("freed memory", 1, [](Process&) {
    int* const data = zeros(1);
    SUCCEEDS(gpu.free(data));
    zeros(1);
    fill(data, 1, 1, nullptr);
  });
  is_refused("already free", 1, [](Process&) {
    int* const data = zeros(1);
    SUCCEEDS(gpu.free(data));
    gpu.free(data);
  });
  is_refused("a stream that was destroyed", 1, [](Process&) {
    cudaStream_t stream = new_stream();
    SUCCEEDS(gpu.stream_destroy(stream));
    record(stream);
  });
  passes(1, [](Process&) {
    cudaStream_t stream = new_stream();
    cudaEvent_t event = record(stream);
    SUCCEEDS(gpu.set_device(1));
    EXPECT_EQ(fill(zeros(1), 1, 1, stream), cudaErrorInvalidResourceHandle);
    EXPECT_EQ(gpu.event_record(event, nullptr), cudaErrorInvalidResourceHandle);
  });
}

TEST_CASE("New memory is poisoned, and the host faults on it") {
  const Outcome outcome = simulate(1, [](Process&) {
    void* memory = nullptr;
    SUCCEEDS(gpu.malloc(&memory, 2));
    EXPECT_EQ(download(static_cast<uint8_t*>(memory), 2), vector(2, simulator::kPoison));
    *static_cast<volatile char*>(memory) = 1;
  })[0];
  CHECK(!outcome.ok());
  CHECK(outcome.output.starts_with("simulator: the host touched device memory"));
}

TEST_CASE("Work runs late, and streams run in the order that the seed picks") {
  std::set<std::string> orders;
  for (int seed = 0; seed < 8; ++seed) {
    const auto race = [](Process&) {
      simulator::pause_streams();
      cudaStream_t first = new_stream();
      cudaStream_t second = new_stream();
      SUCCEEDS(gpu.launch_host_func(
          first, [](void*) { std::printf("a"); }, nullptr));
      SUCCEEDS(gpu.launch_host_func(
          second, [](void*) { std::printf("b"); }, nullptr));
      simulator::pause_streams(false);
      while (stays_busy(first) || stays_busy(second)) {
      }
    };
    orders.insert(simulate(1, race, {.seed = seed, .max_delay_us = 60'000})[0].output);
  }
  CHECK(orders == std::set<std::string>{"ab", "ba"});

  const auto waited_for = [](Process&) {
    SUCCEEDS(fill(zeros(1), 1, 1, nullptr));
    EXPECT(stays_busy(nullptr));
    SUCCEEDS(gpu.stream_synchronize(nullptr));
  };
  passes(1, waited_for, {.max_delay_us = 2'000'000'000});
}

TEST_CASE("Freeing memory and loading a kernel wait for the whole device, and are counted") {
  passes(1, [](Process&) {
    int* const data = zeros(2);
    int* const spare = zeros(1);
    cudaStream_t stream = new_stream();
    const int64_t waits = simulator::counters().host_waits;
    const auto behind_paused_work = [&](const std::function<void()>& call) {
      simulator::pause_streams();
      SUCCEEDS(copy(data, data + 1, 1, stream));
      return blocks_until(call, [] { simulator::pause_streams(false); });
    };
    EXPECT(behind_paused_work([&] { SUCCEEDS(fill(data, 1, 1, stream)); }));
    EXPECT(behind_paused_work([&] { SUCCEEDS(gpu.free(spare)); }));
    SUCCEEDS(fill(data, 1, 1, stream));
    EXPECT_EQ(simulator::counters().host_waits, waits + 2);
  });
}

TEST_CASE("Host callbacks and forked children cannot call CUDA") {
  is_refused("cudaSetDevice was called from a host callback", 1, [](Process&) {
    SUCCEEDS(gpu.launch_host_func(
        nullptr, [](void*) { gpu.set_device(0); }, nullptr));
    gpu.stream_synchronize(nullptr);
  });
  passes(1, [](Process&) {
    SUCCEEDS(gpu.set_device(0));
    if (fork() == 0) _exit(gpu.set_device(0));
    int status = 0;
    wait(&status);
    EXPECT_EQ(WEXITSTATUS(status), cudaErrorInitializationError);
  });
}

TEST_CASE("A graph replays its work and holds its objects until its launches end") {
  passes(1, [](Process&) {
    int* const data = zeros(3);
    SUCCEEDS(gpu.load_kernels());
    cudaStream_t side = new_stream();
    cudaStream_t stream = capturing_stream();
    SUCCEEDS(copy(data + 1, data, 1, stream));
    SUCCEEDS(gpu.stream_wait_event(side, record(stream), 0));
    SUCCEEDS(copy(data + 2, data + 1, 1, side));
    SUCCEEDS(gpu.stream_wait_event(stream, record(side), 0));
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t instance = nullptr;
    static std::atomic<bool> is_released = false;
    SUCCEEDS(gpu.stream_end_capture(stream, &graph));
    SUCCEEDS(gpu.graph_retain(graph, nullptr, [](void*) { is_released = true; }));
    SUCCEEDS(gpu.graph_instantiate(&instance, graph, 0));
    SUCCEEDS(gpu.graph_destroy(graph));
    simulator::pause_streams();
    for (const uint8_t byte : {2, 1}) {
      SUCCEEDS(fill(data, 1, byte, stream));
      SUCCEEDS(gpu.graph_launch(instance, stream));
    }
    SUCCEEDS(gpu.graph_exec_destroy(instance));
    EXPECT(stays_busy(stream) && !is_released);
    simulator::pause_streams(false);
    EXPECT_EQ(download(data, 3), vector(3, kOnes));
    while (!is_released) std::this_thread::yield();
  });
  is_refused("freed memory", 1, [](Process&) {
    int* const data = zeros(1);
    cudaStream_t stream = capturing_stream();
    SUCCEEDS(fill(data, 1, 1, stream));
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t instance = nullptr;
    SUCCEEDS(gpu.stream_end_capture(stream, &graph));
    SUCCEEDS(gpu.graph_instantiate(&instance, graph, 0));
    SUCCEEDS(gpu.free(data));
    gpu.graph_launch(instance, stream);
  });
}

TEST_CASE("A capture gives the runtime's errors and is invalidated") {
  passes(1, [](Process&) {
    cudaEvent_t older = record(new_stream());
    const auto invalidates = [](cudaError_t expected, const std::function<cudaError_t(cudaStream_t)>& call) {
      cudaStream_t stream = capturing_stream(cudaStreamCaptureModeGlobal, cudaStreamDefault);
      EXPECT_EQ(call(stream), expected);
      EXPECT_EQ(end_capture(stream), cudaErrorStreamCaptureInvalidated);
    };
    void* memory = nullptr;
    invalidates(cudaErrorStreamCaptureUnsupported, gpu.stream_synchronize);
    invalidates(cudaErrorStreamCaptureUnsupported, [](auto) { return gpu.device_synchronize(); });
    invalidates(cudaErrorStreamCaptureUnsupported, [&](auto) { return gpu.malloc(&memory, 1); });
    invalidates(cudaErrorStreamCaptureIsolation, [&](auto stream) { return gpu.stream_wait_event(stream, older, 0); });
    invalidates(cudaErrorStreamCaptureImplicit, [&](auto) { return gpu.event_record(older, nullptr); });
    invalidates(cudaErrorCapturedEvent, [](auto stream) { return gpu.event_query(record(stream)); });
    invalidates(cudaErrorStreamCaptureWrongThread,
                [](auto stream) { return on_another_thread([=] { return end_capture(stream); }); });
    invalidates(cudaErrorStreamCaptureUnsupported,
                [&](auto) { return on_another_thread([=] { return gpu.event_query(older); }); });
    EXPECT_EQ(gpu.stream_begin_capture(nullptr, cudaStreamCaptureModeGlobal), cudaErrorStreamCaptureUnsupported);

    int* const data = zeros(1);
    cudaStream_t side = new_stream();
    cudaStream_t stream = capturing_stream();
    SUCCEEDS(on_another_thread([=] {
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      SUCCEEDS(gpu.thread_exchange_stream_capture_mode(&mode));
      return gpu.event_query(older);
    }));
    SUCCEEDS(gpu.stream_wait_event(side, record(stream), 0));
    SUCCEEDS(fill(data, 1, 1, side));
    EXPECT_EQ(end_capture(stream), cudaErrorStreamCaptureUnjoined);
  });
}

TEST_CASE("It plays machines with no driver, few GPUs or little memory") {
  const auto count_devices = [](cudaError_t error, int expected) {
    return [=](Process&) {
      int count = -1;
      EXPECT_EQ(gpu.get_device_count(&count), error);
      EXPECT_EQ(count, expected);
    };
  };
  passes(1, count_devices(cudaErrorInsufficientDriver, -1), {.driver = false});
  passes(1, count_devices(cudaErrorNoDevice, -1), {.gpus = 0});
  passes(1, count_devices(cudaSuccess, 2), {.gpus = 2});
  const auto run_out = [](Process&) {
    void* memory = nullptr;
    SUCCEEDS(gpu.malloc(&memory, 1 << 20));
    EXPECT_EQ(gpu.malloc(&memory, 1), cudaErrorMemoryAllocation);
    EXPECT_EQ(gpu.set_device(1), cudaErrorInvalidDevice);
  };
  passes(1, run_out, {.gpus = 1, .memory_mib = 1});
}

TEST_CASE("A chosen call fails once or hangs, and leaks are listed") {
  passes(1, [](Process&) {
    simulator::fail_call("cudaSetDevice", cudaErrorUnknown, 1);
    for (const cudaError_t expected : {cudaSuccess, cudaErrorUnknown, cudaSuccess})
      EXPECT_EQ(gpu.set_device(0), expected);
    EXPECT_EQ(simulator::call_count("cudaSetDevice"), 3);
    simulator::hang_call("cudaSetDevice");
    EXPECT(blocks_until([] { gpu.set_device(0); }, [] { simulator::hang_call("cudaSetDevice", false); }));

    int* const data = zeros(1);
    cudaStream_t stream = new_stream();
    cudaEvent_t event = record(stream);
    EXPECT_EQ(simulator::leaks(), "1 streams, 1 events, 1 allocations");
    SUCCEEDS(gpu.free(data) | gpu.event_destroy(event) | gpu.stream_destroy(stream));
    EXPECT_EQ(simulator::leaks(), "");
  });
}

}  // namespace
}  // namespace meshcomm::test
