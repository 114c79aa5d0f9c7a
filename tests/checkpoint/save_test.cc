#include <random>

#include "absl/strings/str_cat.h"
#include "tests/checkpoint/states.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

using checkpoint::latest;
using checkpoint::load;
using checkpoint::Metadata;
using checkpoint::save;
using checkpoint::start_save;

// Of each file, the bytes after its header.
std::map<std::string, int64_t> data_bytes(const fs::path& directory) {
  std::map<std::string, int64_t> sizes;
  for (const std::string& name : names_in(directory)) {
    if (!name.ends_with(".safetensors")) continue;
    int64_t header = 0;
    EXPECT(std::ifstream(directory / name).read(reinterpret_cast<char*>(&header), sizeof(header)));
    sizes[name] = static_cast<int64_t>(fs::file_size(directory / name)) - header - 8;
  }
  return sizes;
}

int64_t total_data_bytes(const fs::path& directory) {
  int64_t total = 0;
  for (const auto& [name, bytes] : data_bytes(directory)) total += bytes;
  return total;
}

TEST_CASE("every dtype, odd name and piece of metadata comes back as it was saved") {
  const TemporaryDirectory directory;
  const Metadata metadata = {
      {"step", "5"}, {"", ""}, {"\xc3\xa9\"\n", "{\\}"}, {"state", std::string("\xff\0\x80", 3)}};
  on_ranks(2, [&](const World& world) {
    StateDict state;
    for (const DType dtype : kAllDTypes) {
      for (const Shape& shape : {Shape{3, 5}, Shape{}, Shape{2, 0}}) {
        const Tensor tensor = VALUE(world.empty(shape, dtype));
        set_bytes(tensor, random_bytes(tensor.nbytes(), state.size()));
        state[to_string(dtype) + to_string(shape)] = tensor;
      }
    }
    for (const char* name : {"", "../a \"b\"\\\n", "\xe2\x82\xac"})
      state[name] = counted(world, {2}, std::ssize(state));
    state["strided"] = VALUE(VALUE(counted(world, {4, 6}).narrow(1, 1, 3)).transpose(0, 1));
    state["on the host"] = VALUE(Tensor::from_vector<int64_t>({7}, {}));
    EXPECT_OK(save(world.group(), directory / "new/parent/step/", state,
                   world.rank() == GlobalRank(1) ? metadata : Metadata()));

    StateDict back = VALUE(checkpoint::describe(directory / "new/parent/step"));
    EXPECT_EQ(VALUE(load(world.group(), directory / "new/parent/step", back)).metadata, metadata);
    EXPECT_EQ(back.size(), state.size());
    for (const auto& [name, entry] : state) {
      const Context context(name);
      const auto &saved = std::get<Tensor>(entry), &loaded = std::get<Tensor>(back.at(name));
      EXPECT(loaded.dtype() == saved.dtype() && loaded.shape() == saved.shape());
      EXPECT_EQ(bytes_of(loaded), bytes_of(saved));
    }
    EXPECT_OK(save(world.group(), directory / "nothing", {}));
    EXPECT(load_whole(world.group(), directory / "nothing").empty());
  });
}

TEST_CASE("what 4 ranks save in any layout is stored once, and resumes on 3, 2 or 1 in any other") {
  const TemporaryDirectory directory;
  const std::vector<std::string> layouts = {"R,R",
                                            "S(0),S(0)",
                                            "S(1),S(2)",
                                            "S(2),S(2)",
                                            "S(0,order=1),S(0)",
                                            "S(-1),R",
                                            "R,S(0)",
                                            "S(0),S(1,segments=[6,3,3])",
                                            "S(1,block=8),S(0,sizes=[1,4])",
                                            "P(sum),S(0)",
                                            "P(max),P(max)",
                                            "S(1),P(product)"};
  const Shape shape = {5, 12, 3};
  on_ranks(4, [&](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}, global_ranks({3, 1, 2, 0})));
    StateDict state;
    for (const std::string& layout : layouts) state[layout] = spread(mesh, layout, shape, std::ssize(layout));
    state["with empty shards"] = spread(mesh, "S(0),S(0)", {1, 2});
    state["scalar"] = spread(mesh, "P(sum),R", {}, 9);
    EXPECT_OK(save(world.group(), directory / "a", state));
    EXPECT_EQ(total_data_bytes(directory / "a"), (std::ssize(layouts) * count_of(shape) + 3) * 8);
    const StateDict whole = load_whole(world.group(), directory / "a");
    for (const auto& [name, entry] : state) EXPECT_EQ(values_at(whole, name), values_at(state, name));
  });
  for (const int size : {3, 2, 1}) {
    on_ranks(size, [&](const World& world) {
      const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", size}}));
      for (const char* text : {"R", "S(0)", "S(2)", "S(1,segments=[4,8])", "P(sum)", "P(product)", "P(min)"}) {
        const Context context(text);
        StateDict state;
        for (const std::string& layout : layouts) {
          state[layout] = VALUE(DTensor::meta(mesh, VALUE(parse_placements(text)), shape, DType::int64));
        }
        EXPECT_OK(load(world.group(), directory / "a", state));
        for (const std::string& layout : layouts) EXPECT_EQ(values_at(state, layout), iota(180, std::ssize(layout)));
      }
    });
  }
}

