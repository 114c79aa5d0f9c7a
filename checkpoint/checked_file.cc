#include "meshcomm/checkpoint/checked_file.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/manifest.h"
#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {

absl::Status CheckedFile::read(int64_t offset, int64_t bytes, void* to) const {
  for (int64_t at = offset; at < offset + bytes;) {
    const int64_t block = at / kBlockBytes;
    int64_t end = std::min(offset + bytes, (block + 1) * kBlockBytes);
    std::byte* const target = static_cast<std::byte*>(to) + (at - offset);
    if (!checks_.passed[block]) MESHCOMM_RETURN_IF_ERROR(enter(block));
    if (block == block_ && at >= hashed_) {
      MESHCOMM_RETURN_IF_ERROR(hash_up_to(at, nullptr));
      MESHCOMM_RETURN_IF_ERROR(hash_up_to(end, target));
    } else {
      if (block == block_) end = std::min(end, hashed_);
      MESHCOMM_RETURN_IF_ERROR(file_.read(at, end - at, target));
    }
    at = end;
  }
  return absl::OkStatus();
}

absl::Status CheckedFile::check(int64_t offset, int64_t bytes) const {
  for (int64_t block = offset / kBlockBytes; block * kBlockBytes < offset + bytes; ++block) {
    if (!checks_.passed[block]) MESHCOMM_RETURN_IF_ERROR(enter(block));
  }
  return absl::OkStatus();
}

absl::Status CheckedFile::finish() const {
  if (block_ < 0) return absl::OkStatus();
  const int64_t block = std::exchange(block_, -1);
  const int64_t end = std::min((block + 1) * kBlockBytes, file_.size());
  MESHCOMM_RETURN_IF_ERROR(hash_up_to(end, nullptr));
  checks_.passed[block] = running_->take() == checks_.checksums[block];
  if (checks_.passed[block]) return absl::OkStatus();
  return file_.damaged(absl::StrCat("its bytes from ", block * kBlockBytes, " to ", end,
                                    " do not match their checksum, so they have changed since they were saved"));
}

absl::Status CheckedFile::enter(int64_t block) const {
  if (block == block_) return absl::OkStatus();
  MESHCOMM_RETURN_IF_ERROR(finish());
  block_ = block;
  hashed_ = block * kBlockBytes;
  return absl::OkStatus();
}

// With no `to`, the bytes are not kept.
absl::Status CheckedFile::hash_up_to(int64_t end, std::byte* to) const {
  const int64_t step = part_of_own_cache(2);  // So that it is still there when it has been read.
  while (hashed_ < end) {
    const int64_t bytes = std::min(step, end - hashed_);
    if (to == nullptr && std::ssize(scratch_) < bytes) scratch_.resize(bytes);
    std::byte* const place = to != nullptr ? std::exchange(to, to + bytes) : scratch_.data();
    MESHCOMM_RETURN_IF_ERROR(file_.read(hashed_, bytes, place));
    running_->add(place, bytes);
    hashed_ += bytes;
  }
  return absl::OkStatus();
}

}  // namespace meshcomm::internal
