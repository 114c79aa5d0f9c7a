// Runs every C++ block of the manual. Each case declares the names that its blocks take for granted.
#include <spdlog/spdlog.h>

#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/nccl_access.h"
#include "meshcomm/core/dlpack.h"
#include "meshcomm/meshcomm.h"
#include "tests/checkpoint/files.h"
#include "tests/rendezvous/planes.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm {
#include "gpu/reference.inc"
}  // namespace meshcomm

namespace meshcomm::test {
namespace {

void run_blocks(int ranks, const std::function<absl::Status(const World&)>& blocks) {
  on_ranks(ranks, [&](const World& world) { EXPECT_OK(blocks(world)); });
}

Tensor counted(const World& world, Dims shape) { return tensor_of(world, iota(count_of(shape)), shape); }
DeviceMesh mesh_of(const World& world, const char* outer) {
  return VALUE(DeviceMesh::create(world, {{outer, 2}, {"tp", -1}}));
}

// For blocks that call World::from_env, beside the world that they are given.
void set_launcher_variables(const World& world, int port) {
  setenv("RANK", std::to_string(world.rank().value()).c_str(), 1);
  setenv("WORLD_SIZE", std::to_string(world.size()).c_str(), 1);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  setenv("MASTER_PORT", std::to_string(port).c_str(), 1);
}

TEST_CASE("the README's program prints what it says") {
  const std::string programs = PROGRAMS;
  const Outcome outcome = run_program({programs + "meshcomm", "run", "-n", "4", programs + "readme_program"}, {});
  require_all_ok({outcome});
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(outcome.output.find(absl::StrCat("GlobalRank(", rank, ") holds float32[3,1]")) != std::string::npos);
  }
}

TEST_CASE("the guide's code runs") {
  const HeldPort held;
  run_blocks(8, [port = held.number()](const World& outer) {
    set_launcher_variables(outer, port);
#include "guide/worlds-and-groups.inc"
    const int rank = world.rank().value();
    if (const Tensor tensor = tensor_of(world, Ints{rank}, {1}); rank >= 4) {
#include "guide/two-kinds-of-rank.inc"
      EXPECT_EQ(values_of(tensor), Ints{4});
    }
    std::vector<float> storage(size_t{1024} * 768);
    float* const pointer = storage.data();
#include "guide/tensors.inc"
    EXPECT_EQ(mine.nbytes(), 2 * fast.nbytes());

    const Tensor activations = counted(world, {2});
    const Tensor shard = counted(world, {2});
    const Tensor whole = counted(world, {8});
#include "guide/collectives.inc"
    EXPECT_EQ(values_of(activations), Ints{0, 4});
    EXPECT_EQ(values_of(whole), Ints{0, 1, 0, 1, 0, 1, 0, 1});
    {
      const Tensor shard = counted(world, {Ints{2, 2, 1, 0}[rank % 4]});
      const Tensor whole = counted(world, {5});
#include "guide/collectives-2.inc"
      EXPECT_EQ(values_of(whole), Ints{0, 1, 0, 1, 0});
    }
    const ProcessGroup pp = VALUE(mesh.group("dp"));
    const GroupRank next(1 - pp.rank().value());
    const Tensor gradients = counted(world, {2});
    const auto compute = [] {};
#include "guide/collectives-3.inc"
    EXPECT_EQ(values_of(gradients), Ints{0, 4});
    return world.close();
  });
}

TEST_CASE("the code on meshes, streams and connecting runs") {
  const HeldPort held;
  run_blocks(8, [address = held.address()](const World& world) {
    const int rank = world.rank().value();
    {
      const Tensor tensor = tensor_of(world, Ints{rank}, {1});
#include "meshes/meshes.inc"
      EXPECT_EQ(values_of(tensor), Ints{rank / 4 * 4});

      const ProcessGroup dp = VALUE(mesh.group("dp"));
      const Tensor activations = counted(world, {2}), gradients = counted(world, {2}), shard = counted(world, {1});
      const Stream compute = nullptr;
      const auto launch_more_kernels = [](Stream) {};
#include "gpu/streams.inc"
      EXPECT_OK(work.wait());
      EXPECT_EQ(values_of(shard), Ints{rank / 4 * 2});
    }
    const DeviceMesh mesh = mesh_of(world, "pp");
    const Tensor weight = counted(world, {4, 4});
#include "meshes/ranks-outside-a-mesh.inc"
    if (rank >= 4) EXPECT_EQ(values_of(VALUE(there.full_tensor())), iota(16));
    {
      const int size = 8;
#include "launching/connecting-by-hand.inc"
      return world.close();
    }
  });
}

TEST_CASE("the code on placements runs") {
  run_blocks(4, [](const World& world) {
    const DeviceMesh mesh = mesh_of(world, "pp");
    const Tensor weight = counted(world, {4, 4});
    const bool trains = world.rank() < GlobalRank(2);
    {
#include "placements/placements-and-dtensors.inc"
      EXPECT_EQ(values_of(whole), iota(16));
    }
    const ProcessGroup pipeline_group = VALUE(mesh.group("pp"));
    const auto mine = trains ? std::optional<AnyTensor>(weight) : std::nullopt;
#include "placements/broadcast_from_owner.inc"
    EXPECT_EQ(values_of(whole), iota(16));

    const auto meta = [] { return VALUE(Tensor::empty({4, 4}, DType::int64, Device::meta())); };
    StateDict state = {{"w", world.rank() == GlobalRank(0) ? weight : meta()}};
#include "placements/broadcast_state.inc"
    EXPECT_EQ(values_of(std::get<Tensor>(state["w"])), iota(16));

    const struct {
      Tensor weight;
      StateDict state() const { return {{"w", weight}}; }
    } model{trains ? weight : meta()};
    const ProcessGroup both_sides = world.group();
#include "placements/transfer.inc"
    EXPECT_EQ(values_of(model.weight), iota(16));
    return absl::OkStatus();
  });
}

TEST_CASE("the code on checkpoints runs") {
  const TemporaryDirectory directory;
  write_file(directory / "gpt2/model.safetensors", safetensors({counting("wte.weight", {4, 2})}));
  run_blocks(2, [&](const World& world) {
    fs::current_path(directory.path());
    const ProcessGroup group = world.group();
    const auto train_some_more = [](StateDict&) {};
    for (const bool resumes : {false, true}) {
      StateDict state = {{"w", counted(world, {2})}};
      int step = resumes ? 0 : 100;
#include "checkpoints/checkpoints.inc"
      EXPECT_EQ(step, resumes ? 300 : 200);
    }
    const DeviceMesh tp_mesh = VALUE(DeviceMesh::create(world, {{"tp", 2}}));
#include "checkpoints/checkpoints-2.inc"
    EXPECT_EQ(values_of(VALUE(full_tensor(state["lm_head.weight"]))), iota(8));
    return absl::OkStatus();
  });
}

// Stand-ins for the host framework. tests/embedding has the same calls on libtorch and on a real MPI.
namespace at {
struct Tensor {
  meshcomm::Tensor inner;
  Tensor t() const { return {VALUE(inner.transpose(0, 1))}; }
};
DLManagedTensor* toDLPack(const Tensor& tensor) { return VALUE(to_dlpack(tensor.inner)); }
Tensor fromDLPack(DLManagedTensor* managed) { return {VALUE(from_dlpack(managed))}; }
}  // namespace at

constexpr int MPI_INT = sizeof(int), MPI_CHAR = 1;
void MPI_Bcast(void* data, int count, int width, int root, const ProcessGroup& group) {
  const Tensor bytes = VALUE(Tensor::view(data, {count * width}, DType::uint8, Device::cpu()));
  EXPECT_OK(group.broadcast(bytes, GroupRank(root)));
}

TEST_CASE("the code on living inside another framework runs") {
  const HeldPort held;
  run_blocks(2, [port = held.number()](const World& outer) {
    const ProcessGroup group = outer.group();
    const at::Tensor gradient{counted(outer, {2, 2})};
    const DeviceMesh mesh = VALUE(DeviceMesh::create(outer, {{"tp", 2}}));
    const DTensor weight = VALUE(DTensor::distribute(counted(outer, {4}), mesh, {Shard{0}}));
#include "embedding/tensors-by-dlpack.inc"
    EXPECT_EQ(values_of(gradient.inner), Ints{0, 2, 4, 6});
    EXPECT_EQ(values_of(theirs.inner), iota(4));
    {
      set_launcher_variables(outer, port);
      const struct {
        static void* allocate(int64_t bytes, Stream) { return std::malloc(bytes); }
        static void free(void* data) { std::free(data); }
      } pool;
#include "embedding/memory-and-log.inc"
      EXPECT_OK(world.close());
    }
    const ProcessGroup& team = group;
    const int rank = outer.rank().value(), size = 2;
#include "embedding/a-world-from-your-mpi.inc"
    return world.close();
  });
}

}  // namespace
}  // namespace meshcomm::test
