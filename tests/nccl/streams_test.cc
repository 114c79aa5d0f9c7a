// Stream order, lifetimes and graphs.
#include "absl/time/clock.h"
#include "meshcomm/dtensor/dtensor.h"
#include "tests/nccl/gpus.h"

namespace meshcomm::test {
namespace {

// Every other element of a tensor, which has to be staged.
Tensor strided(const World& world, int64_t count, int64_t value) {
  return VALUE(tensor_of(world, Ints(2 * count, value), {count, 2}).narrow(1, 0, 1));
}

// `tensor` under an owner of the test's, which `alive` follows.
Tensor watched(const Tensor& tensor, std::weak_ptr<void>& alive) {
  const auto owner = std::make_shared<Tensor>(tensor);
  alive = owner;
  return VALUE(Tensor::view(tensor.data(), tensor.shape(), tensor.dtype(), tensor.device(), tensor.strides(), owner));
}

TEST_CASE("warm calls neither wait for the GPU nor allocate on it, and leave the current device alone") {
  on_ranks(gpu_job(4), [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}));
    const CallOptions on{new_stream(world)};
    const Tensor tensor = strided(world, 6, 1);
    const Tensor halves = VALUE(world.empty({8}, DType::int16, on.stream));
    const DTensor rows = VALUE(DTensor::distribute(tensor_of(world, iota(35), {5, 7}), mesh, {Shard{0}, Shard{1}}));
    const DTensor columns = VALUE(DTensor::empty(mesh, {Shard{1}, Replicate{}}, {5, 7}, DType::int64, on.stream));
    CUDA_OK(device_synchronize());
    CUDA_OK(set_device(9));
    const auto step = [&] {
      EXPECT_OK(world.group().all_reduce(tensor, ReduceOp::sum, on));
      EXPECT_OK(world.group().all_reduce(halves, ReduceOp::max, on));
      EXPECT_OK(VALUE(VALUE(mesh.group("tp")).start({op::AllReduce{tensor, tensor}}, on)).wait_on(on.stream));
      EXPECT_OK(columns.copy_from(rows, on));
      return VALUE(VALUE(columns.redistribute({Shard{0}, Shard{0}}, on)).full_tensor(on));
    };
    EXPECT_EQ(values_on(on.stream, step()), iota(35));

    simulator::pause_streams();
    const int64_t waits = simulator::counters().host_waits;
    const int64_t allocations = simulator::call_count("cudaMalloc");
    step();
    const Tensor whole = step();
    EXPECT_EQ(simulator::counters().host_waits, waits);
    EXPECT_EQ(simulator::call_count("cudaMalloc"), allocations);
    simulator::pause_streams(false);

    EXPECT_EQ(values_on(on.stream, whole), iota(35));
    EXPECT_EQ(values_on(on.stream, tensor), Ints(6, 512));
    int current = 0;
    CUDA_OK(get_device(&current));
    EXPECT_EQ(current, 9);
  });
}

TEST_CASE("started work runs beside the caller's stream until wait_on joins them") {
  on_ranks(gpu_job(2), [](const World& world) {
    const CallOptions on{new_stream(world)};
    const Tensor ones = filled(world, 4, 1);
    const Tensor gradient = filled(world, 4, 0);
    const Tensor activation = filled(world, 4, 0);
    simulator::stall_nccl_kernels();
    EXPECT_OK(gradient.copy_from(ones, on));
    const Work work = VALUE(world.group().start({op::AllReduce{gradient, gradient}}, on));
    EXPECT_OK(activation.copy_from(ones, on));
    EXPECT_EQ(values_on(on.stream, activation), Ints(4, 1));
    EXPECT(!work.done());

    EXPECT_OK(work.wait_on(on.stream));
    EXPECT_OK(activation.copy_from(gradient, on));
    simulator::stall_nccl_kernels(false);
    EXPECT_EQ(values_on(on.stream, activation), Ints(4, 2));
    eventually([&] { return work.done(); });
    EXPECT_OK(work.wait());
  });
}

