// A safetensors file is a little-endian 64-bit length, a JSON header of that length, and then the tensors' elements,
// row-major, with nothing between or after them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "meshcomm/checkpoint/input_file.h"
#include "meshcomm/core/dtype.h"
#include "meshcomm/core/shape.h"

namespace meshcomm::internal {

inline constexpr int64_t kMaxHeaderBytes = 100'000'000;

// One of the format's element types. Not all of them have a DType.
struct StoredType {
  const char* name;
  int bits;
  std::optional<DType> dtype;
};

// Null for an unknown name. These two also know C128, which only a manifest uses: the format has no complex128.
const StoredType* find_stored_type(std::string_view name);
const StoredType& stored_type(DType dtype);

struct SafetensorsHeader {
  struct Entry {
    const StoredType* type;
    Shape shape;
    int64_t begin, end;  // In the file.
  };
  std::map<std::string, Entry> entries;
  std::map<std::string, std::string> metadata;
};

// The entries' bytes fit their shapes and fill the rest of the file exactly. Anything else is DataLoss.
absl::StatusOr<SafetensorsHeader> read_header(const InputFile& file);

struct HeaderEntry {
  std::string name;
  DType dtype;  // A complex128 is written as F64, with a last dim of 2.
  Shape shape;
};

// All that comes before the data of a file in which `entries` lie in the order given. Its size is a multiple of 8.
absl::StatusOr<std::string> write_header(const std::vector<HeaderEntry>& entries,
                                         const std::map<std::string, std::string>& metadata);

}  // namespace meshcomm::internal