TEST_CASE("random pieces that overlap are stored once, and load into other random pieces") {
  const TemporaryDirectory directory;
  on_ranks(3, [&](const World& world) {
    std::mt19937 random(world.rank().value());
    const Tensor whole = counted(world, {9, 7});
    const auto random_piece = [&](const Tensor& of) -> Pieces::Piece {
      const Shape offset = {static_cast<int64_t>(random() % 9), static_cast<int64_t>(random() % 7)};
      const Tensor rows = VALUE(of.narrow(0, offset[0], static_cast<int64_t>(random() % (10 - offset[0]))));
      return {offset, VALUE(rows.narrow(1, offset[1], static_cast<int64_t>(random() % (8 - offset[1]))))};
    };
    StateDict state, targets;
    for (int index = 0; index < 20; ++index) {
      const int64_t first_row = int64_t{3} * world.rank().value();
      Pieces pieces{{9, 7}, DType::int64, {{{first_row, 0}, VALUE(counted(world, {9, 7}).narrow(0, first_row, 3))}}};
      for (int more = 0; more < index % 3; ++more) pieces.pieces.push_back(random_piece(whole));
      state[absl::StrCat(index)] = pieces;
      targets[absl::StrCat(index)] = Pieces{{9, 7}, DType::int64, {random_piece(filled(world, {9, 7}))}};
    }
    EXPECT_OK(save(world.group(), directory / "a", state));
    EXPECT_EQ(total_data_bytes(directory / "a"), 20 * 63 * 8);
    EXPECT_OK(load(world.group(), directory / "a", targets));
    for (const auto& [name, entry] : targets) {
      const auto& [offset, tensor] = std::get<Pieces>(entry).pieces[0];
      const Tensor rows = VALUE(whole.narrow(0, offset[0], tensor.shape()[0]));
      EXPECT_EQ(values_of(tensor), values_of(VALUE(rows.narrow(1, offset[1], tensor.shape()[1]))));
    }
  });
}

TEST_CASE("replicas share the writing, and a load reads only the blocks that a rank needs") {
  const TemporaryDirectory directory;
  on_ranks(3, [&](const World& world) {
    const Shape shape = {1537, 1024};  // 12 MiB
    StateDict large = {{"w", counted(world, shape)}}, small;
    for (int index = 0; index < 30; ++index) small[absl::StrCat(index)] = counted(world, {100}, index);
    for (const auto& [name, state] : {std::pair{"large", large}, std::pair{"small", small}}) {
      EXPECT_OK(save(world.group(), directory / name, state));
      const int64_t share = total_data_bytes(directory / name) / 3;
      EXPECT_EQ(data_bytes(directory / name).size(), 3);
      for (const auto& [file, bytes] : data_bytes(directory / name)) EXPECT(std::abs(bytes - share) <= share / 5);
    }
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 3}}));
    StateDict shards = {{"w", VALUE(DTensor::meta(mesh, {Shard{0}}, shape, DType::int64))}};
    const int64_t before = bytes_read();
    EXPECT_OK(load(world.group(), directory / "large", shards));
    EXPECT(bytes_read() - before < 6 << 20);
    EXPECT_EQ(values_at(shards, "w"), iota(count_of(shape)));
  });
}

TEST_CASE("tied weights are stored once, and are still tied afterwards") {
  const TemporaryDirectory directory;
  on_ranks(3, [&](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 3}}));
    const DTensor embedding = spread(mesh, "S(0)", {2, 4});
    const Tensor storage = counted(world, {6});
    StateDict state = {{"wte", embedding}, {"head", embedding}};
    for (const char* name : {"view 1", "view 2"}) state[name] = VALUE(storage.narrow(0, 1, 3));
    state["tied on one rank"] = counted(world, {5});
    state["x"] = world.rank() == GlobalRank(1) ? state["tied on one rank"] : counted(world, {5});
    EXPECT_OK(save(world.group(), directory / "a", state));
    EXPECT_EQ(total_data_bytes(directory / "a"), (8 + 3 + 5 + 5) * 8);

    const StateDict whole = load_whole(world.group(), directory / "a");
    const auto memory_of = [&](const char* name) { return std::get<Tensor>(whole.at(name)).data(); };
    EXPECT(memory_of("wte") == memory_of("head") && memory_of("view 1") == memory_of("view 2"));
    EXPECT(memory_of("x") != memory_of("tied on one rank"));
    StateDict untied = {{"wte", meta({2, 4})}, {"head", meta({2, 4})}};
    EXPECT_OK(load(world.group(), directory / "a", untied));
    for (const char* name : {"wte", "head"}) EXPECT_EQ(values_at(untied, name), iota(8));
  });
}

