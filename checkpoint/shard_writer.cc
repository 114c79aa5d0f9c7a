#include "meshcomm/checkpoint/shard_writer.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/hugging_face.h"
#include "meshcomm/core/bulk_copy.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/core/json_text.h"

namespace meshcomm::internal {
namespace {

constexpr int64_t kMostComparedBytes = 1 << 20;
static_assert(kMostComparedBytes <= HostStage::kBytes, "A digest is of one run.");

absl::Status check_entry(const std::string& name, const AnyTensor& entry) {
  if (!is_utf8(name) || name == "__metadata__") {
    return absl::InvalidArgumentError("a name in a safetensors file must be UTF-8, and not \"__metadata__\".");
  }
  MESHCOMM_ASSIGN_OR_RETURN(const Holding holding, Holding::of(entry));
  for (const Holding::Part& part : holding.parts) {
    if (part.tensor.device().is_meta())
      return absl::FailedPreconditionError("it is a meta tensor, so it has no values.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status check_savable(const StateDict& state, const checkpoint::Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    if (!is_utf8(key))
      return absl::InvalidArgumentError(absl::StrCat("metadata key ", in_quotes(key), " is not UTF-8."));
  }
  for (const auto& [name, entry] : state) {
    const absl::Status status = check_entry(name, entry);
    if (!status.ok()) return with_context(status, "entry " + in_quotes(name));
  }
  return absl::OkStatus();
}

absl::StatusOr<SaveListing> ShardWriter::list(const StateDict& state, bool compare) {
  SaveListing listing;
  std::map<SaveListing::Form, size_t> forms;
  std::map<Holding::TieKey, size_t> first_entries;
  for (const auto& [name, entry] : state) {
    MESHCOMM_ASSIGN_OR_RETURN(const Holding holding, Holding::of(entry));
    Held& held = held_.emplace_hint(held_.end(), name, Held{holding.dtype})->second;
    SaveListing::Form form{holding.dtype, holding.shape};
    for (const auto& [tensor, boxes] : holding.parts) {
      for (const Box& box : boxes) {
        MESHCOMM_ASSIGN_OR_RETURN(Tensor view, view_box(tensor, box));
        if (view.numel() == 0) continue;
        held.pieces.push_back({box.offset, std::move(view)});
        form.boxes.push_back({box.offset, box.size});
      }
    }
    if (form.boxes.size() > 1) held.index.emplace(form.boxes);
    const auto [known, is_new] = forms.try_emplace(std::move(form), forms.size());
    if (is_new) listing.forms.push_back(known->first);
    const size_t tied_to = first_entries.try_emplace(holding.tie_key(), listing.entries.size()).first->second;
    listing.entries.push_back({name, known->second, tied_to});
    if (const auto* const plain = std::get_if<Tensor>(&entry);
        compare && plain && plain->nbytes() <= kMostComparedBytes) {
      MESHCOMM_ASSIGN_OR_RETURN(listing.entries.back().digest, digest_of(*plain));
    }
  }
  return listing;
}

absl::StatusOr<uint64_t> ShardWriter::digest_of(const Tensor& tensor) {
  uint64_t digest = 0;
  MESHCOMM_RETURN_IF_ERROR(stage_.for_each_run(tensor, stream_, [&](std::string_view run) {
    digest = hash_text(run);
    return absl::OkStatus();
  }));
  return digest;
}

absl::StatusOr<Tensor> ShardWriter::view_of(const Held& held, const Extent& block) {
  size_t holder = 0;
  for (const int piece : held.index ? held.index->cells_in(block) : std::vector<int>()) {
    if (common({held.pieces[piece].offset, held.pieces[piece].tensor.shape()}, block) == block) holder = piece;
  }
  return view_block(held.pieces[holder].tensor, held.pieces[holder].offset, block);
}

absl::Status ShardWriter::accept(const std::vector<FileOrder>& orders) {
  const std::map<std::string, Held> all = std::exchange(held_, {});
  for (const FileOrder& order : orders) {
    File& file = files_.emplace_back(File{order.file_name});
    std::vector<HeaderEntry> entries;
    std::string corners;  // Where torch.distributed.checkpoint looks for them.
    for (const auto& [name, block] : order.pieces) {
      const Held& held = all.at(name);
      entries.push_back({name, held.dtype, block.size});
      Shape corner = block.offset;
      if (held.dtype == DType::complex128) corner.push_back(0);
      absl::StrAppend(&corners, corners.empty() ? "" : ",", json_string(name), R"(:{"saved_offsets":)",
                      to_string(corner), "}");
      if (block.numel() == 0) continue;
      MESHCOMM_ASSIGN_OR_RETURN(file.data.emplace_back(), view_of(held, block));
    }
    MESHCOMM_ASSIGN_OR_RETURN(file.header, write_header(entries, {{"format", "pt"},
                                                                  {"DCP_VERSION", "1.0"},
                                                                  {kCornersKey, "{" + corners + "}"},
                                                                  {kShardMark, kManifestName}}));
  }
  return absl::OkStatus();
}

absl::Status ShardWriter::take_snapshot() {
  std::vector<File> files = std::exchange(files_, {});  // So that a failure lets go of them too.
  for (File& file : files) {
    int64_t bytes = 0;
    for (const Tensor& tensor : file.data) bytes += tensor.nbytes();
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor copy, Tensor::empty({bytes}, DType::uint8));
    auto* next = static_cast<std::byte*>(copy.data());
    for (const Tensor& tensor : file.data) {
      MESHCOMM_RETURN_IF_ERROR(stage_.for_each_run(tensor, stream_, [&](std::string_view run) {
        copy_bytes(std::exchange(next, next + run.size()), reinterpret_cast<const std::byte*>(run.data()),
                   std::ssize(run));
        return absl::OkStatus();
      }));
    }
    file.data = {copy};
  }
  files_ = std::move(files);
  stage_ = {};
  return absl::OkStatus();
}

absl::StatusOr<std::vector<ManifestContents::File>> ShardWriter::write(const PartialDirectory& directory,
                                                                       absl::FunctionRef<absl::Status()> interrupted) {
  std::vector<ManifestContents::File> written;
  for (const File& file : std::exchange(files_, {})) {
    MESHCOMM_ASSIGN_OR_RETURN(OutputFile output, directory.create(file.name));
    MESHCOMM_RETURN_IF_ERROR(output.append(file.header));
    for (const Tensor& tensor : file.data) {
      MESHCOMM_RETURN_IF_ERROR(stage_.for_each_run(tensor, stream_, [&](std::string_view run) {
        MESHCOMM_RETURN_IF_ERROR(interrupted());
        return output.append(run);
      }));
    }
    MESHCOMM_RETURN_IF_ERROR(output.finish());
    written.push_back({file.name, std::ssize(file.header), output.size(), output.checksums()});
  }
  return written;
}

}  // namespace meshcomm::internal
