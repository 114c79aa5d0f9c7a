#pragma once

#include <map>
#include <optional>
#include <vector>

#include "meshcomm/checkpoint/box_reader.h"
#include "meshcomm/checkpoint/catalogue.h"
#include "meshcomm/checkpoint/checked_file.h"

namespace meshcomm::internal {

struct PieceRead {
  size_t file;  // In Catalogue::files.
  FileView from;
  Tensor to;
};

// Adds the reads that fill `to` with the block of `stored` whose corner is `offset`.
absl::Status add_reads(std::vector<PieceRead>& reads, const StoredTensor& stored, const Shape& offset,
                       const Tensor& to);

// Reads elements, and checks the blocks that they lie in if the checkpoint has checksums.
class CatalogueReader {
 public:
  CatalogueReader(const Catalogue& catalogue, Stream stream) : catalogue_(catalogue), boxes_(stream) {}

  // Goes through one file at a time, in the order of its bytes. A second thread takes the later half of a large job, so
  // that one hashes while the other waits for the disk.
  absl::Status read(const std::vector<PieceRead>& reads);
  // Reads a whole file and keeps nothing. `progress` is told each further number of bytes.
  absl::Status verify(size_t file, absl::FunctionRef<void(int64_t)> progress);

 private:
  absl::Status read_in_order(absl::Span<const PieceRead* const> order);
  absl::Status read_file(absl::Span<const PieceRead* const> reads);
  absl::StatusOr<BlockChecks*> checks_of(size_t file);

  const Catalogue& catalogue_;
  BoxReader boxes_;
  std::optional<InputFile> manifest_;
  std::map<size_t, BlockChecks> checks_;  // Of the files that have been read.
};

}  // namespace meshcomm::internal
