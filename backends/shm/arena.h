#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "meshcomm/backends/shm/shared_memory.h"
#include "meshcomm/core/forks.h"

namespace meshcomm::internal::shm {

struct Extent {
  int64_t offset, bytes;
};

// Disjoint ranges, each merged with its neighbours.
class ExtentSet {
 public:
  Extent add(Extent extent);                   // Returns it with what it was merged with.
  std::optional<int64_t> take(int64_t bytes);  // From the front of the smallest range that is long enough.
  Extent take_largest(int64_t at_most);        // From the back of the largest range. The set is not empty.
  int64_t total() const { return total_; }

 private:
  void insert(Extent extent);
  void erase(Extent extent);

  std::map<int64_t, int64_t> by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t total_ = 0;
};

// One rank's memory for tensors, which its peers map, so that a large message is copied once. Blocks keep the arena
// alive. Any thread may use it.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  // Freed memory beyond this goes back to the system. Below it, reuse saves a page fault on every rank that maps it.
  static constexpr int64_t kCacheBytes = int64_t{256} << 20;

  // The size to give each of `local_ranks` arenas: the machine's memory, if the address space has room.
  static int64_t capacity_for(int local_ranks);

  explicit Arena(std::shared_ptr<SharedMemory> memory);

  absl::StatusOr<std::shared_ptr<void>> allocate(int64_t bytes);

  // Where `data` is for a peer, if it is in the arena.
  std::optional<int64_t> offset_of(const std::byte* data) const {
    const auto offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(memory_->data());
    return offset < static_cast<uintptr_t>(memory_->bytes()) ? std::optional<int64_t>(offset) : std::nullopt;
  }

  // After a failed call a peer may still write to what it was shown, so the block around `data` is never reused.
  void quarantine(const std::byte* data);

 private:
  void release(Extent block);
  void shrink_cache_to(int64_t bytes);

  const std::shared_ptr<SharedMemory> memory_;
  const ForkCheck fork_;
  std::mutex mutex_;
  ExtentSet cached_, untouched_;   // Guarded by mutex_. Free ranges with and without pages.
  std::set<int64_t> quarantined_;  // Guarded by mutex_.
};

}  // namespace meshcomm::internal::shm
