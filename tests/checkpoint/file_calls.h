// The C library's calls that change files, replaced in the test program so that a case can watch, fail or die in them.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace meshcomm::test {

struct FileCall {
  std::string name;  // "mkdir", "openat", "pwrite", "fsync", "rename" or "unlink"
  std::filesystem::path path;
  std::function<long()> make;
};

// From now on, this process passes `interceptor` each call on a path inside `root`, and returns what that returns.
void intercept_file_calls(const std::filesystem::path& root, std::function<long(const FileCall&)> interceptor);

}  // namespace meshcomm::test
