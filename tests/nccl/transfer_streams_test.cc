// The streams of a started Transfer.
#include "meshcomm/dtensor/transfer_state.h"
#include "tests/nccl/gpus.h"
#include "tests/simulator/memory.h"

namespace meshcomm::test {
namespace {

// Rank 0's columns go to rank 1's, in several rounds.
struct Columns {
  explicit Columns(const World& world) : storage(tensor_of(world, Ints(1200), {30, 40})) {
    StateDict none, state = {{"w", VALUE(storage.transpose(0, 1))}};
    const bool sends = is_rank(world, 0);
    transfer =
        VALUE(Transfer::create(world.group(), sends ? state : none, sends ? none : state, {.scratch_bytes = 4096}));
  }

  Tensor storage;
  Transfer transfer;
};

TEST_CASE("a started transfer packs one round while another travels, and holds up no stream of the caller's") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Columns columns(world);
    const CallOptions on{new_stream(world)};
    EXPECT_OK(VALUE(columns.transfer.start(on)).wait());
    const Tensor fresh = tensor_of(world, iota(1200, 1), {30, 40});
    if (is_rank(world, 0)) {
      simulator::stall_nccl_kernels();
      EXPECT_OK(columns.storage.copy_from(fresh, on));
    }
    const Work work = VALUE(columns.transfer.start(on));
    if (is_rank(world, 0)) {
      const Tensor second_half = internal::TransferState::of(columns.transfer)->pipeline().tensors[1];
      // A copy would be a race, which the simulator does not allow.
      const volatile std::byte* const first =
          simulator::backing_of(second_half.data(), 1, simulator::kAnyDevice, "the test");
      eventually([&] { return *first != std::byte{0}; });
      CUDA_OK(stream_synchronize(on.stream));
      EXPECT(!work.done());
      simulator::stall_nccl_kernels(false);
    }
    EXPECT_OK(work.wait_on(on.stream));
    EXPECT_EQ(values_on(on.stream, columns.storage), iota(1200, 1));
  });
}

TEST_CASE("a started transfer can be captured in a graph", "[hardware]") {
  on_ranks(gpu_job(2), [](const World& world) {
    const Columns columns(world);
    const CallOptions on{new_stream(world)};
    EXPECT_OK(columns.transfer.run(on));
    const Graph graph(on.stream, [&] { EXPECT_OK(VALUE(columns.transfer.start(on)).wait_on(on.stream)); });
    for (int64_t first = 1; first < 3; ++first) {
      if (is_rank(world, 0)) EXPECT_OK(columns.storage.copy_from(tensor_of(world, iota(1200, first), {30, 40}), on));
      graph.launch();
      EXPECT_EQ(values_on(on.stream, columns.storage), iota(1200, first));
    }
  });
}

}  // namespace
}  // namespace meshcomm::test
