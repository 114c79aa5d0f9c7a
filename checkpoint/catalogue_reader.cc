#include "meshcomm/checkpoint/catalogue_reader.h"

#include <algorithm>
#include <future>
#include <tuple>

#include "meshcomm/checkpoint/manifest.h"
#include "meshcomm/core/shape_math.h"
#include "meshcomm/dtensor/pieces.h"

namespace meshcomm::internal {
namespace {

// Below this, a second thread gains less than its start and the block that both may have to check.
constexpr int64_t kSharedFromBytes = 16 * kBlockBytes;

// How many of the reads the calling thread makes. Those for a GPU keep to it, since they are ordered on one stream.
size_t own_share(absl::Span<const PieceRead* const> reads) {
  int64_t total = 0;
  for (const PieceRead* const read : reads) {
    if (!read->to.device().is_cpu()) return reads.size();
    total += read->to.nbytes();
  }
  if (total < kSharedFromBytes) return reads.size();
  size_t count = 1;
  for (int64_t own = reads[0]->to.nbytes(); count < reads.size() && 2 * own + reads[count]->to.nbytes() < total;) {
    own += reads[count++]->to.nbytes();
  }
  return count;
}

}  // namespace

absl::Status add_reads(std::vector<PieceRead>& reads, const StoredTensor& stored, const Shape& offset,
                       const Tensor& to) {
  if (to.numel() == 0) return absl::OkStatus();
  const Extent wanted{offset, to.shape()};
  for (const int index : stored.tiling->index.cells_in(wanted)) {
    const Extent& piece = stored.tiling->pieces[index];
    const Extent block = common(piece, wanted);
    FileView from{stored.begins[index], row_major_strides(piece.size), *stored.type->dtype};
    for (size_t dim = 0; dim < offset.size(); ++dim) {
      from.begin += (block.offset[dim] - piece.offset[dim]) * from.strides[dim] * size_of(from.dtype);
    }
    MESHCOMM_ASSIGN_OR_RETURN(Tensor part, view_block(to, offset, block));
    reads.push_back({stored.tiling->files[index], std::move(from), std::move(part)});
  }
  return absl::OkStatus();
}

absl::Status CatalogueReader::read(const std::vector<PieceRead>& reads) {
  std::vector<const PieceRead*> order;
  order.reserve(reads.size());
  for (const PieceRead& read : reads) order.push_back(&read);
  std::sort(order.begin(), order.end(), [](const PieceRead* a, const PieceRead* b) {
    return std::tie(a->file, a->from.begin) < std::tie(b->file, b->from.begin);
  });
  const size_t own = own_share(order);
  if (own == order.size()) return read_in_order(order);
  // Its future waits for it, whatever happens to this thread's share.
  std::future<absl::Status> rest = std::async(
      [&] { return CatalogueReader(catalogue_, Stream()).read_in_order(absl::MakeSpan(order).subspan(own)); });
  absl::Status status = read_in_order({order.data(), own});
  status.Update(rest.get());
  return status;
}

absl::Status CatalogueReader::read_in_order(absl::Span<const PieceRead* const> order) {
  for (size_t first = 0, end = 0; first < order.size(); first = end) {
    while (end < order.size() && order[end]->file == order[first]->file) ++end;
    MESHCOMM_RETURN_IF_ERROR(read_file({&order[first], end - first}));
  }
  return absl::OkStatus();
}

absl::Status CatalogueReader::read_file(absl::Span<const PieceRead* const> reads) {
  const StoredFile& stored = catalogue_.files[reads[0]->file];
  MESHCOMM_ASSIGN_OR_RETURN(const InputFile file, open_stored(stored));
  std::optional<CheckedFile> checked;
  if (stored.checksums) {
    MESHCOMM_ASSIGN_OR_RETURN(BlockChecks* const checks, checks_of(reads[0]->file));
    // We have no use for the header, but other readers do, so its damage should not go unnoticed.
    MESHCOMM_RETURN_IF_ERROR(checked.emplace(file, *checks).check(0, stored.data_begin));
  }
  const ByteSource& source = checked ? static_cast<const ByteSource&>(*checked) : file;
  for (const PieceRead* read : reads) MESHCOMM_RETURN_IF_ERROR(boxes_.read(source, read->from, read->to));
  if (checked) MESHCOMM_RETURN_IF_ERROR(checked->finish());
  return file.check_still(file.version());
}

absl::Status CatalogueReader::verify(size_t file, absl::FunctionRef<void(int64_t)> progress) {
  MESHCOMM_ASSIGN_OR_RETURN(const InputFile input, open_stored(catalogue_.files[file]));
  std::optional<CheckedFile> checked;
  if (catalogue_.files[file].checksums) {
    MESHCOMM_ASSIGN_OR_RETURN(BlockChecks* const checks, checks_of(file));
    checked.emplace(input, *checks);
  }
  for (int64_t at = 0; at < input.size(); at += kBlockBytes) {
    const int64_t bytes = std::min(kBlockBytes, input.size() - at);
    MESHCOMM_RETURN_IF_ERROR(checked ? checked->check(at, bytes) : input.read_text(at, bytes).status());
    progress(bytes);
  }
  return checked ? checked->finish() : absl::OkStatus();
}

absl::StatusOr<BlockChecks*> CatalogueReader::checks_of(size_t file) {
  if (const auto known = checks_.find(file); known != checks_.end()) return &known->second;
  if (!manifest_) {
    MESHCOMM_ASSIGN_OR_RETURN(manifest_, InputFile::open(catalogue_.manifest->path));
  }
  MESHCOMM_ASSIGN_OR_RETURN(std::vector<uint64_t> checksums, read_checksums(*manifest_, catalogue_.files[file]));
  std::vector<bool> passed(checksums.size());
  return &(checks_[file] = {std::move(checksums), std::move(passed)});
}

}  // namespace meshcomm::internal
