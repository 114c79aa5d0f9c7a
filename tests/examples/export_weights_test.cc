#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "examples/export_weights/pipeline.h"
#include "tests/checkpoint/files.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

using export_weights::GeneratedModel;
using export_weights::partition;
using export_weights::Weight;

Outcome run_job(int ranks, const std::vector<std::string>& arguments) {
  std::vector<std::string> command = {MESHCOMM_COMMAND, "run", "-n", absl::StrCat(ranks), EXPORT_WEIGHTS};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return run_program(command);
}

int times_in(const Outcome& outcome, const std::string& text) {
  return static_cast<int>(std::vector<std::string>(absl::StrSplit(outcome.output, text)).size()) - 1;
}

// "STAGE PLACEMENT" for each name.
std::map<std::string, std::string> places(const StateDict& model, int stages) {
  std::map<std::string, std::string> place;
  for (const Weight& weight : partition(model, stages)) {
    place[weight.name] = absl::StrCat(weight.stage, " ", weight.split ? to_string(Placement(*weight.split)) : "plain");
  }
  return place;
}

const std::vector<Stored> kMixedModel = {
    counting("model.embed_tokens.weight", {5, 2}),
    counting("model.layers.2.self_attn.k_proj.weight", {1, 4}, 100),
    counting("model.layers.2.input_layernorm.weight", {4}, 200),
    counting("model.layers.10.mlp.down_proj.weight", {4, 7}, 300),
    counting("model.layers.10.attention.self.query.bias", {4}, 400),
    counting("model.layers.10.attention.output.dense.bias", {4}, 500),
    counting("model.layers.10.attn.c_attn.weight", {7, 4}, 600),
    counting("lm_head.weight", {5, 2}, 700),
    counting("steps", {}, 800),
    counting("nothing.c_fc.weight", {0, 3}),
    {"mask", "BOOL", {1, 1, 3}, {1, 0, 1}},
};

TEST_CASE("weights are placed by layer and split as Megatron splits them", "[cpu]") {
  auto gpt2 = places(VALUE(checkpoint::describe(VALUE(GeneratedModel::create()).path())), 2);
  CHECK(gpt2["wte.weight"] == "0 S(0)");
  CHECK(gpt2["wpe.weight"] == "0 plain");
  CHECK(gpt2["h.5.attn.c_attn.weight"] == "0 S(1,segments=[64,64,64])");
  CHECK(gpt2["h.6.attn.c_attn.bias"] == "1 S(0,segments=[64,64,64])");
  CHECK(gpt2["h.10.attn.c_proj.weight"] == "1 S(0)");
  CHECK(gpt2["h.10.attn.c_proj.bias"] == "1 plain");
  CHECK(gpt2["h.0.mlp.c_fc.weight"] == "0 S(1)");
  CHECK(gpt2["h.0.ln_1.weight"] == "0 plain");
  CHECK(gpt2["ln_f.bias"] == "1 plain");

  const TemporaryDirectory directory;
  auto mixed = places(VALUE(checkpoint::describe(write_file(directory / "m", safetensors(kMixedModel)))), 2);
  CHECK(mixed["model.embed_tokens.weight"] == "0 S(0)");
  CHECK(mixed["model.layers.2.self_attn.k_proj.weight"] == "0 S(0)");
  CHECK(mixed["model.layers.10.mlp.down_proj.weight"] == "1 S(1)");
  CHECK(mixed["model.layers.10.attention.self.query.bias"] == "1 S(0)");
  CHECK(mixed["model.layers.10.attention.output.dense.bias"] == "1 plain");
  CHECK(mixed["lm_head.weight"] == "1 S(0)");
  CHECK(mixed["steps"] == "1 plain");
}

