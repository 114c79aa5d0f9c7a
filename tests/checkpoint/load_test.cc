#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/hugging_face.h"
#include "meshcomm/checkpoint/load_plan.h"
#include "meshcomm/meshcomm.h"
#include "tests/checkpoint/states.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

using checkpoint::load;
using checkpoint::Loaded;
using Names = std::vector<std::string>;

TEST_CASE("what describe gives is loaded with its bytes, in every stored dtype") {
  const std::map<std::string, DType> dtypes = {
      {"BOOL", DType::boolean},       {"U8", DType::uint8},      {"I8", DType::int8},
      {"U16", DType::uint16},         {"I16", DType::int16},     {"U32", DType::uint32},
      {"I32", DType::int32},          {"U64", DType::uint64},    {"I64", DType::int64},
      {"F16", DType::float16},        {"BF16", DType::bfloat16}, {"F32", DType::float32},
      {"F64", DType::float64},        {"C64", DType::complex64}, {"F8_E4M3", DType::float8_e4m3fn},
      {"F8_E5M2", DType::float8_e5m2}};
  std::vector<Stored> stored;
  for (const auto& [name, dtype] : dtypes) {
    for (const Shape& shape : {Shape{3, 5}, Shape{}, Shape{2, 0}}) {
      stored.push_back(
          {name + to_string(shape), name, shape, random_bytes(count_of(shape) * size_of(dtype), stored.size())});
    }
  }
  const TemporaryDirectory directory;
  const fs::path path = write_file(directory / "m.safetensors", safetensors(stored, R"({"format":"pt","step":"5"})"));
  on_ranks(2, [&](const World& world) {
    StateDict state = VALUE(checkpoint::describe(path));
    const StateDict handles = state;
    const Loaded loaded = VALUE(load(world.group(), path, state));
    EXPECT_EQ(loaded.metadata, checkpoint::Metadata{{"format", "pt"}, {"step", "5"}});
    EXPECT(loaded.missing.empty() && loaded.unused.empty());
    for (const Stored& expected : stored) {
      const Context context(expected.name);
      const auto& tensor = std::get<Tensor>(handles.at(expected.name));
      EXPECT_EQ(tensor.device(), world.device());
      EXPECT_EQ(tensor.dtype(), dtypes.at(expected.dtype));
      EXPECT_EQ(tensor.shape(), expected.shape);
      EXPECT_EQ(bytes_of(tensor), expected.bytes);
    }
  });
}

TEST_CASE("a load into any layout gives the shards that distribute gives") {
  const TemporaryDirectory directory;
  write_file(directory / "a.safetensors", safetensors({counting("first", {3}), counting("w", {5, 12, 3})}));
  write_file(directory / "b.safetensors", safetensors({counting("v", {5, 12, 3}, 1000)}));
  write_file(directory / "model.safetensors.index.json", index_of({{"w", "a.safetensors"}, {"v", "b.safetensors"}}));
  on_ranks(5, [&](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}, global_ranks({4, 2, 1, 3})));
    for (const char* text : {"R,R", "S(0),S(0)", "S(1),S(2)", "S(2),S(2)", "S(0,order=1),S(0)", "S(-1),R",
                             "S(0),S(1,segments=[6,3,3])", "S(1,block=8),S(0,sizes=[1,4])"}) {
      const Context context(text);
      const Placements placements = VALUE(parse_placements(text));
      const DTensor w = VALUE(DTensor::meta(mesh, placements, {5, 12, 3}, DType::int64));
      const DTensor v = VALUE(DTensor::empty(mesh, placements, {5, 12, 3}, DType::int64));
      StateDict state = {{"w", w}, {"v", v}, {"tied to w", w}};
      EXPECT_OK(load(world.group(), directory.path(), state));
      if (!mesh.coordinate()) continue;
      for (const auto& [tensor, first] : {std::pair{w, 0}, std::pair{v, 1000}}) {
        const Tensor whole = tensor_of(world, iota(180, first), {5, 12, 3});
        const DTensor expected = VALUE(DTensor::distribute(whole, mesh, placements));
        EXPECT_EQ(values_of(VALUE(tensor.to_local())), values_of(VALUE(expected.to_local())));
        EXPECT_EQ(values_of(VALUE(tensor.full_tensor())), iota(180, first));
      }
    }
  });
}

