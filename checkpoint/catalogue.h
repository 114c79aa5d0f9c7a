// What a checkpoint holds and where, whatever its format. Loading asks only this.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "meshcomm/checkpoint/input_file.h"
#include "meshcomm/checkpoint/json_walk.h"
#include "meshcomm/checkpoint/safetensors.h"
#include "meshcomm/dtensor/box_index.h"

namespace meshcomm::internal {

struct StoredFile {
  // Where the manifest has the checksums of its blocks, and the checksum of those.
  struct Checksums {
    int64_t begin;
    uint64_t of_line;
  };

  std::filesystem::path path;
  int64_t bytes = 0;
  int64_t data_begin = 0;
  std::optional<InputFile::Version> version = {};  // When its header was read, if it was.
  std::optional<Checksums> checksums = {};
};

// The pieces that a tensor is cut into, each stored row-major. Tensors that are cut alike share one.
struct StoredTiling {
  Shape shape;
  std::vector<Extent> pieces = {};
  std::vector<size_t> files = {};  // For each piece, in Catalogue::files.
  BoxIndex index{{}};

  // Builds the index, and says what is wrong unless the pieces hold each element once.
  Fault finish();
};

struct StoredTensor {
  const StoredType* type;
  std::shared_ptr<const StoredTiling> tiling;
  std::vector<int64_t> begins;  // Of each piece, in its file.
  std::optional<std::string> tied_to = {};

  const Shape& shape() const { return tiling->shape; }
};

struct Catalogue {
  struct Manifest {
    std::filesystem::path path;
    int64_t counter;
    uint64_t checksum;
  };

  std::vector<StoredFile> files;  // None is held open: there may be more than a process has descriptors.
  std::map<std::string, StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
  std::optional<Manifest> manifest;  // Only a checkpoint of ours has one.
};

// `path` is anything that checkpoint::load takes. No element is read.
absl::StatusOr<Catalogue> open_catalogue(const std::filesystem::path& path);

// DataLoss if the file is missing or is not as the catalogue found it.
absl::StatusOr<InputFile> open_stored(const StoredFile& stored);
absl::Status check_files_present(const Catalogue& catalogue);

// The DType, or an error if the stored type has none.
absl::StatusOr<DType> stored_dtype(const std::string& name, const StoredTensor& stored);

}  // namespace meshcomm::internal