TEST_CASE("a call packs its input only after the group's last call has unpacked it", "[hardware]") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Tensor tensor = strided(world, 4, 1);
    const CallOptions on{new_stream(world)};
    for (int round = 0; round < 3; ++round) {
      EXPECT_OK(world.group().start({op::AllReduce{tensor, tensor}}));
      EXPECT_OK(world.group().all_reduce(tensor, ReduceOp::sum, on));
    }
    EXPECT_EQ(values_on(on.stream, tensor), Ints(4, 64));
  });
}

TEST_CASE("a call may name the per-thread default stream", "[hardware]") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Tensor tensor = strided(world, 4, 1);
    EXPECT_OK(world.group().all_reduce(tensor, ReduceOp::sum, {cudaStreamPerThread}));
    EXPECT_EQ(values_on(cudaStreamPerThread, tensor), Ints(4, 2));
  });
}

TEST_CASE("dropped tensors are kept, and their memory is not handed out, until the GPU is done") {
  on_ranks(gpu_job(2), [](const World& world) {
    const CallOptions on{new_stream(world)};
    const Tensor sum = filled(world, 64, 0);
    const Tensor copy = filled(world, 64, 0);
    EXPECT_OK(VALUE(world.group().start({op::AllReduce{sum, sum}}, on)).wait());
    std::weak_ptr<void> started;
    std::weak_ptr<void> blocking;
    std::weak_ptr<void> copied;
    std::vector<Tensor> inputs = {watched(filled(world, 64, 1), started), watched(filled(world, 64, 2), blocking),
                                  watched(filled(world, 64, 3), copied)};
    const std::vector<void*> addresses = {inputs[0].data(), inputs[1].data(), inputs[2].data()};

    simulator::pause_streams();
    EXPECT_OK(world.group().start({op::AllReduce{inputs[0], sum}}, on));
    EXPECT_OK(world.group().run(op::AllReduce{inputs[1], sum}, on));
    EXPECT_OK(copy.copy_from(inputs[2], on));
    inputs.clear();
    const Tensor next = VALUE(Tensor::empty({64}, DType::int64, world.device()));
    EXPECT_EQ(std::count(addresses.begin(), addresses.end(), next.data()), 0);
    EXPECT(!started.expired() && !blocking.expired() && !copied.expired());
    simulator::pause_streams(false);

    EXPECT_EQ(values_on(on.stream, sum), Ints(64, 4));
    EXPECT_EQ(values_on(on.stream, copy), Ints(64, 3));
    EXPECT(started.expired() && blocking.expired() && copied.expired());
  });
}

