#include "model_files.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "meshcomm/core/status_macros.h"

namespace gpt2 {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

absl::StatusOr<std::ifstream> open_file(const fs::path& path) {
  std::ifstream file(path);
  if (file) return file;
  return absl::NotFoundError(absl::StrCat(
      "cannot read ", path.string(), ". Download GPT-2 with scripts/get-gpt2, or name its directory with --model."));
}

}  // namespace

absl::StatusOr<Config> read_config(const fs::path& directory) try {
  MESHCOMM_ASSIGN_OR_RETURN(std::ifstream file, open_file(directory / "config.json"));
  Json json = Json::parse(file);
  const Json assumed = {{"model_type", "gpt2"},
                        {"activation_function", "gelu_new"},
                        {"scale_attn_weights", true},
                        {"scale_attn_by_inverse_layer_idx", false}};
  for (const auto& [key, value] : assumed.items()) {
    if (json.value(key, value) == value) continue;
    return absl::InvalidArgumentError(absl::StrCat("the model in ", directory.string(), " has ", key, " ",
                                                   json[key].dump(), ", and this program knows only ", value.dump(),
                                                   "."));
  }
  const auto size = [&](const char* key) {
    if (json[key].is_number_integer() && json[key] > 0 && json[key] <= 1 << 24) return json[key].get<int64_t>();
    throw std::runtime_error(absl::StrCat(key, " is ", json[key].dump(), ", which is not a size."));
  };
  if (size("n_embd") % size("n_head") != 0) throw std::runtime_error("n_head does not divide n_embd.");
  return Config{.layers = size("n_layer"),
                .heads = size("n_head"),
                .width = size("n_embd"),
                .mlp_width = json["n_inner"].is_null() ? 4 * size("n_embd") : size("n_inner"),
                .positions = size("n_positions"),
                .vocabulary = size("vocab_size"),
                .epsilon = json.value("layer_norm_epsilon", 1e-5F),
                .end_of_text = json["eos_token_id"].is_null() ? -1 : json["eos_token_id"].get<int>(),
                .tied = json.value("tie_word_embeddings", true)};
} catch (const std::exception& error) {
  return absl::DataLossError(absl::StrCat((directory / "config.json").string(), " is damaged: ", error.what()));
}

absl::StatusOr<Vocabulary> read_vocabulary(const fs::path& directory) try {
  Vocabulary vocabulary;
  // transformers now saves this one file in place of GPT-2's original two.
  if (std::ifstream file{directory / "tokenizer.json"}) {
    const Json model = Json::parse(file).at("model");
    model.at("vocab").get_to(vocabulary.ids);
    for (const Json& merge : model.at("merges")) {
      vocabulary.merges.push_back(merge.is_string()
                                      ? merge.get<std::string>()
                                      : merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>());
    }
    return vocabulary;
  }
  MESHCOMM_ASSIGN_OR_RETURN(std::ifstream ids, open_file(directory / "vocab.json"));
  MESHCOMM_ASSIGN_OR_RETURN(std::ifstream merges, open_file(directory / "merges.txt"));
  Json::parse(ids).get_to(vocabulary.ids);
  for (std::string line; std::getline(merges, line);) {
    absl::StripAsciiWhitespace(&line);
    if (!line.empty() && !line.starts_with("#version")) vocabulary.merges.push_back(line);
  }
  return vocabulary;
} catch (const std::exception& error) {
  return absl::DataLossError(absl::StrCat("the tokenizer in ", directory.string(), " is damaged: ", error.what()));
}

}  // namespace gpt2
