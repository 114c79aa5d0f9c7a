// A libFuzzer target for the readers of safetensors headers, indexes and manifests; scripts/extras/fuzz-checkpoint runs
// it. An input's first byte says which the rest is. What is accepted must describe only bytes that its files have.
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "meshcomm/checkpoint/manifest.h"

namespace meshcomm::internal {
namespace {

namespace fs = std::filesystem;

void require(bool condition) {
  if (!condition) std::abort();
}

void put(const fs::path& path, std::string_view content) {
  fs::remove(path);
  require((std::ofstream(path, std::ios::binary) << content << std::flush).good());
}

// A file whose header is the input up to its first NUL, and whose data is the rest.
std::string with_length(std::string_view input) {
  const uint64_t length = std::min(input.find('\0'), input.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(input);
}

// The input's first line as the contents, under a head that vouches for it.
std::string with_head(std::string_view input) {
  return write_head(input.substr(0, input.find('\n') + 1), 1).append(input);
}

void check(const absl::StatusOr<Catalogue>& catalogue) {
  if (!catalogue.ok()) return require(!catalogue.status().message().empty());
  for (const auto& [name, tensor] : catalogue->tensors) {
    const StoredTiling& tiling = *tensor.tiling;
    require(tensor.begins.size() == tiling.pieces.size() && tiling.files.size() == tiling.pieces.size());
    int64_t elements = 0;
    for (size_t piece = 0; piece < tiling.pieces.size(); ++piece) {
      const int64_t numel = tiling.pieces[piece].numel();
      require(lies_within(tiling.pieces[piece], tiling.shape) && tensor.begins[piece] >= 0);
      require(numel / 8 * tensor.type->bits <= catalogue->files.at(tiling.files[piece]).bytes - tensor.begins[piece]);
      elements += numel;
    }
    require(elements == Extent{{}, tiling.shape}.numel());
  }
  for (const StoredFile& file : catalogue->files) {
    if (file.checksums) read_checksums(*InputFile::open(catalogue->manifest->path), file).IgnoreError();
  }
}

void fuzz(char kind, std::string_view input) {
  static const fs::path directory = fs::temp_directory_path() / ("meshcomm-fuzz-" + std::to_string(getpid()));
  fs::create_directory(directory);
  fs::path path = directory;
  if (kind == 'H') put(directory / "a.safetensors", with_length(input));
  if (kind == 'h') put(directory / "a.safetensors", input);
  if (kind == 'M') put(directory / kManifestName, with_head(input));
  if (kind == 'm') put(directory / kManifestName, input);
  if (kind == 'I') {
    put(directory / "a.safetensors", with_length({R"({"w":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})"
                                                  "\0",
                                                  53}));
    put(path /= "index.json", input);
  }
  check(open_catalogue(path));
  fs::remove_all(directory);
}

}  // namespace
}  // namespace meshcomm::internal

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  if (size > 0) meshcomm::internal::fuzz(data[0], {data + 1, size - 1});
  return 0;
}
