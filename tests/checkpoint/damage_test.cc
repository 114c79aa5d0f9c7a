// Checkpoints that were changed after they were saved, and one that must never need changing.
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "meshcomm/checkpoint/checked_file.h"
#include "meshcomm/checkpoint/manifest.h"
#include "meshcomm/checkpoint/save_plan.h"
#include "meshcomm/core/hash.h"
#include "tests/checkpoint/states.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

using checkpoint::describe;
using checkpoint::load;
using checkpoint::save;
using internal::kBlockBytes;

constexpr char kFirstShard[] = "shard-00001-model-00001-of-00001.safetensors";
constexpr char kSecondShard[] = "shard-00002-model-00001-of-00001.safetensors";

void flip_byte(const fs::path& path, int64_t at) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(at).get();
  EXPECT(file.seekp(at).put(static_cast<char>(byte ^ 1)).flush());
}

TEST_CASE("the checkpoint that format version 1 wrote still loads") {
  const fs::path path = fs::path(VERSION_1_FOLDER) / "step-7";
  on_ranks(3, [&](const World& world) {
    EXPECT_EQ(VALUE(checkpoint::latest(world.group(), path.parent_path())), path);
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 3}}));
    StateDict state = VALUE(describe(path));
    EXPECT_EQ(state.size(), 8);
    state["qkv"] = VALUE(DTensor::meta(mesh, {Shard{1}}, {8, 3}, DType::int64));
    EXPECT_EQ(VALUE(load(world.group(), path, state)).metadata,
              checkpoint::Metadata{{"step", "7"}, {"generator", std::string("\xff\0\1", 3)}});
    EXPECT_EQ(values_at(state, "qkv"), iota(24));
    EXPECT_EQ(values_at(state, "embedding"), iota(10, 100));
    EXPECT_EQ(std::get<Tensor>(state["head"]).data(), std::get<Tensor>(state["embedding"]).data());
    EXPECT_EQ(values_at(state, "step"), Ints{7});
    EXPECT_EQ(std::get<Tensor>(state["empty"]).shape(), Shape{0, 4});
    EXPECT_EQ(values_of<bool>(std::get<Tensor>(state["mask"])), std::vector{true, false, true});
    EXPECT_EQ(values_of<float>(std::get<Tensor>(state["norm"])), std::vector{0.5F, -2.0F});
    EXPECT_EQ(values_of<std::complex<double>>(std::get<Tensor>(state["phase"])),
              std::vector<std::complex<double>>{{1, -1}});
  });
}

TEST_CASE("no change to any byte of a checkpoint goes unnoticed", "[cpu]") {
  const TemporaryDirectory directory;
  const fs::path path = directory / "a";
  on_ranks(2, [&](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 2}}));
    EXPECT_OK(save(world.group(), path, {{"w", spread(mesh, "S(1)", {2, 4})}}, {{"step", "1"}}));
  });
  on_ranks(1, [&](const World& world) {
    StateDict state = {{"w", filled(world, {2, 4})}};
    for (const std::string& name : names_in(path)) {
      const std::string whole = read_file(path / name);
      for (int64_t at = 0; at < std::ssize(whole); ++at) {
        const Context context(absl::StrCat("byte ", at));
        flip_byte(path / name, at);
        EXPECT_ERROR(load(world.group(), path, state), kDataLoss, name);
        flip_byte(path / name, at);
      }
      for (const std::string& resized :
           {std::string(), whole.substr(0, whole.size() / 2), whole.substr(0, whole.size() - 1), whole + "\n"}) {
        write_file(path / name, resized);
        EXPECT_ERROR(load(world.group(), path, state), kDataLoss, name);
        EXPECT_ERROR(describe(path), kDataLoss, name);
      }
      fs::remove(path / name);
      EXPECT_ERROR(load(world.group(), path, state), kDataLoss, name);
      write_file(path / name, whole);
    }
    EXPECT_OK(load(world.group(), path / "manifest.meshcomm.jsonl", state));
    EXPECT_EQ(values_at(state, "w"), iota(8));
  });
}

