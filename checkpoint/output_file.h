#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "meshcomm/checkpoint/running_checksum.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

// A new file, written from its start to its end. Every error names it.
class OutputFile {
 public:
  OutputFile(std::filesystem::path path, FileDescriptor descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  absl::Status append(std::string_view bytes);
  // Makes the bytes durable, though not the file's name, and closes it.
  absl::Status finish();

  int64_t size() const { return written_; }
  const std::string& checksums() const { return checksums_; }  // Of its blocks, as a manifest has them.

 private:
  absl::Status write_out(std::string_view bytes);

  std::filesystem::path path_;
  FileDescriptor descriptor_;
  std::string gathered_;  // Short runs that await one write.
  int64_t written_ = 0;
  std::unique_ptr<RunningChecksum> running_ = RunningChecksum::create();
  std::string checksums_;
};

}  // namespace meshcomm::internal
