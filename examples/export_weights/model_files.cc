#include "model_files.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace export_weights {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

std::ifstream open_file(const fs::path& path) {
  std::ifstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(path, std::ios::binary);
  return file;
}

std::vector<fs::path> files_ending_in(const fs::path& directory, const char* suffix) {
  std::vector<fs::path> files;
  for (const fs::path& path : fs::directory_iterator(directory)) {
    const std::string name = path.filename();
    if (!name.starts_with('.') && absl::EndsWithIgnoreCase(name, suffix)) files.push_back(path);
  }
  return files;
}

// The files or index that hold a directory's model, in the order of preference that docs/checkpoints.md gives.
std::vector<fs::path> sources_in(const fs::path& directory) {
  if (fs::is_directory(directory / "snapshots") && fs::is_directory(directory / "refs")) {
    std::string commit;
    open_file(directory / "refs" / "main") >> commit;
    return {directory / "snapshots" / commit};
  }
  for (const char* name : {"model.safetensors.index.json", "model.safetensors"}) {
    if (fs::exists(directory / name)) return {directory / name};
  }
  std::vector<fs::path> indexes = files_ending_in(directory, ".safetensors.index.json");
  return indexes.size() == 1 ? indexes : files_ending_in(directory, ".safetensors");
}

std::map<std::string, std::vector<int64_t>> gpt2_shapes() {
  constexpr int64_t kLayers = 12, kWidth = 64, kContext = 1024, kVocabulary = 50257;
  std::map<std::string, std::vector<int64_t>> shapes = {{"wte.weight", {kVocabulary, kWidth}},
                                                        {"wpe.weight", {kContext, kWidth}}};
  const auto add_module = [&](const std::string& name, const std::vector<int64_t>& shape) {
    shapes[name + ".weight"] = shape;
    shapes[name + ".bias"] = {shape.back()};
  };
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string prefix = absl::StrCat("h.", layer, ".");
    add_module(prefix + "ln_1", {kWidth});
    add_module(prefix + "attn.c_attn", {kWidth, 3 * kWidth});
    add_module(prefix + "attn.c_proj", {kWidth, kWidth});
    add_module(prefix + "ln_2", {kWidth});
    add_module(prefix + "mlp.c_fc", {kWidth, 4 * kWidth});
    add_module(prefix + "mlp.c_proj", {4 * kWidth, kWidth});
  }
  add_module("ln_f", {kWidth});
  return shapes;
}

}  // namespace

std::map<std::string, StoredBytes::Range> StoredBytes::ranges_in(const fs::path& file) {
  std::ifstream in = open_file(file);
  int64_t length = 0;
  in.read(reinterpret_cast<char*>(&length), sizeof(length));
  std::string text(length, ' ');
  in.read(text.data(), length);
  const int64_t data = in.tellg();

  std::map<std::string, Range> ranges;
  const Json header = Json::parse(text);
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const std::vector<int64_t> offsets = entry.at("data_offsets");
    ranges[name] = {file, data + offsets.at(0), data + offsets.at(1)};
  }
  return ranges;
}

void StoredBytes::add_model(const fs::path& path) {
  if (fs::is_directory(path)) {
    for (const fs::path& source : sources_in(path)) add_model(source);
  } else if (absl::EndsWithIgnoreCase(path.string(), ".json")) {
    const std::map<std::string, std::string> file_of = Json::parse(open_file(path)).at("weight_map");
    std::map<std::string, std::map<std::string, Range>> ranges_of;
    for (const auto& [name, file] : file_of) {
      if (!ranges_of.contains(file)) ranges_of[file] = ranges_in(path.parent_path() / file);
      ranges_[name] = ranges_of[file].at(name);
    }
  } else {
    ranges_.merge(ranges_in(path));
  }
}

absl::StatusOr<StoredBytes> StoredBytes::open(const fs::path& model) try {
  StoredBytes stored;
  stored.add_model(model);
  return stored;
} catch (const std::exception& error) {
  return absl::DataLossError(absl::StrCat("could not read ", model.string(), " to compare with: ", error.what()));
}

bool StoredBytes::has_whole(const std::string& name, int64_t bytes) const {
  const auto found = ranges_.find(name);
  return found != ranges_.end() && found->second.end - found->second.begin == bytes;
}

absl::Status StoredBytes::compare(const std::string& name, const meshcomm::Tensor& tensor) const try {
  const auto& [file, begin, end] = ranges_.at(name);
  if (tensor.nbytes() != end - begin) {
    return absl::DataLossError(
        absl::StrCat(name, " has ", tensor.nbytes(), " bytes, and ", end - begin, " in ", file.string(), "."));
  }
  std::ifstream in = open_file(file);
  in.seekg(begin);
  std::vector<char> chunk(std::min<int64_t>(tensor.nbytes(), 256 << 10));
  for (int64_t done = 0; done < tensor.nbytes(); done += std::ssize(chunk)) {
    chunk.resize(std::min<int64_t>(std::ssize(chunk), tensor.nbytes() - done));
    in.read(chunk.data(), std::ssize(chunk));
    const char* const actual = static_cast<const char*>(tensor.data()) + done;
    if (std::memcmp(chunk.data(), actual, chunk.size()) == 0) continue;
    const int64_t byte = done + (std::mismatch(chunk.begin(), chunk.end(), actual).second - actual);
    return absl::DataLossError(absl::StrCat(name, " differs from ", file.string(), " at its byte ", byte, "."));
  }
  return absl::OkStatus();
} catch (const std::exception& error) {
  return absl::DataLossError(absl::StrCat("could not read ", name, " to compare with: ", error.what()));
}

absl::StatusOr<GeneratedModel> GeneratedModel::create() {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  size_t count = 0;
  for (const auto& [name, shape] : gpt2_shapes()) {
    const size_t end = count + shape[0] * (shape.size() == 2 ? shape[1] : 1);
    header[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {count * sizeof(float), end * sizeof(float)}}};
    count = end;
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  std::vector<float> values(count);
  std::minstd_rand random;
  for (float& value : values) value = std::uniform_real_distribution<float>(-0.1F, 0.1F)(random);

  GeneratedModel model;
  std::FILE* const file = std::tmpfile();
  if (file != nullptr) model.file_.reset(file, [](std::FILE* open) { std::fclose(open); });
  if (file == nullptr || std::fwrite(&length, sizeof(length), 1, file) != 1 ||
      std::fwrite(text.data(), 1, length, file) != length ||
      std::fwrite(values.data(), sizeof(float), count, file) != count || std::fflush(file) != 0) {
    return absl::ResourceExhaustedError(absl::StrCat("could not write a temporary model: ", std::strerror(errno), "."));
  }
  return model;
}

fs::path GeneratedModel::path() const { return absl::StrCat("/proc/self/fd/", fileno(file_.get())); }

}  // namespace export_weights
