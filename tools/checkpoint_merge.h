#pragma once

#include <filesystem>
#include <string>

#include "meshcomm/checkpoint/catalogue.h"

namespace meshcomm::internal {

struct MergeOptions {
  std::string prefix;                      // Only the names that start with it are written, and without it.
  int64_t max_file_bytes = 5'000'000'000;  // A tensor that is larger gets a file of its own.
};

struct Merged {
  int64_t tensors = 0, files = 0, bytes = 0;
};

// Writes a Hugging Face model directory, which appears whole or not at all, through a buffer of 64 MiB. `progress` is
// told the bytes done and their total.
absl::StatusOr<Merged> merge_checkpoint(const Catalogue& catalogue, const std::filesystem::path& directory,
                                        const MergeOptions& options,
                                        absl::FunctionRef<void(int64_t, int64_t)> progress);

}  // namespace meshcomm::internal