TEST_CASE("damage fails the load on every member, but only if one of them needs the block") {
  const TemporaryDirectory directory;
  on_ranks(2, [&](const World& world) {
    const ProcessGroup group = world.group();
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 2}}));
    const StateDict saved = {{"a", spread(mesh, "S(0)", {4})}, {"b", spread(mesh, "S(0)", {kBlockBytes / 2})}};
    for (const char* name : {"1", "2"}) EXPECT_OK(save(group, directory / name, saved));
    StateDict state = {{"a", filled(world, {4})}};
    EXPECT_ERROR(load(group, directory / absl::StrCat(1 + world.rank().value()), state), kFailedPrecondition,
                 "different");
    if (world.rank() == GlobalRank(0)) {
      flip_byte(directory / "1" / kSecondShard, kBlockBytes + 5);
      fs::remove(directory / "2" / kSecondShard);
    }
    EXPECT_OK(group.barrier());
    EXPECT_ERROR(load(group, directory / "2", state), kDataLoss, kSecondShard, "missing");
    EXPECT_EQ(values_at(state, "a"), Ints(4, -1));
    EXPECT_OK(load(group, directory / "1", state));
    const DTensor b = VALUE(DTensor::meta(mesh, {Shard{0}}, {kBlockBytes / 2}, DType::int64));
    state["b"] = b;
    EXPECT_ERROR(load(group, directory / "1", state), kDataLoss, "global rank 1", kSecondShard, "1048576 to 2097152");
    EXPECT(VALUE(b.to_local()).device().is_meta());
    EXPECT_ERROR(describe(directory / "1" / kFirstShard), kInvalidArgument, "one file of a sharded checkpoint");
  });
}

TEST_CASE("a load that two threads share is whole, and damage is found in the share of either", "[cpu]") {
  const TemporaryDirectory directory;
  on_ranks(1, [&](const World& world) {
    constexpr int64_t kCount = 3 * kBlockBytes / 8 + 5;  // So the shares meet inside a block.
    StateDict saved, state;
    for (int index = 0; index < 6; ++index) {
      saved[absl::StrCat(index)] = counted(world, {kCount}, index);
      state[absl::StrCat(index)] = filled(world, {kCount});
    }
    EXPECT_OK(save(world.group(), directory / "a", saved));
    EXPECT_OK(load(world.group(), directory / "a", state));
    for (int index = 0; index < 6; ++index) EXPECT(values_at(state, absl::StrCat(index)) == iota(kCount, index));
    for (const int64_t block : {1, 9, 17}) {
      const int64_t at = block * kBlockBytes + kBlockBytes / 2;
      flip_byte(directory / "a" / kFirstShard, at);
      EXPECT_ERROR(load(world.group(), directory / "a", state), kDataLoss, absl::StrCat("from ", block * kBlockBytes));
      flip_byte(directory / "a" / kFirstShard, at);
    }
  });
}

TEST_CASE("reads in any order give the file's bytes, and fail exactly if they touch a damaged block", "[cpu]") {
  const TemporaryDirectory directory;
  const Bytes content = random_bytes(4 * kBlockBytes + 1000, 1);
  const std::string text(reinterpret_cast<const char*>(content.data()), content.size());
  const auto file = VALUE(internal::InputFile::open(write_file(directory / "data", text)));
  std::vector<uint64_t> checksums;
  for (size_t at = 0; at < text.size(); at += kBlockBytes)
    checksums.push_back(internal::hash_text(text.substr(at, kBlockBytes)));
  std::mt19937 random(3);
  for (int round = 0; round < 100; ++round) {
    internal::BlockChecks checks{checksums, std::vector<bool>(checksums.size())};
    const int64_t damaged = round % 5;
    ++checks.checksums[damaged];
    const internal::CheckedFile checked(file, checks);
    absl::Status status;
    bool touched = false;
    for (int read = 0; read < 4 && status.ok(); ++read) {
      const int64_t begin = random() % 2 == 0 ? random() % text.size() : random() % 5 * kBlockBytes + random() % 3;
      const int64_t bytes = std::min<int64_t>(1 + random() % (random() % 2 == 0 ? 1'500'000 : 10), file.size() - begin);
      std::string got(bytes, '\0');
      status = checked.read(begin, bytes, got.data());
      EXPECT(!status.ok() || got == text.substr(begin, bytes));
      touched |= begin / kBlockBytes <= damaged && damaged <= (begin + bytes - 1) / kBlockBytes;
    }
    EXPECT_EQ(status.ok() && checked.finish().ok(), !touched);
  }
}

