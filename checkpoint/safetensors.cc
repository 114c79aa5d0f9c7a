#include "meshcomm/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/json_walk.h"
#include "meshcomm/core/json_text.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {
namespace {

static_assert(std::endian::native == std::endian::little, "Stored elements are used as they are.");

using Kind = JsonValue::Kind;

constexpr int64_t kLengthBytes = 8;

constexpr StoredType kStoredTypes[] = {
    {"BOOL", 8, DType::boolean},
    {"U8", 8, DType::uint8},
    {"I8", 8, DType::int8},
    {"U16", 16, DType::uint16},
    {"I16", 16, DType::int16},
    {"U32", 32, DType::uint32},
    {"I32", 32, DType::int32},
    {"U64", 64, DType::uint64},
    {"I64", 64, DType::int64},
    {"F8_E4M3", 8, DType::float8_e4m3fn},
    {"F8_E5M2", 8, DType::float8_e5m2},
    {"F16", 16, DType::float16},
    {"BF16", 16, DType::bfloat16},
    {"F32", 32, DType::float32},
    {"F64", 64, DType::float64},
    {"C64", 64, DType::complex64},
    {"C128", 128, DType::complex128},
    {"F8_E4M3FNUZ", 8, {}},
    {"F8_E5M2FNUZ", 8, {}},
    {"F8_E8M0", 8, {}},
    {"F6_E2M3", 6, {}},
    {"F6_E3M2", 6, {}},
    {"F4", 4, {}},
};

std::string tensor_fault(const std::string& name, const std::string& fault) {
  return absl::StrCat("tensor ", in_quotes(name), " ", fault);
}

// Collects a header's values as the JSON walk shows them. Each entry is checked when the next one starts.
class HeaderBuilder {
 public:
  HeaderBuilder(int64_t data_begin, int64_t file_size) : data_begin_(data_begin), data_bytes_(file_size - data_begin) {}

  Fault add(JsonPath path, const JsonValue& value) {
    if (path.empty()) return value.kind == Kind::object ? Fault() : "its header is not a JSON object";
    if (path[0] == "__metadata__") return add_metadata(path, value);
    if (path.size() == 1) {
      if (Fault fault = finish_entry()) return fault;
      draft_ = Draft{path[0]};
      return value.kind == Kind::object ? Fault() : tensor_fault(path[0], "is not described by a JSON object");
    }
    if (path[1] == "dtype") return add_dtype(value);
    if (path[1] == "shape") return add_to_list(draft_->shape, kMaxDims, path, value);
    if (path[1] == "data_offsets") return add_to_list(draft_->offsets, 2, path, value);
    return {};
  }

  Fault finish() {
    Fault fault = finish_entry();
    return fault ? fault : check_tiling();
  }

  SafetensorsHeader take() { return std::move(header_); }

 private:
  struct Draft {
    std::string name;
    const StoredType* type = nullptr;
    std::optional<Shape> shape = {}, offsets = {};
  };

  Fault add_metadata(JsonPath path, const JsonValue& value) {
    if (path.size() == 1) {
      return value.kind == Kind::object || value.kind == Kind::null ? Fault() : "its metadata is not a JSON object";
    }
    if (value.kind != Kind::text) return absl::StrCat("the value of metadata ", in_quotes(path[1]), " is not text");
    header_.metadata[path[1]] = value.text;
    return {};
  }

  Fault add_dtype(const JsonValue& value) {
    if (value.kind != Kind::text) return tensor_fault(draft_->name, "has a dtype that is not text");
    draft_->type = find_stored_type(value.text);
    if (draft_->type != nullptr && draft_->type->dtype != DType::complex128) return {};
    return tensor_fault(draft_->name, absl::StrCat("has the unknown dtype ", in_quotes(value.text)));
  }

  Fault add_to_list(std::optional<Shape>& list, size_t limit, JsonPath path, const JsonValue& value) const {
    if (path.size() == 2 && value.kind == Kind::array) {
      list.emplace();
    } else if (path.size() == 3 && value.kind == Kind::count && list->size() < limit) {
      list->push_back(value.count);
    } else {
      return tensor_fault(draft_->name, absl::StrCat("has a \"", path[1], "\" that is not a list of at most ", limit,
                                                     " integers from 0 to 2^63 - 1"));
    }
    return {};
  }

  Fault check_draft() const {
    const auto& [name, type, shape, offsets] = *draft_;
    if (type == nullptr) return "has no dtype";
    if (!shape) return "has no shape";
    if (!offsets || offsets->size() != 2) return "has no pair of data_offsets";
    const absl::StatusOr<int64_t> numel = checked_numel(*shape);
    if (!numel.ok()) return absl::StrCat("has shape ", to_string(*shape), ", which is impossibly large");
    if (*numel % 8 * type->bits % 8 != 0) return absl::StrCat("of dtype ", type->name, " does not fill whole bytes");
    const int64_t bytes = *numel / 8 * type->bits + *numel % 8 * type->bits / 8;
    if (offsets->back() - offsets->front() != bytes) {
      return absl::StrCat("has data_offsets ", to_string(*offsets), ", but ", type->name, to_string(*shape), " takes ",
                          bytes, " bytes");
    }
    if (offsets->back() > data_bytes_) {
      return absl::StrCat("runs ", offsets->back() - data_bytes_,
                          " bytes past the end of the file, which may not have been copied or downloaded in full");
    }
    return {};
  }

  Fault finish_entry() {
    if (!draft_) return {};
    if (const Fault fault = check_draft()) return tensor_fault(draft_->name, *fault);
    // Of a repeated name the last counts, as it does for the format's own reader.
    header_.entries[draft_->name] = {draft_->type, *draft_->shape, data_begin_ + draft_->offsets->front(),
                                     data_begin_ + draft_->offsets->back()};
    return {};
  }

