#include "meshcomm/checkpoint/manifest.h"

#include <charconv>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/core/json_text.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {
namespace {

using Kind = JsonValue::Kind;

constexpr char kFormatName[] = "meshcomm checkpoint";
constexpr int64_t kMaxHeadBytes = 4096;
constexpr int64_t kMaxContentsBytes = 1'000'000'000;
constexpr int64_t kMaxCounter = int64_t{1} << 53;
constexpr int64_t kMaxFileBytes = int64_t{1} << 44;
constexpr int64_t kChecksumDigits = 16;

template <typename Number>
std::optional<Number> parse_hex(std::string_view digits) {
  Number value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  const bool is_whole = error == std::errc() && end == digits.data() + digits.size();
  return is_whole && digits.size() == 2 * sizeof(Number) ? std::optional(value) : std::nullopt;
}

std::string checksum_line(const std::string& checksums) { return absl::StrCat("\"", checksums, "\"\n"); }
int64_t checksum_line_bytes(int64_t file_bytes) { return ceil_div(file_bytes, kBlockBytes) * kChecksumDigits + 3; }

// It covers the counter too, so that nothing in a manifest can change unnoticed.
uint64_t contents_checksum(std::string_view contents_line, int64_t counter) {
  return hash_text(absl::StrCat(counter, " ", hex_checksum(hash_text(contents_line))));
}

template <typename Items, typename Write>
std::string join(const Items& items, const Write& write) {
  return absl::StrJoin(items, ",", [&](std::string* out, const auto& item) { out->append(write(item)); });
}

std::string write_contents(const ManifestContents& contents) {
  std::vector<std::string> texts, binaries;
  for (const auto& [key, value] : contents.metadata) {
    const bool is_text = is_utf8(value);
    (is_text ? texts : binaries)
        .push_back(absl::StrCat(json_string(key), ":", json_string(is_text ? value : absl::BytesToHexString(value))));
  }
  const std::string files = join(contents.files, [](const ManifestContents::File& file) {
    return absl::StrCat(R"({"name":)", json_string(file.name), R"(,"bytes":)", file.bytes, R"(,"data_begin":)",
                        file.data_begin, R"(,"checksum":")", hex_checksum(hash_text(checksum_line(file.checksums))),
                        "\"}");
  });
  const std::string tilings = join(contents.tilings, [](const StoredTiling& tiling) {
    const std::string pieces = join(tiling.pieces, [&](const Extent& piece) {
      return absl::StrCat(R"({"file":)", tiling.files[&piece - tiling.pieces.data()], R"(,"offset":)",
                          to_string(piece.offset), R"(,"size":)", to_string(piece.size), "}");
    });
    return absl::StrCat(R"({"shape":)", to_string(tiling.shape), R"(,"pieces":[)", pieces, "]}");
  });
  const std::string tensors = join(contents.tensors, [](const ManifestContents::Tensor& tensor) {
    return absl::StrCat(R"({"name":)", json_string(tensor.name),
                        tensor.tied_to
                            ? absl::StrCat(R"(,"tied_to":)", json_string(*tensor.tied_to))
                            : absl::StrCat(R"(,"dtype":")", tensor.type->name, R"(","tiling":)", tensor.tiling),
                        "}");
  });
  return absl::StrCat(R"({"metadata":{)", absl::StrJoin(texts, ","), R"(},"binary_metadata":{)",
                      absl::StrJoin(binaries, ","), R"(},"files":[)", files, R"(],"tilings":[)", tilings,
                      R"(],"tensors":[)", tensors, "]}\n");
}

struct Head {
  int64_t bytes = 0;  // Its own.
  int64_t version = -1, counter = -1, contents_bytes = -1;
  std::optional<uint64_t> checksum;
};