TEST_CASE("a member reads only its own rows or columns") {
  const TemporaryDirectory directory;
  const Stored weight = counting("w", {64, 4096});
  const fs::path path = write_file(directory / "m.safetensors", safetensors({weight, counting("other", {100'000})}));
  on_ranks(4, [&](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 4}}));
    for (const int dim : {0, 1}) {
      StateDict state = {{"w", VALUE(DTensor::meta(mesh, {Shard{dim}}, weight.shape, DType::int64))}};
      state["tied"] = state["w"];
      const int64_t before = bytes_read();
      EXPECT_OK(load(world.group(), path, state));
      EXPECT(bytes_read() - before < std::ssize(weight.bytes) / 4 + 20'000);
      EXPECT_EQ(values_at(state, "tied"), iota(count_of(weight.shape)));
    }
  });
}

TEST_CASE("pieces and strided views are filled, and nothing around them") {
  const TemporaryDirectory directory;
  const fs::path path =
      write_file(directory / "m.safetensors", safetensors({counting("kv", {2, 3}), counting("w", {2, 3})}));
  on_ranks(4, [&](const World& world) {
    const int head = world.rank().value() / 2;
    const Tensor repeated_head = meta({1, 3});
    const Tensor column = filled(world, {2, 1});
    const Tensor frame = filled(world, {3, 4});
    StateDict state = {{"kv", Pieces{{2, 3}, DType::int64, {{{head, 0}, repeated_head}, {{0, 2}, column}}}},
                       {"w", VALUE(VALUE(frame.narrow(1, 1, 2)).transpose(0, 1))}};
    EXPECT_OK(load(world.group(), path, state));
    EXPECT_EQ(values_of(repeated_head), iota(3, head * 3));
    EXPECT_EQ(values_of(column), Ints{2, 5});
    EXPECT_EQ(values_of(frame), Ints{-1, 0, 3, -1, -1, 1, 4, -1, -1, 2, 5, -1});
  });
}

TEST_CASE("targets may share memory only where they get the same elements") {
  const TemporaryDirectory directory;
  const fs::path path =
      write_file(directory / "m.safetensors", safetensors({counting("a", {4}), counting("b", {2}, 10)}));
  on_ranks(1, [&](const World& world) {
    for (const Tensor& half : {filled(world, {2}), meta({2})}) {
      const bool is_meta = half.device().is_meta();
      StateDict twice = {{"a", Pieces{{4}, DType::int64, {{{0}, half}, {{2}, half}}}}};
      EXPECT_ERROR(load(world.group(), path, twice), kInvalidArgument, "\"a\" at [0] and [2] share memory");
      StateDict across = {{"a", Pieces{{4}, DType::int64, {{{2}, half}}}}, {"b", half}};
      EXPECT_ERROR(load(world.group(), path, across), kInvalidArgument, "\"a\" and \"b\" share memory");
      EXPECT_EQ(half.device().is_meta(), is_meta);
    }
    const Tensor whole = filled(world, {4});
    const Tensor front = VALUE(whole.narrow(0, 0, 3)), back = VALUE(whole.narrow(0, 1, 3));
    StateDict overlapping = {{"a", Pieces{{4}, DType::int64, {{{0}, front}, {{1}, back}}}}};
    EXPECT_OK(load(world.group(), path, overlapping));
    EXPECT_EQ(values_of(whole), iota(4));
  });
}

TEST_CASE("a name counts as stored when it is tied to one that is") {
  const TemporaryDirectory directory;
  const fs::path path =
      write_file(directory / "m.safetensors", safetensors({counting("a", {4}), counting("b", {4}, 10)}));
  on_ranks(1, [&](const World& world) {
    const Tensor embedding = meta({4});
    StateDict by_handle = {{"a", embedding}, {"A head", embedding}, {"b", embedding}};
    const Loaded loaded = VALUE(load(world.group(), path, by_handle));
    EXPECT(loaded.missing.empty() && loaded.unused.empty());
    EXPECT_EQ(values_at(by_handle, "A head"), iota(4));

    const Tensor storage = filled(world, {8});
    StateDict by_view = {{"b", VALUE(storage.narrow(0, 2, 4))}, {"head", VALUE(storage.narrow(0, 2, 4))}};
    EXPECT_OK(load(world.group(), path, by_view));
    EXPECT_EQ(values_at(by_view, "head"), iota(4, 10));

    by_view["head"] = VALUE(storage.narrow(0, 3, 4));
    EXPECT_ERROR(load(world.group(), path, by_view), kNotFound, "\"head\"");
    StateDict untied = {{"a", meta({4})}, {"head", meta({4})}};
    EXPECT_ERROR(load(world.group(), path, untied), kNotFound, "\"head\"");
  });
}

TEST_CASE("missing names are this member's, and unused ones are nobody's") {
  std::vector<Stored> stored = {{"scales", "F8_E8M0", {2}, {1, 2}}};
  for (int layer = 0; layer < 10; ++layer) stored.push_back(counting(absl::StrCat("h.", layer), {2}, layer));
  const TemporaryDirectory directory;
  const fs::path path = write_file(directory / "m.safetensors", safetensors(stored));
  EXPECT_ERROR(checkpoint::describe(path), kInvalidArgument, "\"scales\"", "F8_E8M0");
  on_ranks(4, [&](const World& world) {
    const int rank = world.rank().value();
    if (rank < 2) return;
    const ProcessGroup group = VALUE(world.new_group(global_ranks({3, 2})));
    const std::string own = absl::StrCat("new.", rank);
    StateDict state = {{own, filled(world, {1})}, {"new", meta({1})}};
    for (int layer = rank; layer < 10; layer += 2) state[absl::StrCat("h.", layer)] = meta({2});
    const Loaded loaded = VALUE(load(group, path, state, {.allow_missing = true}));
    EXPECT_EQ(loaded.missing, Names{"new", own});
    EXPECT_EQ(loaded.unused, Names{"h.0", "h.1", "scales"});
    EXPECT_EQ(values_at(state, own), Ints{-1});
    EXPECT(std::get<Tensor>(state["new"]).device().is_meta());
    EXPECT_EQ(values_at(state, absl::StrCat("h.", rank)), iota(2, rank));
  });
}

TEST_CASE("cast converts between floating-point dtypes") {
  const TemporaryDirectory directory;
  const fs::path path =
      write_file(directory / "m.safetensors", safetensors({{"up", "BF16", {2}, as_bytes<uint16_t>({0x3fc0, 0xc000})},
                                                           {"down", "F32", {2}, as_bytes<float>({1.5F, 257.0F})}}));
  on_ranks(1, [&](const World& world) {
    const Tensor up = meta({2}, DType::float32);
    const Tensor down = meta({2}, DType::bfloat16);
    StateDict state = {{"up", up}, {"down", down}};
    EXPECT_ERROR(load(world.group(), path, state), kInvalidArgument, "\"down\"", "float32", "bfloat16", "cast");
    EXPECT_OK(load(world.group(), path, state, {.cast = true}));
    EXPECT_EQ(values_of<float>(up), std::vector{1.5F, -2.0F});
    EXPECT_EQ(bytes_of(down), as_bytes<uint16_t>({0x3fc0, 0x4380}));
    StateDict integers = {{"down", meta({2}, DType::int32)}};
    EXPECT_ERROR(load(world.group(), path, integers, {.cast = true}), kInvalidArgument, "Only floating-point");
  });
}

TEST_CASE("one member's bad entry or path fails the load on all, before any tensor is changed") {
  const TemporaryDirectory directory;
  const fs::path path = write_file(directory / "m.safetensors",
                                   safetensors({counting("a", {2}), counting("b", {2}), counting("h.z", {4})}));
  const fs::path other =
      write_file(directory / "other.safetensors", safetensors({counting("a", {2}), counting("b", {2})}));
  on_ranks(3, [&](const World& world) {
    const Tensor real = filled(world, {2});
    const Tensor unallocated = meta({2});
    const bool culprit = world.rank() == GlobalRank(1);
    const auto load_with = [&](const std::string& name, const AnyTensor& entry) {
      StateDict state = {{"a", real}, {"b", unallocated}};
      if (culprit) state[name] = entry;
      return load(world.group(), path, state);
    };
    EXPECT_ERROR(load_with("y", meta({4})), kNotFound, "global rank 1 on", "m.safetensors", "\"y\"", "allow_missing");
    EXPECT_ERROR(load_with("z", meta({4})), kNotFound, "Did you mean \"h.z\"?");
    EXPECT_ERROR(load_with("h.z", meta({2, 2})), kInvalidArgument, "\"h.z\"", "int64[4]", "int64[2,2]");
    EXPECT_ERROR(load_with("h.z", meta({4}, DType::uint64)), kInvalidArgument, "uint64[4]");
    EXPECT_ERROR(load_with("h.z", Tensor()), kInvalidArgument, "\"h.z\"", "default-constructed");
    EXPECT_ERROR(load_with("h.z", DTensor()), kInvalidArgument, "\"h.z\"", "default-constructed");
    EXPECT_ERROR(load_with("h.z", VALUE(Tensor::view(real.data(), {4}, DType::int64, real.device(), {0}))),
                 kInvalidArgument, "overlaps itself");
    EXPECT_ERROR(load_with("h.z", Pieces{{4}, DType::int64, {{{0}, VALUE(real.narrow(0, 1, 1))}}}), kInvalidArgument,
                 "\"h.z\"", "share memory");
    for (const Pieces::Piece& piece : std::vector<Pieces::Piece>{
             {{3}, meta({2})}, {{-1}, meta({2})}, {{0, 0}, meta({2})}, {{0}, meta({2}, DType::int8)}}) {
      EXPECT_ERROR(load_with("h.z", Pieces{{4}, DType::int64, {piece}}), kInvalidArgument, "\"h.z\"", "piece");
    }

    StateDict state = {{"a", real}, {"b", unallocated}};
    EXPECT_ERROR(load(world.group(), culprit ? directory / "absent" : path, state), kNotFound, "global rank 1 on");
    EXPECT_ERROR(load(world.group(), culprit ? other : path, state), kFailedPrecondition, "different tensors");
    EXPECT_ERROR(load(ProcessGroup(), path, state), kInvalidArgument, "default-constructed");
    EXPECT_EQ(values_of(real), Ints{-1, -1});
    EXPECT(unallocated.device().is_meta());

    EXPECT_OK(load(world.group(), path, state));
    EXPECT_EQ(values_of(unallocated), Ints{0, 1});
  });
}

TEST_CASE("a file that is cut or replaced after its header was read is an error") {
  const TemporaryDirectory directory;
  const std::string content = safetensors({counting("w", {1000})});
  const fs::path path = directory / "m.safetensors";
  on_ranks(1, [&](const World& world) {
    for (const bool cut : {true, false}) {
      const internal::Catalogue catalogue = VALUE(internal::catalogue_model(write_file(path, content)));
      const internal::LoadPlan plan = VALUE(internal::plan_load(catalogue, {{"w", meta({1000})}}, {}, world, nullptr));
      if (cut) {
        fs::resize_file(path, 500);
      } else {
        fs::rename(write_file(directory / "newer", content), path);
      }
      EXPECT_ERROR(internal::read_all(catalogue, plan, nullptr), kDataLoss, "m.safetensors", "while it was being read");
    }
  });
}

}  // namespace
}  // namespace meshcomm::test
