// A directory that appears whole or not at all: it is filled as NAME.partial, synced, and renamed to NAME.
//
// Its owner keeps a locked file in it, named after a nonce. The lock tells a later owner whether the directory is still
// being filled or was left by a crash, and the name tells other processes that they see this very directory.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "meshcomm/checkpoint/output_file.h"

namespace meshcomm::internal {

inline constexpr char kPartialSuffix[] = ".partial";

// Absolute, and with its links followed, so that it has a parent and a name.
absl::StatusOr<std::filesystem::path> resolve_target(const std::filesystem::path& directory);

class PartialDirectory {
 public:
  // For the owner. `target` is from resolve_target, and must be absent or an empty directory.
  static absl::StatusOr<std::unique_ptr<PartialDirectory>> claim(const std::filesystem::path& target, uint64_t nonce);
  // For another process that is to write in it. NotFound if it does not see what the owner made.
  static absl::StatusOr<std::unique_ptr<PartialDirectory>> join(const std::filesystem::path& target, uint64_t nonce);

  PartialDirectory(const std::filesystem::path& target, uint64_t nonce);
  ~PartialDirectory();  // The owner's removes it, unless it was published.

  // If a later owner has taken the name over, this fails, and so cannot add to that owner's files.
  absl::StatusOr<OutputFile> create(const std::string& name) const;
  absl::Status write(const std::string& name, std::string_view content) const;
  // For the owner, once all files are finished. On success the target is durable.
  absl::Status publish();

 private:
  absl::Status check_target_is_free() const;
  absl::Status remove_abandoned() const;

  const std::filesystem::path target_, path_;
  const std::string lock_name_;
  FileDescriptor directory_, lock_;
  bool is_owned_ = false;
};

}  // namespace meshcomm::internal
