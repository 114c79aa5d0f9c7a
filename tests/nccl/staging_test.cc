// How checkpoints cross the bus.
#include "meshcomm/checkpoint/checkpoint.h"
#include "tests/checkpoint/files.h"
#include "tests/nccl/gpus.h"

namespace meshcomm::test {
namespace {

TEST_CASE("a save and a load follow their stream, and go through one pinned stage") {
  const TemporaryDirectory directory;
  on_ranks(gpu_job(2), [&](const World& world) {
    constexpr int64_t kRows = 1200, kColumns = 1024, kBytes = kRows * kColumns * 8;
    const Stream stream = new_stream(world);
    const int64_t first = world.rank().value();
    const std::string name = std::to_string(first);
    const Tensor values = tensor_of(world, iota(kRows * kColumns, first), {kRows, kColumns});
    const Tensor weight = VALUE(VALUE(world.empty({kColumns, kRows}, DType::int64, stream)).transpose(0, 1));
    const Tensor zeros = VALUE(filled(world, kRows * kColumns, 0).reshape({kRows, kColumns}));
    StateDict state = {{name, weight}};

    EXPECT_OK(weight.copy_from(values, {stream}));
    const Work work = VALUE(checkpoint::start_save(world.group(), directory / "a", state, {}, {stream}));
    EXPECT_EQ(simulator::counters().pinned_bytes, kBytes);
    EXPECT_OK(weight.copy_from(zeros, {stream}));
    EXPECT_OK(work.wait());
    EXPECT_OK(checkpoint::load(world.group(), directory / "a", state, {}, {stream}));
    EXPECT_EQ(simulator::counters().pinned_bytes, 2 * kBytes);
    EXPECT_EQ(simulator::call_count("cudaHostAlloc"), 1);
    EXPECT_EQ(values_on(stream, weight), iota(kRows * kColumns, first));
  });
}

TEST_CASE("a rank that gets no pinned memory fails a background save on all") {
  const TemporaryDirectory directory;
  on_ranks(gpu_job(2), [&](const World& world) {
    const StateDict state = {{std::to_string(world.rank().value()), filled(world, 200'000, 1)}};
    if (is_rank(world, 1)) simulator::fail_call("cudaHostAlloc", cudaErrorMemoryAllocation);
    const Work work = VALUE(checkpoint::start_save(world.group(), directory / "a", state));
    EXPECT_ERROR(work.wait(), kResourceExhausted, "global rank 1", "pinned memory");
    EXPECT_OK(checkpoint::save(world.group(), directory / "a", state));
  });
}

}  // namespace
}  // namespace meshcomm::test
