#include "meshcomm/checkpoint/hugging_face.h"

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "meshcomm/checkpoint/json_walk.h"
#include "meshcomm/checkpoint/manifest.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {
namespace {

namespace fs = std::filesystem;
using Kind = JsonValue::Kind;
using Names = std::set<std::string>;

constexpr char kSuffix[] = ".safetensors";
constexpr char kIndexSuffix[] = ".safetensors.index.json";

absl::StatusOr<std::map<std::string, Shape>> read_corners(const InputFile& file, const std::string& json) {
  std::map<std::string, Shape> corners;
  const Fault fault = walk_json(json, kCornersKey, [&](JsonPath at, const JsonValue& value) -> Fault {
    if (at.size() < 2 || at[1] != "saved_offsets") return {};
    Shape& corner = corners[at[0]];
    if (at.size() == 2 && value.kind == Kind::array) return {};
    corner.push_back(value.count);
    if (value.kind == Kind::count && value.count < int64_t{1} << 62 && corner.size() <= kMaxDims) return {};
    return absl::StrCat("the saved_offsets of tensor ", in_quotes(at[0]), " are not a list of offsets");
  });
  if (fault) return file.damaged(*fault);
  return corners;
}

// A file of pieces does not say what shape the whole has. So an entry at the origin counts as whole only if an index
// says that it is the one entry of its name.
absl::Status check_whole_tensors(const InputFile& file, const SafetensorsHeader& header, const fs::path& path,
                                 bool indexed) {
  const auto json = header.metadata.find(kCornersKey);
  if (json == header.metadata.end()) return absl::OkStatus();
  MESHCOMM_ASSIGN_OR_RETURN(const auto corners, read_corners(file, json->second));
  const auto at_origin = [](const auto& corner) { return corner.second == Shape(corner.second.size()); };
  if (indexed && std::all_of(corners.begin(), corners.end(), at_origin)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      path.string(),
      " is one file of a sharded checkpoint, and may hold only pieces of tensors. Load a directory that has "
      "all such files and no others."));
}

StoredFile stored_file(const InputFile& file, const fs::path& path) {
  return {.path = path, .bytes = file.size(), .version = file.version()};
}

// Adds the file's tensors: those that an index lists for it, or with no index all of them.
absl::Status add_file(Catalogue& catalogue, const fs::path& path, const Names* listed) {
  MESHCOMM_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
  MESHCOMM_ASSIGN_OR_RETURN(SafetensorsHeader header, read_header(file));
  MESHCOMM_RETURN_IF_ERROR(check_whole_tensors(file, header, path, listed != nullptr));
  if (listed != nullptr) {
    for (const std::string& name : *listed) {
      if (header.entries.contains(name)) continue;
      return file.damaged(absl::StrCat("it lacks tensor ", in_quotes(name), ", which the index says it holds"));
    }
  }
  for (const auto& [name, entry] : header.entries) {
    if (listed != nullptr && !listed->contains(name)) continue;
    auto whole = std::make_shared<StoredTiling>(
        StoredTiling{entry.shape, {{Shape(entry.shape.size()), entry.shape}}, {catalogue.files.size()}});
    whole->index = BoxIndex(whole->pieces);
    const auto [stored, is_new] = catalogue.tensors.try_emplace(name, StoredTensor{entry.type, whole, {entry.begin}});
    if (is_new) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "tensor ", in_quotes(name), " is in both ", catalogue.files[stored->second.tiling->files[0]].path.string(),
        " and ", path.string(), ", and no index says which counts. Give the path of one file."));
  }
  catalogue.files.push_back(stored_file(file, path));
  catalogue.metadata.merge(header.metadata);
  return absl::OkStatus();
}

// The tensors that the index lists for each file.
absl::StatusOr<std::map<std::string, Names>> read_index(const InputFile& index) {
  if (index.size() > kMaxHeaderBytes) return index.damaged("an index is at most 100 MB");
  MESHCOMM_ASSIGN_OR_RETURN(const std::string text, index.read_text(0, index.size()));
  std::map<std::string, std::string> file_of;
  const Fault fault = walk_json(text, "it", [&](JsonPath path, const JsonValue& value) -> Fault {
    if (path.empty() || path[0] != "weight_map") return {};
    if (path.size() == 1) return value.kind == Kind::object ? Fault() : "its \"weight_map\" is not a JSON object";
    if (value.kind != Kind::text) return absl::StrCat("it gives tensor ", in_quotes(path[1]), " no file name");
    const std::string& file = file_of[path[1]] = value.text;
    if (stays_inside(file)) return {};
    return absl::StrCat("it puts tensor ", in_quotes(path[1]), " in ", in_quotes(value.text),
                        ", which is not a file inside its directory");
  });
  if (fault) return index.damaged(*fault);
  if (file_of.empty()) {
    return index.damaged("it is not a model's index, which lists tensors under \"weight_map\"");
  }
  std::map<std::string, Names> listed;
  for (const auto& [name, file] : file_of) listed[file].insert(name);
  return listed;
}

