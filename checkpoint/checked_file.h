#pragma once

#include <memory>
#include <vector>

#include "meshcomm/checkpoint/input_file.h"
#include "meshcomm/checkpoint/running_checksum.h"

namespace meshcomm::internal {

// The checksums of a file's blocks, and which of them the file has been seen to match.
struct BlockChecks {
  std::vector<uint64_t> checksums;
  std::vector<bool> passed;
};

// Reads a file, and checks each block that a read touches, once. Bytes go straight to the caller and are hashed there,
// and what the reads skip of a block is hashed from scratch. So no byte is read twice by reads in the file's order, and
// none is vouched for until finish() has returned.
class CheckedFile final : public ByteSource {
 public:
  CheckedFile(const InputFile& file, BlockChecks& checks) : file_(file), checks_(checks) {}

  absl::Status read(int64_t offset, int64_t bytes, void* to) const override;
  void prefetch(int64_t offset, int64_t bytes) const override { file_.prefetch(offset, bytes); }
  // Checks the blocks of a range whose bytes are not wanted.
  absl::Status check(int64_t offset, int64_t bytes) const;
  absl::Status finish() const;

 private:
  absl::Status enter(int64_t block) const;
  absl::Status hash_up_to(int64_t end, std::byte* to) const;

  const InputFile& file_;
  BlockChecks& checks_;
  const std::unique_ptr<RunningChecksum> running_ = RunningChecksum::create();
  mutable int64_t block_ = -1;  // The one being hashed, if any.
  mutable int64_t hashed_ = 0;  // Up to here in the file.
  mutable std::vector<std::byte> scratch_;
};

}  // namespace meshcomm::internal