TEST_CASE("the main job exports a generated model, and reports once") {
  const Outcome outcome = run_job(8, {"--mesh", "pp=2,tp=4"});
  CAPTURE(outcome.output);
  CHECK(outcome.ok());
  for (const char* text : {"pp=2,tp=4 on", "148/148", "Moved", "Time", "Throughput", "Passed"}) {
    CHECK(times_in(outcome, text) == 1);
  }
  CHECK(times_in(outcome, "\r") == 0);
}

TEST_CASE("the main job exports any model's directory, on any pp x tp mesh") {
  const TemporaryDirectory directory;
  std::map<std::string, std::string> file_of;
  for (const Stored& weight : kMixedModel) {
    write_file(directory / (file_of[weight.name] = weight.name + ".safetensors"), safetensors({weight}));
  }
  write_file(directory / "model.safetensors.index.json", index_of(file_of));
  const auto [ranks, mesh] = GENERATE(std::pair(1, "pp=1"), std::pair(6, " TP = 2, pp=-1"), std::pair(3, "tp=3"));
  const Outcome outcome = run_job(ranks, {directory.path(), "--mesh", mesh});
  CAPTURE(outcome.output);
  CHECK(outcome.ok());
  CHECK(times_in(outcome, "11/11") == 1);
}

TEST_CASE("a bad flag, mesh or model gets one message", "[cpu]") {
  const TemporaryDirectory directory;
  const std::string cut = write_file(directory / "cut.safetensors", safetensors(kMixedModel).substr(0, 1500));
  require_all_ok({run_program({MESHCOMM_COMMAND, "run", "-n", "2", TRAIN_FSDP, directory / "sharded", "1"})});
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"--mseh"}, "--mseh"},
      {{"--mesh", "pp=2,tp=4"}, "meshcomm run -n 8"},
      {{"--mesh", "dp=2,tp=2"}, "only pp and tp"},
      {{"--mesh", "tp=2,tp=2"}, "export_weights: "},
      {{"--mesh", "2x2"}, "export_weights: "},
      {{directory / "absent"}, "absent: No such file"},
      {{cut}, "cut.safetensors cannot be loaded"},
      {{directory / "sharded/step-1"}, "meshcomm checkpoint merge"},
  };
  for (const auto& bad : cases) {
    const Outcome outcome = run_job(4, bad.first);
    CAPTURE(outcome.output);
    CHECK(outcome.exit_code == 1);
    CHECK(times_in(outcome, bad.second) == 1);
    CHECK(times_in(outcome, "export_weights: ") == 1);
  }
}

TEST_CASE("one wrong byte in one rank's weight is caught by all") {
  const TemporaryDirectory directory;
  const fs::path path = write_file(directory / "m.safetensors", safetensors(kMixedModel));
  on_ranks(4, [&](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"pp", 2}, {"tp", 2}}));
    const std::vector<Weight> weights = partition(VALUE(checkpoint::describe(path)), 2);
    const export_weights::StoredBytes stored = VALUE(export_weights::StoredBytes::open(path));
    const auto export_with_fault_in = [&](const std::string& name) {
      const StateDict stage = VALUE(export_weights::load_stage(mesh, weights, path));
      EXPECT_EQ(stage.size(), world.rank().value() < 2 ? 3 : 8);
      if (world.rank() == GlobalRank(3) && !name.empty()) {
        const auto* const split = std::get_if<DTensor>(&stage.at(name));
        const Tensor local = split != nullptr ? VALUE(split->to_local()) : std::get<Tensor>(stage.at(name));
        Bytes bytes = bytes_of(local);
        bytes.back() ^= 1;
        set_bytes(local, bytes);
      }
      return export_weights::export_all(mesh, weights, stage, stored, [](size_t) {});
    };
    EXPECT_OK(export_with_fault_in(""));
    EXPECT_ERROR(export_with_fault_in("lm_head.weight"), kDataLoss, "lm_head.weight differs", "byte 79");
    EXPECT_ERROR(export_with_fault_in("steps"), kDataLoss, "global rank 1", "steps differs", "byte 7");
  });
}

}  // namespace
}  // namespace meshcomm::test
