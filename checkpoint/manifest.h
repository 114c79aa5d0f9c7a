// The file that makes a directory of safetensors files a checkpoint. docs/checkpoints.md gives its format: a line of
// JSON as its head, one for the contents, and then one for each file with the checksums of its blocks.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "meshcomm/checkpoint/catalogue.h"

namespace meshcomm::internal {

inline constexpr char kManifestName[] = "manifest.meshcomm.jsonl";
inline constexpr int kFormatVersion = 1;
inline constexpr int64_t kBlockBytes = 1 << 20;
// Over all tensors. A reader keeps 8 bytes for each.
inline constexpr int64_t kMostPieces = int64_t{1} << 28;
// The key, in a safetensors file's metadata, which says that the file is nothing without its manifest.
inline constexpr char kShardMark[] = "meshcomm";

struct ManifestContents {
  struct File {
    std::string name;
    int64_t data_begin = 0, bytes = 0;
    std::string checksums = {};  // Of its blocks, each as hex_checksum gives it.
  };
  struct Tensor {
    std::string name;
    const StoredType* type = nullptr;
    size_t tiling = 0;
    std::optional<std::string> tied_to = {};  // Then it has no type or tiling of its own.
  };

  std::map<std::string, std::string> metadata;
  std::vector<File> files;
  std::vector<StoredTiling> tilings;
  std::vector<Tensor> tensors;  // In the order in which their pieces lie in the files, and the tied ones last.
};

std::string hex_checksum(uint64_t checksum);
// All names and metadata keys must be UTF-8.
absl::StatusOr<std::string> write_manifest(const ManifestContents& contents, int64_t counter);
std::string write_head(std::string_view contents_line, int64_t counter);

// Reads the head alone, which every version of the format begins with.
absl::StatusOr<int64_t> read_counter(const std::filesystem::path& manifest);
// Reads no other file, and none of the blocks' checksums.
absl::StatusOr<Catalogue> read_manifest(const std::filesystem::path& manifest);
absl::StatusOr<std::vector<uint64_t>> read_checksums(const InputFile& manifest, const StoredFile& file);

}  // namespace meshcomm::internal