  Fault check_tiling() const {
    std::vector<std::tuple<int64_t, int64_t, const std::string*>> ranges;
    ranges.reserve(header_.entries.size());
    for (const auto& [name, entry] : header_.entries) ranges.emplace_back(entry.begin, entry.end, &name);
    std::sort(ranges.begin(), ranges.end());

    int64_t covered = data_begin_;
    const std::string* previous = nullptr;
    for (const auto& [begin, end, name] : ranges) {
      if (begin < covered) return tensor_fault(*name, absl::StrCat("overlaps tensor ", in_quotes(*previous)));
      if (begin > covered) return tensor_fault(*name, absl::StrCat("follows a gap of ", begin - covered, " bytes"));
      covered = end;
      previous = name;
    }
    const int64_t extra = data_begin_ + data_bytes_ - covered;
    return extra == 0 ? Fault() : absl::StrCat("its last ", extra, " bytes belong to no tensor");
  }

  int64_t data_begin_, data_bytes_;
  std::optional<Draft> draft_;
  SafetensorsHeader header_;
};

// What to say about the files that are most often mistaken for safetensors.
Fault other_format(std::string_view start) {
  constexpr const char* kPyTorch =
      "it looks like a PyTorch pickle or a zip archive. Only safetensors files are read: convert it with "
      "safetensors.torch.save_file";
  constexpr const char* kWebPage = "it is a web page. Download the file itself, not the page that shows it";
  constexpr std::pair<std::string_view, const char*> kSignatures[] = {
      {"version https://git-lfs", "it is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository"},
      {"PK\x03\x04", kPyTorch},
      {"\x80\x02\x8a\x0a", kPyTorch},
      {"GGUF", "it is a GGUF file, and only safetensors files are read"},
      {"<!DOCTYPE", kWebPage},
      {"<!doctype", kWebPage},
      {"<html", kWebPage},
  };
  for (const auto& [signature, fault] : kSignatures) {
    if (start.starts_with(signature)) return fault;
  }
  return {};
}

absl::StatusOr<SafetensorsHeader> parse_header(const InputFile& file) {
  if (file.size() < kLengthBytes) {
    return file.damaged(absl::StrCat("it has ", file.size(), " bytes, too few for a safetensors file"));
  }
  uint64_t length = 0;
  MESHCOMM_RETURN_IF_ERROR(file.read(0, kLengthBytes, &length));
  if (length > kMaxHeaderBytes) {
    return file.damaged(absl::StrCat("it is not a safetensors file, whose header is at most 100 MB: this one claims ",
                                     length, " bytes"));
  }
  const int64_t data_begin = kLengthBytes + static_cast<int64_t>(length);
  if (data_begin > file.size()) {
    return file.damaged(absl::StrCat("it ends inside its header of ", length,
                                     " bytes, so it may not have been copied or downloaded in full"));
  }
  MESHCOMM_ASSIGN_OR_RETURN(const std::string text, file.read_text(kLengthBytes, data_begin - kLengthBytes));

  HeaderBuilder builder(data_begin, file.size());
  Fault fault =
      walk_json(text, "its header", [&](JsonPath path, const JsonValue& value) { return builder.add(path, value); });
  if (!fault) fault = builder.finish();
  if (fault) return file.damaged(*fault);
  return builder.take();
}

}  // namespace

const StoredType* find_stored_type(std::string_view name) {
  for (const StoredType& type : kStoredTypes) {
    if (name == type.name) return &type;
  }
  return nullptr;
}

const StoredType& stored_type(DType dtype) {
  return *std::find_if(std::begin(kStoredTypes), std::end(kStoredTypes),
                       [&](const StoredType& type) { return type.dtype == dtype; });
}

absl::StatusOr<std::string> write_header(const std::vector<HeaderEntry>& entries,
                                         const std::map<std::string, std::string>& metadata) {
  std::string text = std::string(kLengthBytes, '\0') + R"({"__metadata__":{)";
  for (const auto& [key, value] : metadata) {
    absl::StrAppend(&text, text.back() == '{' ? "" : ",", json_string(key), ":", json_string(value));
  }
  text += "}";
  int64_t end = 0;
  for (auto [name, dtype, shape] : entries) {
    if (dtype == DType::complex128) {
      dtype = DType::float64;
      shape.push_back(2);
    }
    MESHCOMM_ASSIGN_OR_RETURN(const int64_t numel, checked_numel(shape));
    const int64_t begin = std::exchange(end, end + numel * size_of(dtype));
    absl::StrAppend(&text, ",", json_string(name), R"(:{"dtype":")", stored_type(dtype).name, R"(","shape":)",
                    to_string(shape), R"(,"data_offsets":[)", begin, ",", end, "]}");
  }
  text += "}";
  text.resize(round_up(std::ssize(text), 64), ' ');  // The checksum then reads a tensor by whole cache lines.
  const int64_t length = std::ssize(text) - kLengthBytes;
  if (length > kMaxHeaderBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the header for ", entries.size(), " tensors would take ", length,
                                                     " bytes, and a safetensors file allows 100 MB."));
  }
  std::memcpy(text.data(), &length, kLengthBytes);
  return text;
}

absl::StatusOr<SafetensorsHeader> read_header(const InputFile& file) {
  absl::StatusOr<SafetensorsHeader> header = parse_header(file);
  if (header.ok()) return header;
  // Only now, because a valid length can begin like any short signature.
  MESHCOMM_ASSIGN_OR_RETURN(const std::string start, file.read_text(0, std::min<int64_t>(file.size(), 32)));
  const Fault fault = other_format(start);
  return fault ? file.damaged(*fault) : header.status();
}

}  // namespace meshcomm::internal
