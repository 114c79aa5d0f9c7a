#include "meshcomm/checkpoint/output_file.h"

#include <fcntl.h>

#include <cerrno>

#include "meshcomm/checkpoint/manifest.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {
namespace {

constexpr size_t kShortRunBytes = 64 << 10;
constexpr size_t kMostGathered = 256 << 10;
// The disk is set to work on each such stretch, and so does not stand idle until the fsync.
constexpr int64_t kWritebackBytes = 8 * kBlockBytes;

}  // namespace

absl::Status OutputFile::append(std::string_view bytes) {
  const bool is_short = bytes.size() < kShortRunBytes;
  if (is_short) gathered_.append(bytes);
  if (is_short && gathered_.size() < kMostGathered) return absl::OkStatus();
  MESHCOMM_RETURN_IF_ERROR(write_out(gathered_));
  gathered_.clear();
  return is_short ? absl::OkStatus() : write_out(bytes);
}

absl::Status OutputFile::write_out(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t room = kBlockBytes - written_ % kBlockBytes;
    const ssize_t count = pwrite(descriptor_.get(), bytes.data(), std::min(bytes.size(), room), written_);
    if (count < 0 && errno != EINTR) return file_error("write", path_, errno);
    if (count <= 0) continue;
    running_->add(bytes.data(), count);
    bytes.remove_prefix(count);
    written_ += count;
    if (written_ % kBlockBytes == 0) checksums_ += hex_checksum(running_->take());
    if (written_ % kWritebackBytes == 0) {
      // Only a hint: the fsync reports any error.
      sync_file_range(descriptor_.get(), written_ - kWritebackBytes, kWritebackBytes, SYNC_FILE_RANGE_WRITE);
    }
  }
  return absl::OkStatus();
}

absl::Status OutputFile::finish() {
  MESHCOMM_RETURN_IF_ERROR(write_out(gathered_));
  if (written_ % kBlockBytes != 0) checksums_ += hex_checksum(running_->take());
  if (fsync(descriptor_.get()) != 0 || close(descriptor_.release()) != 0) return file_error("write", path_, errno);
  return absl::OkStatus();
}

}  // namespace meshcomm::internal
