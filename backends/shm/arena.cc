#include "meshcomm/backends/shm/arena.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "meshcomm/backends/shm/numa.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal::shm {

void ExtentSet::insert(Extent extent) {
  if (extent.bytes == 0) return;
  by_offset_.emplace(extent.offset, extent.bytes);
  by_size_.emplace(extent.bytes, extent.offset);
  total_ += extent.bytes;
}

void ExtentSet::erase(Extent extent) {
  by_offset_.erase(extent.offset);
  by_size_.erase({extent.bytes, extent.offset});
  total_ -= extent.bytes;
}

Extent ExtentSet::add(Extent extent) {
  if (const auto after = by_offset_.find(extent.offset + extent.bytes); after != by_offset_.end()) {
    extent.bytes += after->second;
    erase({after->first, after->second});
  }
  if (const auto next = by_offset_.lower_bound(extent.offset); next != by_offset_.begin()) {
    const Extent before{std::prev(next)->first, std::prev(next)->second};
    if (before.offset + before.bytes == extent.offset) {
      extent = {before.offset, before.bytes + extent.bytes};
      erase(before);
    }
  }
  insert(extent);
  return extent;
}

std::optional<int64_t> ExtentSet::take(int64_t bytes) {
  const auto fit = by_size_.lower_bound({bytes, 0});
  if (fit == by_size_.end()) return std::nullopt;
  const Extent found{fit->second, fit->first};
  erase(found);
  insert({found.offset + bytes, found.bytes - bytes});
  return found.offset;
}

Extent ExtentSet::take_largest(int64_t at_most) {
  const Extent found{by_size_.rbegin()->second, by_size_.rbegin()->first};
  const int64_t kept = std::max<int64_t>(found.bytes - at_most, 0);
  erase(found);
  insert({found.offset, kept});
  return {found.offset + kept, found.bytes - kept};
}

int64_t Arena::capacity_for(int local_ranks) {
  constexpr int64_t kAddressSpace = int64_t{1} << 44;
  return std::min(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), kAddressSpace / local_ranks);
}

Arena::Arena(std::shared_ptr<SharedMemory> memory) : memory_(std::move(memory)) {
  untouched_.add({0, memory_->bytes()});
  place_on_own_node(*memory_);
}

absl::StatusOr<std::shared_ptr<void>> Arena::allocate(int64_t bytes) {
  // Two lines, which processors fetch as a pair.
  const int64_t padded = round_up(std::max<int64_t>(bytes, 1), 128);
  std::unique_lock lock(mutex_);
  std::optional<int64_t> offset = cached_.take(padded);
  if (!offset) offset = untouched_.take(padded);
  if (!offset) {
    shrink_cache_to(0);
    offset = untouched_.take(padded);
  }
  if (!offset) {
    return absl::ResourceExhaustedError(absl::StrCat("could not allocate ", bytes, " bytes: this rank has ",
                                                     untouched_.total(), " of its ", memory_->bytes(),
                                                     " bytes of shared memory left."));
  }
  lock.unlock();
  const Extent block{*offset, padded};
  return std::shared_ptr<void>(memory_->data() + block.offset,
                               [arena = shared_from_this(), block](void*) { arena->release(block); });
}

void Arena::quarantine(const std::byte* data) {
  const std::scoped_lock lock(mutex_);
  if (const std::optional<int64_t> offset = offset_of(data)) quarantined_.insert(*offset);
}

void Arena::release(Extent block) {
  if (fork_.in_child()) return;
  const std::scoped_lock lock(mutex_);
  const auto suspect = quarantined_.lower_bound(block.offset);
  if (suspect != quarantined_.end() && *suspect < block.offset + block.bytes) {
    return memory_->discard(block.offset, block.bytes);
  }
  cached_.add(block);
  shrink_cache_to(kCacheBytes);
}

void Arena::shrink_cache_to(int64_t bytes) {
  // Up to a page on each side may have become whole by merging. 64 KiB covers every page size.
  constexpr int64_t kMargin = 64 << 10;
  while (cached_.total() > bytes) {
    const Extent evicted = cached_.take_largest(cached_.total() - bytes);
    const Extent merged = untouched_.add(evicted);
    const int64_t begin = std::max(merged.offset, evicted.offset - kMargin);
    const int64_t end = std::min(merged.offset + merged.bytes, evicted.offset + evicted.bytes + kMargin);
    memory_->discard(begin, end - begin);
  }
}

}  // namespace meshcomm::internal::shm
