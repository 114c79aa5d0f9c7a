// What a checkpoint holds and where, whatever its format. Loading asks only this.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "meshcomm/checkpoint/input_file.h"
#include "meshcomm/checkpoint/safetensors.h"
#include "meshcomm/core/shape.h"

namespace meshcomm::internal {

struct StoredFile {
  std::filesystem::path path;
  InputFile::Version version;  // When its header was read.
};

// A box of a tensor, stored row-major.
struct StoredPiece {
  size_t file;    // In Catalogue::files.
  int64_t begin;  // In the file.
  Shape offset, size;
};

struct StoredTensor {
  const StoredType* type;
  Shape shape;
  std::vector<StoredPiece> pieces;  // They tile the shape.
};

struct Catalogue {
  std::vector<StoredFile> files;  // None is held open: there may be more than a process has descriptors.
  std::map<std::string, StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

}  // namespace meshcomm::internal
