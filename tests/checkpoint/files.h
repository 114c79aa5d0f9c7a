// safetensors files and directories for tests, written without the library.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "tests/support/tensors.h"

namespace meshcomm::test {

namespace fs = std::filesystem;

// A fresh directory, removed with all it holds.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

struct Stored {
  std::string name, dtype;
  Shape shape;
  Bytes bytes;
};

template <typename T>
Bytes as_bytes(const std::vector<T>& values) {
  const auto* const first = reinterpret_cast<const uint8_t*>(values.data());
  return {first, first + values.size() * sizeof(T)};
}

int64_t count_of(Dims shape);
// An I64 tensor that counts up from `first`.
Stored counting(const std::string& name, Shape shape, int64_t first = 0);

// Makes the directories above the file too, and returns its path.
fs::path write_file(const fs::path& path, const std::string& content);
std::string read_file(const fs::path& path);

// The header's length, the header, and `data_bytes` of data.
std::string with_header(const std::string& header, size_t data_bytes);
// The header is not padded, so the data is seldom aligned. `metadata` is JSON.
std::string safetensors(const std::vector<Stored>& tensors, const std::string& metadata = "null");
std::string index_of(const std::map<std::string, std::string>& file_of);

}  // namespace meshcomm::test