TEST_CASE("close finishes started work, its unpacking and that of a group of one included", "[hardware]") {
  on_ranks(gpu_job(GENERATE(1, 2), {.max_delay_us = 50'000}), [](const World& world) {
    const Tensor ones = filled(world, 4, 1);
    const Tensor copy = filled(world, 4, 0);
    const Tensor sum = strided(world, 4, 1);
    EXPECT_OK(VALUE(world.new_group({world.rank()})).start({op::AllReduce{ones, copy}}));
    if (world.size() > 1) EXPECT_OK(world.group().start({op::AllReduce{sum, sum}}));
    EXPECT_OK(world.close());
    EXPECT_EQ(values_of(copy), Ints(4, 1));
    EXPECT_EQ(values_of(sum), Ints(4, world.size()));
  });
}

TEST_CASE("a freed block goes back to its own stream only, and to the driver when memory runs out") {
  on_ranks(gpu_job(1, {.memory_mib = 64}), [](const World& world) {
    Stream first = new_stream(world);
    Stream second = new_stream(world);
    const auto address = [&](int64_t mib, Stream stream) {
      return VALUE(world.empty({mib << 20}, DType::uint8, stream)).data();
    };
    void* const block = address(20, first);
    EXPECT(address(20, second) != block);
    EXPECT_EQ(address(19, first), block);
    EXPECT_EQ(simulator::call_count("cudaFree"), 0);
    address(60, first);
    EXPECT_EQ(simulator::call_count("cudaFree"), 2);
    EXPECT_ERROR(world.empty({65 << 20}, DType::uint8), kResourceExhausted, "allocate", "cuda:0");
  });
}

TEST_CASE("strided tensors are copied between two GPUs") {
  on_ranks(gpu_job(1), [](const World& world) {
    const Tensor from = VALUE(tensor_of(world, iota(6), {2, 3}).transpose(0, 1));
    const Tensor to = VALUE(VALUE(Tensor::empty({2, 3}, DType::int64, Device::cuda(1))).transpose(0, 1));
    EXPECT_OK(to.copy_from(from, {new_stream(world)}));
    EXPECT_EQ(values_of(to), Ints{0, 3, 1, 4, 2, 5});
  });
}

TEST_CASE("collectives and DTensor::copy_from are captured and replayed", "[hardware]") {
  on_ranks(gpu_job(4), [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}));
    const CallOptions on{new_stream(world)};
    const Tensor tensor = strided(world, 6, 1);
    const Tensor average = filled(world, 6, world.rank().value() * 2);
    const DTensor from = VALUE(DTensor::empty(mesh, {Shard{0}, Shard{1}}, {5, 7}, DType::int64, on.stream));
    const DTensor to = VALUE(DTensor::empty(mesh, {Shard{1}, Shard{0}}, {5, 7}, DType::int64, on.stream));
    std::weak_ptr<void> alive;
    Work work;
    const auto step = [&](const Tensor& temporary) {
      EXPECT_OK(world.group().all_reduce(tensor, ReduceOp::sum, on));
      work = VALUE(VALUE(mesh.group("tp")).start({op::AllReduce{temporary, average, ReduceOp::avg}}, on));
      EXPECT_OK(to.copy_from(from, on));
      EXPECT_OK(work.wait_on(on.stream));
    };
    step(filled(world, 6, 0));
    {
      Tensor temporary = watched(filled(world, 6, world.rank().value() % 2 * 10), alive);
      const Graph graph(on.stream, [&] {
        step(std::exchange(temporary, {}));
        absl::SleepFor(absl::Milliseconds(150));  // Long enough for the watchdog to query its events.
        EXPECT_ERROR(tensor.to_vector<int64_t>(on), kFailedPrecondition, "cannot be captured");
      });
      EXPECT_ERROR(work.wait(), kFailedPrecondition, "captured");
      for (const int64_t round : {1, 2}) {
        const Tensor whole = tensor_of(world, iota(35, round), {5, 7});
        EXPECT_OK(from.copy_from(VALUE(DTensor::distribute(whole, mesh, {Shard{0}, Shard{1}}, GroupRank(0), on)), on));
        graph.launch();
        EXPECT_EQ(values_on(on.stream, VALUE(to.full_tensor(on))), iota(35, round));
      }
      EXPECT_EQ(values_on(on.stream, tensor), Ints(6, 64));
      EXPECT_EQ(values_on(on.stream, average), Ints(6, 5));
      EXPECT(!alive.expired());
    }
    EXPECT_OK(world.close());
    eventually([&] {
      values_on(on.stream, average);  // What a graph kept is dropped in a later call.
      return alive.expired();
    });
  });
}

TEST_CASE("close with a live graph is an error and not a hang", "[hardware]") {
  on_ranks(gpu_job(2), [](const World& world) {
    const CallOptions on{new_stream(world)};
    const Tensor tensor = filled(world, 4, 1);
    EXPECT_OK(world.group().all_reduce(tensor, ReduceOp::sum, on));
    std::optional<Graph> graph;
    graph.emplace(on.stream, [&] { EXPECT_OK(world.group().all_reduce(tensor, ReduceOp::sum, on)); });
    if (is_rank(world, 0)) graph.reset();
    EXPECT_ERROR(world.close(), kFailedPrecondition, "global rank 1 on ", "CUDA graph", "destroy it");
  });
}

// One rank's part in a 1F1B schedule. A stage doubles what it is given, by an all-reduce over tp, in each direction.
class Stage {
 public:
  static constexpr int kStages = 4, kMicrobatches = 6, kWidth = 8;