TEST_CASE("a manifest that matches its checksum is still refused if it makes no sense", "[cpu]") {
  const TemporaryDirectory directory;
  write_file(directory / "f", std::string(24, 'x'));
  const std::string good =
      R"({"later":[{"files":1}],"files":[{"name":"f","bytes":24,"data_begin":8,"checksum":"0000000000000000"}],)"
      R"("tilings":[{"shape":[4],"pieces":[{"file":0,"offset":[0],"size":[1]},{"file":0,"offset":[1],"size":[3]}]}],)"
      R"("tensors":[{"name":"w","dtype":"F32","tiling":0},{"name":"v","tied_to":"w"}]})";
  const auto describe_with = [&](const std::string& before, const std::string& after) {
    const std::string contents = absl::StrReplaceAll(good, {{before, after}}) + "\n";
    const std::string head = absl::StrReplaceAll(internal::write_head(contents, 1), {{before, after}});
    return describe(
        write_file(directory / "manifest.meshcomm.jsonl", head + contents + "\"0000000000000000\"\n").parent_path());
  };
  CHECK(VALUE(describe_with("later", "unknown")).size() == 2);
  EXPECT_ERROR(describe_with(R"("version":1)", R"("version":2)"), kFailedPrecondition, "version 2", "newer");
  for (const auto& [before, after, fault] : std::vector<std::array<std::string, 3>>{
           {R"("name":"f")", R"("name":"../f")", "inside its directory"},
           {R"("name":"f")", R"("name":"/f")", "inside its directory"},
           {R"("offset":[1])", R"("offset":[0])", "overlaps"},
           {R"("offset":[1])", R"("offset":[2])", "past the end"},
           {R"("offset":[1])", R"("offset":[1,0])", "past the end"},
           {R"("size":[3])", R"("size":[2])", "no piece holds 1"},
           {R"("size":[3])", R"("size":[-3])", "malformed"},
           {R"("shape":[4])", R"("shape":[4611686018427387904,4])", "impossibly large"},
           {R"("file":0)", R"("file":1)", "no file"},
           {R"("tiling":0)", R"("tiling":1)", "no tiling"},
           {"F32", "F64", "past the end"},
           {"F32", "F16", "do not fill"},
           {"F32", "F4", "dtype"},
           {R"("tied_to":"w")", R"("tied_to":"v")", "tied to none"},
           {R"("name":"v")", R"("name":"w")", "no name of its own"},
           {R"("data_begin":8)", R"("data_begin":"8")", "incomplete"}}) {
    const Context context(after);
    EXPECT_ERROR(describe_with(before, after), kDataLoss, "manifest.meshcomm.jsonl", fault);
  }
}

TEST_CASE("small replicated tensors are written in runs that do not shrink as the group grows", "[cpu]") {
  const int ranks = GENERATE(8, 256);
  constexpr size_t kTensors = 256, kRun = 4;  // A run is a 64th of their bytes.
  internal::SaveListing listing{.forms = {{DType::float32, {1024}, {{{0}, {1024}}}}}};
  for (size_t index = 0; index < kTensors; ++index) listing.entries.push_back({absl::StrCat(1000 + index), 0, index});
  const internal::SavePlan plan =
      VALUE(internal::plan_save(std::vector<std::string>(ranks, listing.encode()), [](int) { return ""; }));
  for (size_t index = 0; index < kTensors; ++index) {
    const internal::StoredTiling& tiling = plan.contents.tilings[plan.contents.tensors[index].tiling];
    EXPECT_EQ(tiling.files, plan.files_of[index / kRun % ranks]);
  }
}

TEST_CASE("a manifest grows with the tensors plus the ranks, not with their product", "[cpu]") {
  constexpr int kRanks = 128, kTensors = 1000;
  std::vector<std::string> listings;
  for (int64_t rank = 0; rank < kRanks; ++rank) {
    // Sharded over 32 ranks and replicated 4 times; replicated on all; and one of the rank's own.
    internal::SaveListing listing{.forms = {{DType::float32, {4096, 64}, {{{rank % 32 * 128, 0}, {128, 64}}}},
                                            {DType::float32, {64}, {{{0}, {64}}}}}};
    for (size_t index = 0; index < kTensors; ++index)
      listing.entries.push_back({absl::StrCat("layer.", index), index % 2, index});
    listing.entries.push_back({absl::StrCat("rng.", rank), 1, kTensors});
    listings.push_back(listing.encode());
  }
  const internal::SavePlan plan = VALUE(internal::plan_save(listings, [](int) { return ""; }));
  CHECK(plan.contents.files.size() == kRanks);
  CHECK(VALUE(internal::write_manifest(plan.contents, 1)).size() < 60 * kTensors + 500 * kRanks);
}

}  // namespace
}  // namespace meshcomm::test