absl::StatusOr<Head> read_head(const InputFile& file) {
  std::string line(std::min(file.size(), kMaxHeadBytes), '\0');
  MESHCOMM_RETURN_IF_ERROR(file.read(0, std::ssize(line), line.data()));
  line.resize(line.find('\n') + 1);
  Head head{std::ssize(line)};
  bool is_ours = false;
  const Fault fault = walk_json(line, "its first line", [&](JsonPath path, const JsonValue& value) {
    if (path.size() != 1) return Fault();
    const int64_t count = value.kind == Kind::count ? value.count : -1;
    if (path[0] == "format") is_ours = value.text == kFormatName;
    if (path[0] == "version") head.version = count;
    if (path[0] == "counter") head.counter = count;
    if (path[0] == "contents_bytes") head.contents_bytes = count;
    if (path[0] == "checksum") head.checksum = parse_hex<uint64_t>(value.text);
    return Fault();
  });
  if (fault) return file.damaged(*fault);
  if (is_ours && head.version >= 1 && head.counter >= 0 && head.counter < kMaxCounter) return head;
  return file.damaged("its first line is not the head of a checkpoint's manifest");
}

// Collects the contents as the JSON walk shows them. It skips the fields that it does not know, and leaves one that is
// missing or of the wrong kind with a value that finish() refuses.
class ContentsReader {
 public:
  explicit ContentsReader(std::filesystem::path directory) : directory_(std::move(directory)) {}

  Fault add(JsonPath path, const JsonValue& value) {
    if (path.size() < 2) return {};
    if (path[0] == "metadata" || path[0] == "binary_metadata") return add_metadata(path, value);
    if (path[0] == "files") add_file(path.subspan(2), value);
    if (path[0] == "tensors") add_tensor(path.subspan(2), value);
    return path[0] == "tilings" ? add_tiling(path.subspan(2), value) : Fault();
  }

  // The files' checksum lines are to fill the manifest from `begin` to `end`.
  Fault finish(int64_t begin, int64_t end) {
    for (const FileDraft& file : files_) {
      if (!stays_inside(file.name)) return in_quotes(file.name) + " is not a file inside its directory";
      if (!file.checksum || file.data_begin < 0 || file.bytes < file.data_begin || file.bytes > kMaxFileBytes) {
        return absl::StrCat("its entry for ", in_quotes(file.name), " is incomplete");
      }
      catalogue_.files.push_back({directory_ / file.name, file.bytes, file.data_begin, {}, {{begin, *file.checksum}}});
      filled_.push_back(file.data_begin);
      begin += checksum_line_bytes(file.bytes);
    }
    if (begin != end) return absl::StrCat("it has ", end, " bytes, and was saved with ", begin);
    for (const std::shared_ptr<StoredTiling>& tiling : tilings_) {
      if (Fault fault = tiling->finish()) return fault;
    }
    for (const TensorDraft& tensor : tensors_) {
      if (const Fault fault = place(tensor))
        return absl::StrCat("tensor ", in_quotes(tensor.name.value_or("")), *fault);
    }
    for (size_t file = 0; file < files_.size(); ++file) {
      if (filled_[file] != files_[file].bytes) return "its tensors do not fill " + in_quotes(files_[file].name);
    }
    return {};
  }

  Catalogue take() { return std::move(catalogue_); }

 private:
  struct FileDraft {
    std::string name;
    int64_t bytes = -1, data_begin = -1;
    std::optional<uint64_t> checksum;
  };
  struct TensorDraft {
    std::optional<std::string> name, tied_to;
    const StoredType* type = nullptr;
    int64_t tiling = -1;
  };

  static int64_t count_of(const JsonValue& value) { return value.kind == Kind::count ? value.count : -1; }

  static Fault add_length(Shape& list, JsonPath within, const JsonValue& value) {
    if (within.empty()) return {};
    list.push_back(value.count);
    return value.kind == Kind::count && list.size() <= kMaxDims ? Fault() : "a tiling has a malformed list of lengths";
  }