TEST_CASE("a group that lacks global rank 0 saves, and its stages may name different tensors") {
  const TemporaryDirectory directory;
  on_ranks(4, [&](const World& world) {
    const int rank = world.rank().value();
    const DeviceMesh last = VALUE(DeviceMesh::create(world, {{"tp", 1}}, global_ranks({3})));
    if (rank < 2) return;
    const ProcessGroup group = VALUE(world.new_group(global_ranks({2, 3})));
    const DTensor head =
        rank == 3 ? spread(last, "S(0)", {4}) : VALUE(DTensor::meta(last, {Shard{0}}, {4}, DType::int64));
    EXPECT_OK(save(group, directory / "a", {{absl::StrCat("rng.", rank), counted(world, {2}, rank)}, {"head", head}}));
    const StateDict whole = load_whole(group, VALUE(latest(group, directory.path())));
    EXPECT_EQ(values_at(whole, "rng.2"), Ints{2, 3});
    EXPECT_EQ(values_at(whole, "rng.3"), Ints{3, 4});
    EXPECT_EQ(values_at(whole, "head"), iota(4));
  });
}

TEST_CASE("a state that cannot be saved fails on all, is named, and leaves nothing behind") {
  const TemporaryDirectory directory, elsewhere;
  on_ranks(3, [&](const World& world) {
    const ProcessGroup group = world.group();
    const int rank = world.rank().value();
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 3}}));
    const Tensor good = counted(world, {3});
    const auto save_with = [&](const std::string& name, const AnyTensor& odd) {
      return save(group, directory / "a", {{rank == 1 ? name : "w", rank == 1 ? odd : good}});
    };
    EXPECT_ERROR(save_with("w", counted(world, {3}, 1)), kFailedPrecondition, "\"w\"", "different values",
                 "global rank 1");
    EXPECT_ERROR(save_with("w", counted(world, {4})), kFailedPrecondition, "\"w\"", "int64[3]", "int64[4]");
    EXPECT_ERROR(save_with("w", meta({3})), kFailedPrecondition, "\"w\"", "meta tensor", "global rank 1");
    EXPECT_ERROR(save_with("w", DTensor()), kInvalidArgument, "\"w\"", "default-constructed");
    EXPECT_ERROR(save_with("\xff", good), kInvalidArgument, "UTF-8");
    EXPECT_ERROR(save_with("__metadata__", good), kInvalidArgument, "__metadata__");
    EXPECT_ERROR(save_with("v", Pieces{{5}, DType::int64, {{{0}, good}}}), kFailedPrecondition, "\"v\"", "[3:5]");
    EXPECT_ERROR(save(group, directory / "a", {}, {{"time", absl::StrCat(rank)}}), kFailedPrecondition, "\"time\"");
    EXPECT_ERROR(start_save(group, directory / "a", {{"w", meta({1})}}), kFailedPrecondition, "meta tensor");
    EXPECT_ERROR(save(group, "", {}), kInvalidArgument, "empty");
    EXPECT_ERROR(save(group, directory / "a.partial", {}), kInvalidArgument, ".partial");
    EXPECT_ERROR(save(ProcessGroup(), directory / "a", {}), kInvalidArgument, "default-constructed");
    EXPECT_ERROR(latest(ProcessGroup(), directory.path()), kInvalidArgument, "default-constructed");
    EXPECT_ERROR(save(group, (rank == 2 ? elsewhere : directory) / "a", {{"w", good}}), kFailedPrecondition,
                 "global rank 2", "file system that they share");
    const ProcessGroup alone = VALUE(world.new_group({world.rank()}));
    EXPECT_ERROR(save(alone, directory / "a", {{"p", spread(mesh, "P(sum)", {3})}}), kInvalidArgument, "\"p\"",
                 "Partial");
    EXPECT(names_in(directory.path()).empty() && names_in(elsewhere.path()).empty());
    EXPECT_OK(group.barrier());
    EXPECT_OK(save_with("w", good));
    EXPECT_ERROR(latest(group, (rank == 2 ? elsewhere : directory).path()), kFailedPrecondition, "global rank 2",
                 "share");
    EXPECT_ERROR(latest(group, (rank == 0 ? elsewhere : directory).path()), kFailedPrecondition, "no checkpoint");
  });
}

