#include "meshcomm/checkpoint/partial_directory.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "meshcomm/checkpoint/manifest.h"
#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal {
namespace {

namespace fs = std::filesystem;

constexpr char kLockSuffix[] = ".lock";

FileDescriptor open_directory(const fs::path& path) {
  return FileDescriptor(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

absl::Status sync_directory(const FileDescriptor& directory, const fs::path& path) {
  // Some network file systems answer EINVAL: their directories need no syncing.
  if (directory.valid() && (fsync(directory.get()) == 0 || errno == EINVAL)) return absl::OkStatus();
  return file_error("sync", path, errno);
}

absl::Status make_durable_directories(const fs::path& path) {
  std::error_code ignored;  // mkdir gives the reason.
  if (fs::is_directory(path, ignored)) return absl::OkStatus();
  MESHCOMM_RETURN_IF_ERROR(make_durable_directories(path.parent_path()));
  if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) return file_error("create", path, errno);
  return sync_directory(open_directory(path.parent_path()), path.parent_path());
}

// A lock of this kind ends with its process, even if a forked child lives on, and other hosts see it through NFS.
struct flock whole_file_lock() {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET};
}

bool is_locked(const fs::path& path) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct flock lock = whole_file_lock();
  return file.valid() && fcntl(file.get(), F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool is_lock_name(const std::string& name) {
  const size_t digits = hex_checksum(0).size();
  return name.find_first_not_of("0123456789abcdef") == digits && name.substr(digits) == kLockSuffix;
}

// The lock goes last, since it is what marks the rest as ours to remove. A member that has not yet heard of a failure
// may still be adding its files, so it can take several passes.
absl::Status remove_files_and_directory(const fs::path& directory) {
  constexpr int kMostPasses = 100;
  for (int pass = 0; pass < kMostPasses; ++pass) {
    MESHCOMM_ASSIGN_OR_RETURN(const auto names, list_directory(directory));
    const bool only_locks = std::all_of(names.begin(), names.end(), is_lock_name);
    for (const std::string& name : names) {
      if (is_lock_name(name) && !only_locks) continue;
      if (unlink((directory / name).c_str()) != 0) return file_error("remove", directory / name, errno);
    }
    if (!only_locks) continue;
    if (rmdir(directory.c_str()) == 0) return absl::OkStatus();
    if (errno != ENOTEMPTY) return file_error("remove", directory, errno);
  }
  return file_error("remove", directory, ENOTEMPTY);
}

}  // namespace

absl::StatusOr<fs::path> resolve_target(const fs::path& directory) {
  if (directory.empty()) return absl::InvalidArgumentError("the directory's path is empty.");
  std::error_code error;
  fs::path target = fs::absolute(directory, error);
  if (!error) target = fs::weakly_canonical(target, error);
  if (error) return file_error("find", directory, error.value());
  if (!target.has_filename()) target = target.parent_path();
  if (target.extension() != kPartialSuffix) return target;
  return absl::InvalidArgumentError(absl::StrCat(target.string(), " ends in ", kPartialSuffix,
                                                 ", which marks what is unfinished. Choose another name."));
}

PartialDirectory::PartialDirectory(const fs::path& target, uint64_t nonce)
    : target_(target), path_(target.string() + kPartialSuffix), lock_name_(hex_checksum(nonce) + kLockSuffix) {}

PartialDirectory::~PartialDirectory() {
  const bool is_still_ours = is_owned_ && (!lock_.valid() || access((path_ / lock_name_).c_str(), F_OK) == 0);
  lock_ = {};
  if (is_still_ours) remove_files_and_directory(path_).IgnoreError();  // What is left, the next owner removes.
}

absl::StatusOr<std::unique_ptr<PartialDirectory>> PartialDirectory::claim(const fs::path& target, uint64_t nonce) {
  auto claimed = std::make_unique<PartialDirectory>(target, nonce);
  const fs::path& path = claimed->path_;
  MESHCOMM_RETURN_IF_ERROR(claimed->check_target_is_free());
  MESHCOMM_RETURN_IF_ERROR(make_durable_directories(target.parent_path()));
  MESHCOMM_RETURN_IF_ERROR(claimed->remove_abandoned());
  if (mkdir(path.c_str(), 0777) != 0) return file_error("create", path, errno);
  claimed->is_owned_ = true;
  claimed->directory_ = open_directory(path);
  if (!claimed->directory_.valid()) return file_error("open", path, errno);
  claimed->lock_ = FileDescriptor(
      openat(claimed->directory_.get(), claimed->lock_name_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!claimed->lock_.valid()) return file_error("create a file in", path, errno);
  // Where the file system has no locks, a second owner takes the name over, and the first fails.
  struct flock lock = whole_file_lock();
  fcntl(claimed->lock_.get(), F_SETLK, &lock);
  return claimed;
}

absl::StatusOr<std::unique_ptr<PartialDirectory>> PartialDirectory::join(const fs::path& target, uint64_t nonce) {
  auto joined = std::make_unique<PartialDirectory>(target, nonce);
  joined->directory_ = open_directory(joined->path_);
  if (joined->directory_.valid() && faccessat(joined->directory_.get(), joined->lock_name_.c_str(), F_OK, 0) == 0) {
    return joined;
  }
  return file_error("open", joined->path_, errno);
}

absl::Status PartialDirectory::check_target_is_free() const {
  struct stat target = {};
  struct stat parent = {};
  if (lstat(target_.c_str(), &target) != 0) return absl::OkStatus();
  std::error_code ignored;
  if (!S_ISDIR(target.st_mode) || !fs::is_empty(target_, ignored)) {
    return absl::AlreadyExistsError(absl::StrCat(target_.string(),
                                                 " exists and is not an empty directory. Nothing is "
                                                 "ever overwritten: choose a new name, or remove it."));
  }
  if (stat(target_.parent_path().c_str(), &parent) != 0 || parent.st_dev == target.st_dev) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(target_.string(), " is a mount point, which cannot be replaced. Name a directory inside it."));
}

absl::Status PartialDirectory::remove_abandoned() const {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(path_, ignored);
  if (!fs::exists(status)) return absl::OkStatus();
  absl::Status foreign = absl::AlreadyExistsError(
      absl::StrCat(path_.string(), " is in the way, and is not what an unfinished save leaves. Move or remove it."));
  if (!fs::is_directory(status)) return foreign;
  MESHCOMM_ASSIGN_OR_RETURN(const auto names, list_directory(path_));
  if (!names.empty() && std::none_of(names.begin(), names.end(), is_lock_name)) return foreign;
  for (const std::string& name : names) {
    if (fs::is_directory(path_ / name, ignored)) return foreign;
    if (!is_lock_name(name) || !is_locked(path_ / name)) continue;
    return absl::AlreadyExistsError(absl::StrCat("another process is now writing ", target_.string(), "."));
  }
  return remove_files_and_directory(path_);
}

absl::StatusOr<OutputFile> PartialDirectory::create(const std::string& name) const {
  FileDescriptor file(openat(directory_.get(), name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.valid()) return file_error("create", path_ / name, errno);
  return OutputFile(path_ / name, std::move(file));
}

absl::Status PartialDirectory::write(const std::string& name, std::string_view content) const {
  MESHCOMM_ASSIGN_OR_RETURN(OutputFile file, create(name));
  MESHCOMM_RETURN_IF_ERROR(file.append(content));
  return file.finish();
}

absl::Status PartialDirectory::publish() {
  MESHCOMM_RETURN_IF_ERROR(sync_directory(directory_, path_));
  if (access((path_ / lock_name_).c_str(), F_OK) != 0) {
    return absl::AbortedError(absl::StrCat(path_.string(), " was removed or replaced while it was being written."));
  }
  if (std::rename(path_.c_str(), target_.c_str()) != 0) return file_error("create", target_, errno);
  is_owned_ = false;
  // Only now, so that nobody can take the directory for abandoned. A crash may leave the file, which does no harm.
  lock_ = {};
  unlink((target_ / lock_name_).c_str());
  return sync_directory(open_directory(target_.parent_path()), target_.parent_path());
}

}  // namespace meshcomm::internal