absl::StatusOr<Catalogue> catalogue_index(const fs::path& path) {
  MESHCOMM_ASSIGN_OR_RETURN(const InputFile index, InputFile::open(path));
  MESHCOMM_ASSIGN_OR_RETURN(const auto listed, read_index(index));
  Catalogue catalogue;
  for (const auto& [file, names] : listed) {
    const absl::Status added = add_file(catalogue, path.parent_path() / file, &names);
    if (absl::IsNotFound(added)) return index.damaged(absl::StrCat("it lists ", in_quotes(file), ", which is missing"));
    MESHCOMM_RETURN_IF_ERROR(added);
  }
  return catalogue;
}

absl::StatusOr<Catalogue> catalogue_files(const fs::path& directory, const Names& files) {
  Catalogue catalogue;
  for (const std::string& file : files) MESHCOMM_RETURN_IF_ERROR(add_file(catalogue, directory / file, nullptr));
  return catalogue;
}

// The shape of a tensor is stored nowhere, and is taken to be the least that holds all its pieces.
class PieceCollector {
 public:
  absl::Status add_file(const fs::path& path) {
    MESHCOMM_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
    MESHCOMM_ASSIGN_OR_RETURN(SafetensorsHeader header, read_header(file));
    if (header.metadata.contains(kShardMark)) {
      return file.damaged(
          absl::StrCat("its directory has no ", kManifestName, ", so it was not saved or copied in full"));
    }
    const auto json = header.metadata.extract(kCornersKey);
    if (json.empty()) return file.damaged("it lies among the files of a sharded checkpoint, and is not one of them");
    MESHCOMM_ASSIGN_OR_RETURN(const auto corners, read_corners(file, json.mapped()));
    for (const auto& [name, entry] : header.entries) {
      const auto corner = corners.find(name);
      if (corner == corners.end() || !add_piece(name, entry, corner->second)) {
        return file.damaged(absl::StrCat("its piece of tensor ", in_quotes(name),
                                         " has no offsets, or differs from the others in its dtype or number of dims"));
      }
    }
    catalogue_.files.push_back(stored_file(file, path));
    catalogue_.metadata.merge(header.metadata);
    return absl::OkStatus();
  }

  absl::StatusOr<Catalogue> finish(const fs::path& directory) && {
    for (const auto& [name, tiling] : tilings_) {
      if (const Fault fault = tiling->finish()) {
        return absl::DataLossError(
            absl::StrCat(directory.string(), " cannot be loaded: of tensor ", in_quotes(name), ", ", *fault, "."));
      }
    }
    return std::move(catalogue_);
  }

 private:
  bool add_piece(const std::string& name, const SafetensorsHeader::Entry& entry, const Shape& corner) {
    std::shared_ptr<StoredTiling>& tiling = tilings_[name];
    if (!tiling) tiling = std::make_shared<StoredTiling>(StoredTiling{Shape(corner.size())});
    StoredTensor& tensor = catalogue_.tensors.try_emplace(name, StoredTensor{entry.type, tiling}).first->second;
    if (tensor.type != entry.type || corner.size() != entry.shape.size() || corner.size() != tiling->shape.size())
      return false;
    // An empty piece counts too: it may be all that shows how long a dim is.
    for (size_t dim = 0; dim < corner.size(); ++dim) {
      if (entry.shape[dim] > 0) tiling->shape[dim] = std::max(tiling->shape[dim], corner[dim] + entry.shape[dim]);
    }
    if (entry.begin == entry.end) return true;
    tiling->pieces.push_back({corner, entry.shape});
    tiling->files.push_back(catalogue_.files.size());
    tensor.begins.push_back(entry.begin);
    return true;
  }

  std::map<std::string, std::shared_ptr<StoredTiling>> tilings_;
  Catalogue catalogue_;
};

absl::StatusOr<Catalogue> catalogue_pieces(const fs::path& directory, const Names& files) {
  PieceCollector collector;
  for (const std::string& file : files) MESHCOMM_RETURN_IF_ERROR(collector.add_file(directory / file));
  return std::move(collector).finish(directory);
}

absl::StatusOr<bool> holds_pieces(const fs::path& path) {
  MESHCOMM_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
  MESHCOMM_ASSIGN_OR_RETURN(const SafetensorsHeader header, read_header(file));
  return header.metadata.contains(kCornersKey);
}