TEST_CASE("a save never overwrites, but takes an empty directory and what a crash left") {
  const TemporaryDirectory directory;
  write_file(directory / "full/notes", "mine");
  write_file(directory / "file", "mine");
  write_file(directory / "foreign.partial/folder/notes", "mine");
  write_file(directory / "crashed.partial/shard-00009-model-00001-of-00001.safetensors", "torn");
  write_file(directory / "crashed.partial/0123456789abcdef.lock", "");
  write_file(directory / "download.partial/model.safetensors", "mine");
  write_file(directory / "download.partial/model.safetensors.lock", "");
  for (const char* name : {"empty", "linked"}) fs::create_directory(directory / name);
  fs::create_directory_symlink("linked", directory / "link");
  on_ranks(2, [&](const World& world) {
    const StateDict state = {{"w", counted(world, {3})}};
    for (const char* name : {"full", "file", "foreign", "download"}) {
      EXPECT_ERROR(save(world.group(), directory / name, state), kAlreadyExists, name);
    }
    for (const char* name : {"empty", "crashed", "link"}) {
      EXPECT_OK(save(world.group(), directory / name, state));
      EXPECT_EQ(names_in(directory / name),
                NameSet{"manifest.meshcomm.jsonl", "shard-00001-model-00001-of-00001.safetensors"});
      EXPECT_ERROR(start_save(world.group(), directory / name, state), kAlreadyExists, name);
    }
  });
  for (const char* name : {"full/notes", "file", "foreign.partial/folder/notes", "download.partial/model.safetensors"})
    CHECK(read_file(directory / name) == "mine");
}

TEST_CASE("latest goes by the order of saving, and passes over what is not whole") {
  const TemporaryDirectory directory;
  on_ranks(2, [&](const World& world) {
    const ProcessGroup group = world.group();
    const auto once = [&](const std::function<void()>& change) {
      EXPECT_OK(group.barrier());
      if (group.rank() == GroupRank(0)) change();
      EXPECT_OK(group.barrier());
    };
    EXPECT_ERROR(latest(group, directory / "absent"), kNotFound, "absent");
    EXPECT_ERROR(latest(group, directory.path()), kNotFound, "no complete checkpoint");
    for (const char* name : {"step 9", "step 10", "a"}) {
      EXPECT_OK(save(group, directory / name, {{"w", counted(world, {3})}}));
      EXPECT_EQ(VALUE(latest(group, directory.path())), directory / name);
    }
    EXPECT_ERROR(latest(group, directory / "a"), kNotFound, "a checkpoint itself");
    once([&] {
      fs::last_write_time(directory / "step 9/manifest.meshcomm.jsonl",
                          fs::file_time_type::clock::now() + std::chrono::hours(1));
      fs::create_directory_symlink("a", directory / "z");
      write_file(directory / "logs/events", "");
    });
    EXPECT_EQ(VALUE(latest(group, directory.path())), directory / "a");
    once([&] { fs::rename(directory / "a", directory / "a.partial"); });
    EXPECT_EQ(VALUE(latest(group, directory.path())), directory / "step 10");
    once([&] { fs::resize_file(directory / "step 10/shard-00001-model-00001-of-00001.safetensors", 10); });
    EXPECT_EQ(VALUE(latest(group, directory.path())), directory / "step 9");
  });
}

TEST_CASE("a background save keeps the values that it was given, while the group does collectives") {
  const TemporaryDirectory directory;
  on_ranks(3, [&](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 3}}));
    const ProcessGroup group = world.group();
    StateDict state = {{"w", VALUE(DTensor::meta(mesh, {Shard{1}}, {300, 900}, DType::int64))}};
    EXPECT_OK(save(group, directory / "start", {{"w", counted(world, {300, 900})}}));
    EXPECT_OK(load(group, VALUE(latest(group, directory.path())), state));
    const Tensor local = VALUE(std::get<DTensor>(state["w"]).to_local());
    std::vector<Ints> saved;
    std::vector<Work> saves;
    for (int step = 0; step < 3; ++step) {
      saved.push_back(values_at(state, "w"));
      saves.push_back(VALUE(start_save(group, directory / absl::StrCat(step), state)));
      EXPECT_OK(group.all_reduce(local));
    }
    EXPECT_EQ(VALUE(latest(group, directory.path())), directory / "2");
    for (int step = 0; step < 3; ++step) {
      EXPECT_OK(saves[step].wait());
      EXPECT_EQ(values_at(load_whole(group, directory / absl::StrCat(step)), "w"), saved[step]);
    }
  });
  // Neither the Work nor the world is waited for.
  require_all_ok(run_ranks({2}, [&](const World& world) {
    EXPECT_OK(start_save(world.group(), directory / "last", {{"w", counted(world, {1 << 20})}}));
  }));
  EXPECT_OK(checkpoint::describe(directory / "last"));
}

}  // namespace
}  // namespace meshcomm::test
