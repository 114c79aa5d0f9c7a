#include "tests/checkpoint/files.h"

#include <cstdlib>
#include <fstream>
#include <functional>
#include <numeric>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace meshcomm::test {

TemporaryDirectory::TemporaryDirectory() {
  std::string pattern = fs::temp_directory_path() / "meshcomm test XXXXXX";
  EXPECT(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

TemporaryDirectory::~TemporaryDirectory() { fs::remove_all(path_); }

int64_t count_of(Dims shape) { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

Stored counting(const std::string& name, Shape shape, int64_t first) {
  Bytes bytes = as_bytes(iota(count_of(shape), first));
  return {name, "I64", std::move(shape), std::move(bytes)};
}

fs::path write_file(const fs::path& path, const std::string& content) {
  fs::create_directories(path.parent_path());
  fs::remove(path);  // Overwriting would make ext4 flush the file to the disk.
  EXPECT(std::ofstream(path, std::ios::binary) << content << std::flush);
  return path;
}

std::string read_file(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

std::string with_header(const std::string& header, size_t data_bytes) {
  const Bytes length = as_bytes<uint64_t>({header.size()});
  return std::string(length.begin(), length.end()) + header + std::string(data_bytes, '\1');
}

std::string safetensors(const std::vector<Stored>& tensors, const std::string& metadata) {
  std::string header = R"({"__metadata__":)" + metadata;
  std::string data;
  for (const Stored& tensor : tensors) {
    absl::StrAppend(&header, ",\"", tensor.name, R"(":{"dtype":")", tensor.dtype, R"(","shape":)",
                    to_string(tensor.shape), R"(,"data_offsets":[)", data.size(), ",",
                    data.size() + tensor.bytes.size(), "]}");
    data.append(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
  }
  return with_header(header + "}", 0) + data;
}

std::string index_of(const std::map<std::string, std::string>& file_of) {
  return absl::StrCat(R"({"metadata":{"total_size":1},"weight_map":{")",
                      absl::StrJoin(file_of, "\",\"", absl::PairFormatter("\":\"")), "\"}}");
}

}  // namespace meshcomm::test
