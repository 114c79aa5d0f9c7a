#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

// A regular file, open for reading. It is never mapped, so one that shrinks gives an error and not SIGBUS. Every
// error names it.
class InputFile {
 public:
  // What changes when a file is rewritten or replaced.
  struct Version {
    uint64_t inode = 0;
    int64_t size = 0;
    uint64_t modified_ns = 0;
    friend bool operator==(const Version&, const Version&) = default;
  };

  static absl::StatusOr<InputFile> open(const std::filesystem::path& path);

  const Version& version() const { return version_; }  // As it was when opened.
  int64_t size() const { return version_.size; }

  // All of the range, or an error.
  absl::Status read(int64_t offset, int64_t bytes, void* to) const;
  absl::StatusOr<std::string> read_text(int64_t offset, int64_t bytes) const;
  // Starts fetching a range from the disk, for scattered reads that the system would not see coming.
  void prefetch(int64_t offset, int64_t bytes) const;

  absl::Status check_still(const Version& expected) const;
  absl::Status damaged(const std::string& reason) const;

 private:
  InputFile() = default;
  absl::StatusOr<Version> current_version() const;

  std::filesystem::path path_;
  FileDescriptor descriptor_;
  Version version_;
};

// "could not `action` PATH: REASON.", with the code that fits errno's `error`.
absl::Status file_error(const char* action, const std::filesystem::path& path, int error);

// Text from a file, made fit for a message: in quotes, with control characters escaped, and not too long.
std::string in_quotes(std::string_view text);

}  // namespace meshcomm::internal
