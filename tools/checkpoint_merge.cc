#include "meshcomm/tools/checkpoint_merge.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "meshcomm/checkpoint/catalogue_reader.h"
#include "meshcomm/checkpoint/hugging_face.h"
#include "meshcomm/checkpoint/partial_directory.h"
#include "meshcomm/core/json_text.h"

namespace meshcomm::internal {
namespace {

constexpr int64_t kBufferBytes = 64 << 20;

struct ModelFile {
  std::string name;
  std::vector<HeaderEntry> entries = {};
  int64_t bytes = 0;
};

// A tied tensor is written under each of its names, since the format cannot say that two are one.
absl::StatusOr<std::vector<ModelFile>> plan_files(const Catalogue& catalogue, const MergeOptions& options) {
  std::vector<ModelFile> files;
  for (const auto& [name, stored] : catalogue.tensors) {
    if (!name.starts_with(options.prefix)) continue;
    MESHCOMM_ASSIGN_OR_RETURN(const DType dtype, stored_dtype(name, stored));
    const int64_t bytes = Extent{{}, stored.shape()}.numel() * size_of(dtype);
    if (files.empty() || files.back().bytes + bytes > options.max_file_bytes) files.emplace_back();
    files.back().entries.push_back({name.substr(options.prefix.size()), dtype, stored.shape()});
    files.back().bytes += bytes;
  }
  if (files.empty()) {
    return absl::NotFoundError(absl::StrCat("no tensor has a name that starts with ", in_quotes(options.prefix), "."));
  }
  for (size_t index = 0; index < files.size(); ++index) {
    files[index].name =
        files.size() == 1 ? kModelName : absl::StrFormat("model-%05d-of-%05d.safetensors", index + 1, files.size());
    // Wide dtypes first, which aligns them all.
    std::sort(files[index].entries.begin(), files[index].entries.end(), [](const HeaderEntry& a, const HeaderEntry& b) {
      return std::pair(-size_of(a.dtype), std::string_view(a.name)) <
             std::pair(-size_of(b.dtype), std::string_view(b.name));
    });
  }
  return files;
}

std::map<std::string, std::string> model_metadata(const Catalogue& catalogue) {
  std::map<std::string, std::string> metadata = {{"format", "pt"}};
  for (const auto& [key, value] : catalogue.metadata) {
    if (!key.starts_with("DCP_") && is_utf8(value)) metadata.emplace(key, value);
  }
  return metadata;
}

std::string index_of(const std::vector<ModelFile>& files, int64_t bytes) {
  std::vector<std::string> lines;
  for (const ModelFile& file : files) {
    for (const HeaderEntry& entry : file.entries) {
      lines.push_back(absl::StrCat("    ", json_string(entry.name), ": ", json_string(file.name)));
    }
  }
  std::sort(lines.begin(), lines.end());
  return absl::StrCat("{\n  \"metadata\": {\"total_size\": ", bytes, "},\n  \"weight_map\": {\n",
                      absl::StrJoin(lines, ",\n"), "\n  }\n}\n");
}

// The buffer is filled with as many tensors, or parts of one, as it holds, so that each stored file is opened once for
// all of them.
absl::Status copy_tensors(const Catalogue& catalogue, CatalogueReader& reader, const ModelFile& file,
                          const std::string& prefix, OutputFile& output, absl::FunctionRef<void(int64_t)> progress) {
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor buffer, Tensor::empty({kBufferBytes}, DType::uint8));
  char* const memory = static_cast<char*>(buffer.data());
  std::vector<PieceRead> reads;
  int64_t used = 0;
  const auto flush = [&] {
    MESHCOMM_RETURN_IF_ERROR(reader.read(std::exchange(reads, {})));
    MESHCOMM_RETURN_IF_ERROR(output.append({memory, static_cast<size_t>(used)}));
    progress(std::exchange(used, 0));
    return absl::OkStatus();
  };
  for (const auto& [name, dtype, shape] : file.entries) {
    for (const Extent& block : split({Shape(shape.size()), shape}, kBufferBytes / size_of(dtype))) {
      if (used + block.numel() * size_of(dtype) > kBufferBytes) MESHCOMM_RETURN_IF_ERROR(flush());
      MESHCOMM_ASSIGN_OR_RETURN(const Tensor part, Tensor::view(memory + used, block.size, dtype, Device::cpu()));
      MESHCOMM_RETURN_IF_ERROR(add_reads(reads, catalogue.tensors.at(prefix + name), block.offset, part));
      used += part.nbytes();
    }
  }
  return flush();
}

}  // namespace

absl::StatusOr<Merged> merge_checkpoint(const Catalogue& catalogue, const std::filesystem::path& directory,
                                        const MergeOptions& options,
                                        absl::FunctionRef<void(int64_t, int64_t)> progress) {
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<ModelFile> files, plan_files(catalogue, options));
  Merged merged{.files = std::ssize(files)};
  for (const ModelFile& file : files) {
    merged.tensors += std::ssize(file.entries);
    merged.bytes += file.bytes;
  }
  MESHCOMM_ASSIGN_OR_RETURN(const std::filesystem::path target, resolve_target(directory));
  for (const StoredFile& file : catalogue.files) {
    std::error_code ignored;
    const std::string unfinished = target.string() + kPartialSuffix;
    const std::filesystem::path folder = std::filesystem::canonical(file.path, ignored).parent_path();
    if (!std::filesystem::equivalent(folder, unfinished, ignored)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("the output would be put together in ", unfinished, ", where the input is. Choose another name."));
  }
  MESHCOMM_ASSIGN_OR_RETURN(const auto partial, PartialDirectory::claim(target, std::random_device()()));
  CatalogueReader reader(catalogue, nullptr);
  int64_t done = 0;
  for (const ModelFile& file : files) {
    MESHCOMM_ASSIGN_OR_RETURN(const std::string header, write_header(file.entries, model_metadata(catalogue)));
    MESHCOMM_ASSIGN_OR_RETURN(OutputFile output, partial->create(file.name));
    MESHCOMM_RETURN_IF_ERROR(output.append(header));
    MESHCOMM_RETURN_IF_ERROR(copy_tensors(catalogue, reader, file, options.prefix, output,
                                          [&](int64_t bytes) { progress(done += bytes, merged.bytes); }));
    MESHCOMM_RETURN_IF_ERROR(output.finish());
  }
  if (files.size() > 1) MESHCOMM_RETURN_IF_ERROR(partial->write(kModelIndexName, index_of(files, merged.bytes)));
  MESHCOMM_RETURN_IF_ERROR(partial->publish());
  return merged;
}

}  // namespace meshcomm::internal