// With no index, only names like model-00002-of-00004.safetensors tell that a file is missing.
absl::Status check_series_complete(const fs::path& directory, const Names& files) {
  for (const std::string& file : files) {
    const std::vector<std::string> parts = absl::StrSplit(fs::path(file).stem().string(), '-');
    const size_t last = parts.size() - 1;
    int number = 0;
    int count = 0;
    if (parts.size() < 4 || parts[last - 1] != "of" || !absl::SimpleAtoi(parts[last - 2], &number) ||
        !absl::SimpleAtoi(parts[last], &count)) {
      continue;
    }
    // Some series count from 0, and end at either count - 1 or count.
    const auto name_of = [&](int other) {
      const size_t end = file.rfind("-of-");
      const size_t width = parts[last - 2].size();
      return absl::StrFormat("%s%0*d%s", file.substr(0, end - width), width, other, file.substr(end));
    };
    const int highest = files.contains(name_of(0)) ? count - 1 : count;
    const std::string before = number > 1 ? name_of(number - 1) : file;
    const std::string after = number < highest ? name_of(number + 1) : file;
    if (files.contains(before) && files.contains(after)) continue;
    return absl::DataLossError(absl::StrCat(directory.string(), " has ", file, ", but ",
                                            files.contains(before) ? after : before, " is missing."));
  }
  return absl::OkStatus();
}

// Hidden files are left out: macOS puts a "._NAME" beside each file that it copies.
Names ending_in(const Names& names, const char* suffix) {
  Names matching;
  for (const std::string& name : names) {
    if (!name.starts_with('.') && absl::EndsWithIgnoreCase(name, suffix)) matching.insert(name);
  }
  return matching;
}

absl::Status no_weights_error(const fs::path& directory, const Names& names) {
  std::string advice;
  for (const char* suffix : {".bin", ".pt", ".pth", ".distcp"}) {
    const Names pickles = ending_in(names, suffix);
    if (pickles.empty()) continue;
    advice = absl::StrCat(" PyTorch's own files, such as ", *pickles.begin(),
                          ", are not read: convert them with safetensors.torch.save_file.");
    break;
  }
  return absl::NotFoundError(absl::StrCat(directory.string(), " holds no .safetensors file.", advice));
}

absl::StatusOr<Catalogue> catalogue_directory(const fs::path& directory) {
  MESHCOMM_ASSIGN_OR_RETURN(const Names names, list_directory(directory));
  if (names.contains(kModelIndexName)) return catalogue_index(directory / kModelIndexName);
  if (names.contains(kModelName)) return catalogue_files(directory, {kModelName});
  if (const Names indexes = ending_in(names, kIndexSuffix); indexes.size() == 1) {
    return catalogue_index(directory / *indexes.begin());
  }
  const Names files = ending_in(names, kSuffix);
  if (files.empty()) return no_weights_error(directory, names);
  MESHCOMM_ASSIGN_OR_RETURN(const bool is_sharded, holds_pieces(directory / *files.begin()));
  if (is_sharded) return catalogue_pieces(directory, files);
  MESHCOMM_ASSIGN_OR_RETURN(Catalogue catalogue, catalogue_files(directory, files));
  MESHCOMM_RETURN_IF_ERROR(check_series_complete(directory, files));
  return catalogue;
}

// A model's folder in the hub's cache holds a snapshot for each commit, and refs/main names the current one.
absl::StatusOr<fs::path> current_snapshot(const fs::path& folder) {
  constexpr int64_t kMaxCommitBytes = 256;
  MESHCOMM_ASSIGN_OR_RETURN(const InputFile ref, InputFile::open(folder / "refs" / "main"));
  MESHCOMM_ASSIGN_OR_RETURN(std::string commit, ref.read_text(0, std::min(ref.size(), kMaxCommitBytes)));
  absl::StripAsciiWhitespace(&commit);
  if (!stays_inside(commit)) return ref.damaged("it does not name a snapshot");
  return folder / "snapshots" / commit;
}

}  // namespace

absl::StatusOr<Catalogue> catalogue_model(const fs::path& path) {
  if (path.empty()) return absl::InvalidArgumentError("the checkpoint's path is empty.");
  std::error_code ignored;  // Opening the path gives the reason.
  if (!fs::is_directory(path, ignored)) {
    if (absl::EndsWithIgnoreCase(path.string(), ".json")) return catalogue_index(path);
    return catalogue_files({}, {path.string()});
  }
  if (fs::is_directory(path / "snapshots", ignored) && fs::is_directory(path / "refs", ignored)) {
    MESHCOMM_ASSIGN_OR_RETURN(const fs::path snapshot, current_snapshot(path));
    return catalogue_directory(snapshot);
  }
  return catalogue_directory(path);
}

}  // namespace meshcomm::internal
