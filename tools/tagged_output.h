#pragma once

#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "meshcomm/core/file_descriptor.h"

namespace meshcomm::internal {

// Copies what ranks write to this process's own output, whole lines at a time and each behind its rank's tag. It has a
// thread, so that a reader who is slow holds up the ranks but not their supervision.
class TaggedOutput {
 public:
  ~TaggedOutput();  // Copies what has been written by now.

  // The end to write to, for lines that go on to the descriptor `target`.
  absl::StatusOr<FileDescriptor> add(int rank, int target);
  // After the last add().
  absl::Status start();

 private:
  struct Source {
    FileDescriptor pipe;
    int target;
    std::string tag;
    std::string unfinished_line = {};

    void copy_some();
    void end();
  };

  void copy_until(const FileDescriptor& stop);

  std::vector<Source> sources_;
  FileDescriptor keep_going_;  // Closing it stops the thread.
  std::thread thread_;
};

}  // namespace meshcomm::internal
