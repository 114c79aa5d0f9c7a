// The checkpoints in one directory. Each has a counter above those of all that were there when it was saved.
#pragma once

#include <filesystem>

#include "meshcomm/checkpoint/catalogue.h"
#include "meshcomm/core/log.h"

namespace meshcomm::internal {

absl::StatusOr<int64_t> next_counter(const std::filesystem::path& parent);

// The last whose manifest is sound and whose files are all there, at their full size. One that is passed over is
// logged.
absl::StatusOr<Catalogue::Manifest> find_latest(const std::filesystem::path& parent, const Log& log);

}  // namespace meshcomm::internal
