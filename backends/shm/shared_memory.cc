#include "meshcomm/backends/shm/shared_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <mutex>

#include "meshcomm/core/errors.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal::shm {

absl::StatusOr<FileDescriptor> SharedMemory::create(const char* purpose, int64_t bytes) {
  FileDescriptor descriptor(memfd_create(purpose, MFD_CLOEXEC));
  if (!descriptor.valid() || ftruncate(descriptor.get(), bytes) != 0) {
    return resource_error(absl::StrCat("make ", bytes, " bytes of shared memory"));
  }
  return descriptor;
}

absl::StatusOr<std::shared_ptr<SharedMemory>> SharedMemory::map(const FileDescriptor& descriptor) {
  static std::mutex mutex;
  static auto& by_inode = *new std::map<ino_t, std::weak_ptr<SharedMemory>>;

  struct stat file = {};
  if (fstat(descriptor.get(), &file) != 0) return resource_error("receive a peer's shared memory");
  const std::scoped_lock lock(mutex);
  std::erase_if(by_inode, [](const auto& entry) { return entry.second.expired(); });
  if (auto mapped = by_inode[file.st_ino].lock()) return mapped;

  void* const data =
      mmap(nullptr, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, descriptor.get(), 0);
  if (data == MAP_FAILED) {
    return resource_error(absl::StrCat("reserve ", file.st_size, " bytes of address space for shared memory"));
  }
  // Writing a core file would touch every page of a sparse mapping.
  madvise(data, file.st_size, MADV_DONTDUMP);
  auto mapped = std::make_shared<SharedMemory>(static_cast<std::byte*>(data), file.st_size);
  by_inode[file.st_ino] = mapped;
  return mapped;
}

SharedMemory::~SharedMemory() { munmap(data_, bytes_); }

void SharedMemory::discard(int64_t offset, int64_t bytes) const {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t begin = round_up(offset, page);
  const int64_t end = (offset + bytes) / page * page;
  if (begin < end) madvise(data_ + begin, end - begin, MADV_REMOVE);
}

}  // namespace meshcomm::internal::shm
