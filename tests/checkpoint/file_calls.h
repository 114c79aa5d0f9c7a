// The C library's calls on files, replaced in the test program so that a case can watch, fail or die in them.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace meshcomm::test {

struct FileCall {
  std::string name;  // "mkdir", "openat", "pwrite", "fsync", "rename" or "unlink"; or "open"
  std::filesystem::path path;
  std::function<long()> make;
};

using Interceptor = std::function<long(const FileCall&)>;

// From now on, this process passes `interceptor` each call that changes a file inside `root`, and returns what that
// returns.
void intercept_file_calls(const std::filesystem::path& root, Interceptor interceptor);
// The same for open(), by which files are read. Each of the two replaces the other.
void intercept_opens(const std::filesystem::path& root, Interceptor interceptor);

}  // namespace meshcomm::test
