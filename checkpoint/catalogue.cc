#include "meshcomm/checkpoint/catalogue.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/hugging_face.h"
#include "meshcomm/checkpoint/manifest.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {
namespace {

std::string describe_piece(const Extent& piece) {
  return absl::StrCat("the piece of size ", to_string(piece.size), " at ", to_string(piece.offset));
}

}  // namespace

Fault StoredTiling::finish() {
  const absl::StatusOr<int64_t> numel = checked_numel(shape);
  if (!numel.ok()) return absl::StrCat("the shape ", to_string(shape), " is impossibly large");
  for (const Extent& piece : pieces) {
    if (lies_within(piece, shape)) continue;
    return absl::StrCat(describe_piece(piece), " runs past the end of the shape ", to_string(shape));
  }
  index = BoxIndex(pieces);
  int64_t lacking = *numel;
  for (const Extent& piece : pieces) {
    if (piece.numel() == 0) continue;
    if (index.cells_in(piece).size() > 1) return describe_piece(piece) + " overlaps another";
    lacking -= piece.numel();
  }
  if (lacking == 0) return {};
  return absl::StrCat("no piece holds ", lacking, " of the elements of the shape ", to_string(shape),
                      ", so a file may be missing");
}

absl::StatusOr<Catalogue> open_catalogue(const std::filesystem::path& path) {
  if (path.filename() == kManifestName) return read_manifest(path);
  std::error_code ignored;  // Opening the path gives the reason.
  if (!path.empty() && std::filesystem::exists(path / kManifestName, ignored))
    return read_manifest(path / kManifestName);
  return catalogue_model(path);
}

absl::StatusOr<InputFile> open_stored(const StoredFile& stored) {
  absl::StatusOr<InputFile> file = InputFile::open(stored.path);
  if (absl::IsNotFound(file.status())) {
    return absl::DataLossError(absl::StrCat(stored.path.string(), " is part of the checkpoint, and is missing."));
  }
  MESHCOMM_RETURN_IF_ERROR(file.status());
  if (stored.version) MESHCOMM_RETURN_IF_ERROR(file->check_still(*stored.version));
  if (file->size() == stored.bytes) return file;
  return file->damaged(absl::StrCat("it has ", file->size(), " bytes, and was saved with ", stored.bytes));
}

absl::Status check_files_present(const Catalogue& catalogue) {
  for (const StoredFile& file : catalogue.files) MESHCOMM_RETURN_IF_ERROR(open_stored(file).status());
  return absl::OkStatus();
}

absl::StatusOr<DType> stored_dtype(const std::string& name, const StoredTensor& stored) {
  if (stored.type->dtype) return *stored.type->dtype;
  return absl::InvalidArgumentError(
      absl::StrCat("tensor ", in_quotes(name), " is stored as ", stored.type->name, ", for which there is no DType."));
}

}  // namespace meshcomm::internal
