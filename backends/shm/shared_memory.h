#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal::shm {

// A mapping of memory that has no name. Only a process that is handed its descriptor can map it, and it is gone with
// the last mapping. Its pages start as zeros and cost nothing until they are touched.
class SharedMemory {
 public:
  static absl::StatusOr<FileDescriptor> create(const char* purpose, int64_t bytes);
  // The descriptor may be closed afterwards. Ranks in one process get one mapping, and so see the same addresses.
  static absl::StatusOr<std::shared_ptr<SharedMemory>> map(const FileDescriptor& descriptor);

  SharedMemory(std::byte* data, int64_t bytes) : data_(data), bytes_(bytes) {}
  SharedMemory(const SharedMemory&) = delete;
  ~SharedMemory();

  std::byte* data() const { return data_; }
  int64_t bytes() const { return bytes_; }

  // Gives back the pages that lie wholly within the range.
  void discard(int64_t offset, int64_t bytes) const;

 private:
  std::byte* data_;
  int64_t bytes_;
};

}  // namespace meshcomm::internal::shm