  Fault add_metadata(JsonPath path, const JsonValue& value) {
    std::string& stored = catalogue_.metadata[path[1]] = path[0] == "metadata" ? value.text : "";
    bool is_valid = value.kind == Kind::text;
    for (size_t at = 0; path[0] != "metadata" && is_valid && at < value.text.size(); at += 2) {
      const std::optional<uint8_t> byte = parse_hex<uint8_t>(value.text.substr(at, 2));
      is_valid = byte.has_value();
      stored.push_back(static_cast<char>(byte.value_or(0)));
    }
    return is_valid ? Fault() : absl::StrCat("the value of metadata ", in_quotes(path[1]), " is malformed");
  }

  void add_file(JsonPath field, const JsonValue& value) {
    if (field.empty()) files_.emplace_back();
    if (field.size() != 1) return;
    if (field[0] == "name") files_.back().name = value.text;
    if (field[0] == "bytes") files_.back().bytes = count_of(value);
    if (field[0] == "data_begin") files_.back().data_begin = count_of(value);
    if (field[0] == "checksum") files_.back().checksum = parse_hex<uint64_t>(value.text);
  }

  void add_tensor(JsonPath field, const JsonValue& value) {
    if (field.empty()) tensors_.emplace_back();
    if (field.size() != 1) return;
    if (field[0] == "name" && value.kind == Kind::text) tensors_.back().name = value.text;
    if (field[0] == "tied_to") tensors_.back().tied_to = value.text;
    if (field[0] == "dtype") tensors_.back().type = find_stored_type(value.text);
    if (field[0] == "tiling") tensors_.back().tiling = count_of(value);
  }

  Fault add_tiling(JsonPath field, const JsonValue& value) {
    if (field.empty()) {
      tilings_.push_back(std::make_shared<StoredTiling>());
      return {};
    }
    StoredTiling& tiling = *tilings_.back();
    if (field[0] == "shape") return add_length(tiling.shape, field.subspan(1), value);
    if (field[0] != "pieces" || field.size() == 1) return {};
    if (field.size() == 2) {
      tiling.pieces.emplace_back();
      tiling.files.push_back(SIZE_MAX);
      return {};
    }
    if (field[2] == "file") tiling.files.back() = count_of(value);
    if (field[2] == "offset") return add_length(tiling.pieces.back().offset, field.subspan(3), value);
    return field[2] == "size" ? add_length(tiling.pieces.back().size, field.subspan(3), value) : Fault();
  }

  // Each of its pieces lies in its file straight after those of the earlier tensors.
  Fault place(const TensorDraft& draft) {
    if (!draft.name || catalogue_.tensors.contains(*draft.name)) return " has no name of its own";
    StoredTensor tensor{draft.type};
    if (draft.tied_to) {
      const auto first = catalogue_.tensors.find(*draft.tied_to);
      if (first == catalogue_.tensors.end() || first->second.tied_to) return " is tied to none that is stored";
      tensor = first->second;
      tensor.tied_to = draft.tied_to;
    } else {
      if (draft.type == nullptr || !draft.type->dtype) return " has no known dtype";
      if (draft.tiling < 0 || draft.tiling >= std::ssize(tilings_)) return " has no tiling";
      tensor.tiling = tilings_[draft.tiling];
      tensor.begins.reserve(tensor.tiling->pieces.size());
      for (size_t piece = 0; piece < tensor.tiling->pieces.size(); ++piece) {
        const size_t file = tensor.tiling->files[piece];
        if (file >= files_.size()) return " has a piece in no file";
        const int64_t bytes = tensor.tiling->pieces[piece].numel() * size_of(*draft.type->dtype);
        if (bytes > files_[file].bytes - filled_[file]) return " runs past the end of " + in_quotes(files_[file].name);
        tensor.begins.push_back(std::exchange(filled_[file], filled_[file] + bytes));
      }
    }
    pieces_ += std::ssize(tensor.begins);
    if (pieces_ > kMostPieces) return absl::StrCat(" is past the limit of ", kMostPieces, " pieces");
    catalogue_.tensors.emplace(*draft.name, std::move(tensor));
    return {};
  }