  explicit Stage(const World& world)
      : world_(world),
        mesh_(VALUE(DeviceMesh::create(world, {{"pp", kStages}, {"dp", 2}, {"tp", 2}}))),
        pp_(VALUE(mesh_.group("pp"))),
        index_(pp_.rank().value()),
        on_{world.device().is_cuda() ? new_stream(world) : nullptr} {
    for (int64_t batch = 1; batch <= kMicrobatches; ++batch) {
      activations_.push_back(filled(world, kWidth, index_ == 0 ? batch : -1));
      gradients_.push_back(filled(world, kWidth, -1));
      shards_.push_back(filled(world, kWidth / 2, -1));
    }
  }

  void train() {
    const int warm_up = kStages - 1 - index_;
    for (int batch = 0; batch < warm_up; ++batch) {
      communicate({recv_forward(batch)});
      forward(batch);
      communicate({send_forward(batch)});
    }
    communicate({recv_forward(warm_up)});
    for (int batch = 0; batch < kMicrobatches; ++batch) {
      const int ahead = batch + warm_up;
      if (ahead < kMicrobatches) forward(ahead);
      communicate({send_forward(ahead), recv_backward(batch)});
      backward(batch);
      communicate({send_backward(batch), recv_forward(ahead + 1)});
    }
    for (int64_t batch = 0; batch < kMicrobatches; ++batch) {
      EXPECT_OK(reductions_[batch].wait());
      EXPECT_EQ(values_on(on_.stream, shards_[batch]), Ints(kWidth / 2, (batch + 1) << (2 * kStages - index_ + 1)));
    }
  }

 private:
  using Message = std::optional<Op>;

  template <class Kind>
  Message message(const std::vector<Tensor>& tensors, int batch, int peer) const {
    if (batch >= kMicrobatches || peer < 0 || peer >= kStages) return std::nullopt;
    return Kind{tensors[batch], GroupRank(peer)};
  }
  Message send_forward(int batch) const { return message<op::Send>(activations_, batch, index_ + 1); }
  Message recv_forward(int batch) const { return message<op::Recv>(activations_, batch, index_ - 1); }
  Message send_backward(int batch) const { return message<op::Send>(gradients_, batch, index_ - 1); }
  Message recv_backward(int batch) const { return message<op::Recv>(gradients_, batch, index_ + 1); }

  void communicate(const std::vector<Message>& messages) const {
    std::vector<Op> ops;
    for (const Message& one : messages) {
      if (one) ops.push_back(*one);
    }
    if (!ops.empty()) EXPECT_OK(VALUE(pp_.start(ops, on_)).wait_on(on_.stream));
  }

  void forward(int batch) const {
    EXPECT_OK(VALUE(mesh_.group("tp")).all_reduce(activations_[batch], ReduceOp::sum, on_));
  }

  void backward(int batch) {
    if (index_ == kStages - 1) EXPECT_OK(gradients_[batch].copy_from(activations_[batch], on_));
    EXPECT_OK(VALUE(mesh_.group("tp")).all_reduce(gradients_[batch], ReduceOp::sum, on_));
    const Tensor bucket = VALUE(world_.empty({kWidth}, DType::int64, on_.stream));
    EXPECT_OK(bucket.copy_from(gradients_[batch], on_));
    reductions_.push_back(VALUE(VALUE(mesh_.group("dp")).start({op::ReduceScatter{bucket, shards_[batch]}}, on_)));
  }

  const World world_;
  const DeviceMesh mesh_;
  const ProcessGroup pp_;
  const int index_;
  const CallOptions on_;
  std::vector<Tensor> activations_, gradients_, shards_;
  std::vector<Work> reductions_;
};

TEST_CASE("a 1F1B pipeline runs with tp all-reduces and gradient reduce-scatters in flight") {
  const bool one_at_a_time = GENERATE(false, true);
  on_ranks(gpu_job(16, {.seed = one_at_a_time ? 5 : 6, .one_kernel_at_a_time = one_at_a_time}), [](const World& world) {
    Stage(world).train();
    EXPECT_EQ(simulator::counters().unordered_launches, 0);
  });
}

TEST_CASE("a 1F1B pipeline runs on the CPU too") {
  on_ranks({16, {Device::cpu(), absl::Seconds(60)}}, [](const World& world) { Stage(world).train(); });
}

}  // namespace
}  // namespace meshcomm::test
