#include "meshcomm/checkpoint/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "meshcomm/core/json_text.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {

absl::StatusOr<InputFile> InputFile::open(const std::filesystem::path& path) {
  InputFile file;
  file.path_ = path;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  file.descriptor_ = FileDescriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.descriptor_.valid()) return file_error("open", path, errno);
  MESHCOMM_ASSIGN_OR_RETURN(file.version_, file.current_version());
  return file;
}

absl::StatusOr<InputFile::Version> InputFile::current_version() const {
  struct stat facts {};
  if (fstat(descriptor_.get(), &facts) != 0) return file_error("examine", path_, errno);
  if (!S_ISREG(facts.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(path_.string(), " is not a regular file."));
  }
  const uint64_t modified_ns = static_cast<uint64_t>(facts.st_mtim.tv_sec) * 1'000'000'000 + facts.st_mtim.tv_nsec;
  return Version{facts.st_ino, facts.st_size, modified_ns};
}

absl::Status InputFile::read(int64_t offset, int64_t bytes, void* to) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_.get(), static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count == 0) return damaged("it became shorter while it was being read");
    if (count < 0 && errno != EINTR) return file_error("read", path_, errno);
    if (count > 0) done += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::read_text(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  MESHCOMM_RETURN_IF_ERROR(read(offset, bytes, text.data()));
  return text;
}

void InputFile::prefetch(int64_t offset, int64_t bytes) const {
  // Linux cuts each request down to the device's read-ahead size, which by default is this.
  constexpr int64_t kStep = 128 << 10;
  for (int64_t done = 0; done < bytes; done += kStep) {
    posix_fadvise(descriptor_.get(), offset + done, std::min(kStep, bytes - done), POSIX_FADV_WILLNEED);
  }
}

absl::Status InputFile::check_still(const Version& expected) const {
  MESHCOMM_ASSIGN_OR_RETURN(const Version version, current_version());
  return version == expected ? absl::OkStatus() : damaged("it changed while it was being read");
}

absl::Status InputFile::damaged(const std::string& reason) const {
  return absl::DataLossError(absl::StrCat(path_.string(), " cannot be loaded: ", reason, "."));
}

absl::StatusOr<std::set<std::string>> list_directory(const std::filesystem::path& directory) {
  std::set<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    names.insert(entry->path().filename().string());
  }
  if (error) return file_error("list", directory, error.value());
  return names;
}

bool stays_inside(const std::string& name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

absl::Status file_error(const char* action, const std::filesystem::path& path, int error) {
  absl::StatusCode code = absl::StatusCode::kDataLoss;
  if (error == ENOENT || error == ENOTDIR || error == ENAMETOOLONG || error == ELOOP) {
    code = absl::StatusCode::kNotFound;
  } else if (error == EACCES || error == EPERM || error == EROFS) {
    code = absl::StatusCode::kPermissionDenied;
  } else if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOSPC || error == EDQUOT ||
             error == EFBIG) {
    code = absl::StatusCode::kResourceExhausted;
  } else if (error == EEXIST || error == ENOTEMPTY) {
    code = absl::StatusCode::kAlreadyExists;
  } else if (error == ESTALE || error == ETIMEDOUT || error == ENOTCONN || error == EHOSTDOWN) {
    code = absl::StatusCode::kUnavailable;  // A network file system, for a while.
  }
  return {code,
          absl::StrCat("could not ", action, " ", path.string(), ": ", std::generic_category().message(error), ".")};
}

std::string in_quotes(std::string_view text) {
  constexpr size_t kMaxShown = 200;
  const std::string shown(text.substr(0, kMaxShown));
  return absl::StrCat("\"", is_utf8(shown) ? absl::Utf8SafeCHexEscape(shown) : absl::CHexEscape(shown),
                      text.size() > kMaxShown ? "...\"" : "\"");
}

}  // namespace meshcomm::internal