  const std::filesystem::path directory_;
  std::vector<FileDraft> files_;
  std::vector<TensorDraft> tensors_;
  std::vector<std::shared_ptr<StoredTiling>> tilings_;
  std::vector<int64_t> filled_;  // How far, of each file.
  int64_t pieces_ = 0;
  Catalogue catalogue_;
};

}  // namespace

std::string hex_checksum(uint64_t checksum) { return absl::StrCat(absl::Hex(checksum, absl::kZeroPad16)); }

std::string write_head(std::string_view contents_line, int64_t counter) {
  return absl::StrCat(R"({"format":")", kFormatName, R"(","version":)", kFormatVersion, R"(,"counter":)", counter,
                      R"(,"contents_bytes":)", contents_line.size(), R"(,"checksum":")",
                      hex_checksum(contents_checksum(contents_line, counter)), "\"}\n");
}

absl::StatusOr<std::string> write_manifest(const ManifestContents& contents, int64_t counter) {
  const std::string contents_line = write_contents(contents);
  if (std::ssize(contents_line) > kMaxContentsBytes || counter >= kMaxCounter) {
    return absl::ResourceExhaustedError("the manifest would pass its limits: 1 GB of contents, and a counter of 2^53.");
  }
  std::string text = write_head(contents_line, counter) + contents_line;
  for (const ManifestContents::File& file : contents.files) text += checksum_line(file.checksums);
  return text;
}

absl::StatusOr<int64_t> read_counter(const std::filesystem::path& manifest) {
  MESHCOMM_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(manifest));
  MESHCOMM_ASSIGN_OR_RETURN(const Head head, read_head(file));
  return head.counter;
}

absl::StatusOr<Catalogue> read_manifest(const std::filesystem::path& manifest) {
  MESHCOMM_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(manifest));
  MESHCOMM_ASSIGN_OR_RETURN(const Head head, read_head(file));
  if (head.version > kFormatVersion) {
    return absl::FailedPreconditionError(absl::StrCat(manifest.string(), " has format version ", head.version,
                                                      ", and this meshcomm reads up to version ", kFormatVersion,
                                                      ". Load it with a newer meshcomm."));
  }
  if (head.contents_bytes < 0 || head.contents_bytes > std::min(kMaxContentsBytes, file.size() - head.bytes)) {
    return file.damaged("it is shorter than its first line says");
  }
  MESHCOMM_ASSIGN_OR_RETURN(const std::string line, file.read_text(head.bytes, head.contents_bytes));
  if (head.checksum != contents_checksum(line, head.counter)) {
    return file.damaged("it does not match its checksum. It was edited or damaged, or a copy changed its line ends");
  }
  ContentsReader reader(manifest.parent_path());
  Fault fault = walk_json(line, "its second line",
                          [&](JsonPath path, const JsonValue& value) { return reader.add(path, value); });
  if (!fault) fault = reader.finish(head.bytes + head.contents_bytes, file.size());
  if (fault) return file.damaged(*fault);
  Catalogue catalogue = reader.take();
  catalogue.manifest = {manifest, head.counter, *head.checksum};
  return catalogue;
}

absl::StatusOr<std::vector<uint64_t>> read_checksums(const InputFile& manifest, const StoredFile& file) {
  MESHCOMM_ASSIGN_OR_RETURN(const std::string line,
                            manifest.read_text(file.checksums->begin, checksum_line_bytes(file.bytes)));
  if (hash_text(line) != file.checksums->of_line) {
    return manifest.damaged(absl::StrCat("its checksums for ", file.path.filename().string(), " are damaged"));
  }
  std::vector<uint64_t> checksums;
  for (size_t at = 1; at + kChecksumDigits < line.size(); at += kChecksumDigits) {
    checksums.push_back(parse_hex<uint64_t>(std::string_view(line).substr(at, kChecksumDigits)).value_or(0));
  }
  return checksums;
}

}  // namespace meshcomm::internal
