#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

class ByteSource {
 public:
  virtual ~ByteSource() = default;
  // All of the range, or an error.
  virtual absl::Status read(int64_t offset, int64_t bytes, void* to) const = 0;
  // Starts fetching a range from the disk, for scattered reads that the system would not see coming.
  virtual void prefetch(int64_t offset, int64_t bytes) const = 0;
};

// A regular file, open for reading. It is never mapped, so one that shrinks gives an error and not SIGBUS. Every
// error names it.
class InputFile final : public ByteSource {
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

  absl::Status read(int64_t offset, int64_t bytes, void* to) const override;
  void prefetch(int64_t offset, int64_t bytes) const override;
  absl::StatusOr<std::string> read_text(int64_t offset, int64_t bytes) const;

  absl::Status check_still(const Version& expected) const;
  absl::Status damaged(const std::string& reason) const;

 private:
  InputFile() = default;
  absl::StatusOr<Version> current_version() const;

  std::filesystem::path path_;
  FileDescriptor descriptor_;
  Version version_;
};

absl::StatusOr<std::set<std::string>> list_directory(const std::filesystem::path& directory);

// Whether a file name from an index or manifest stays inside its directory. It is judged by the text alone: the hub's
// cache is made of links that do lead elsewhere.
bool stays_inside(const std::string& name);

// "could not `action` PATH: REASON.", with the code that fits errno's `error`.
absl::Status file_error(const char* action, const std::filesystem::path& path, int error);

// Text from a file, made fit for a message: in quotes, with control characters escaped, and not too long.
std::string in_quotes(std::string_view text);

}  // namespace meshcomm::internal
