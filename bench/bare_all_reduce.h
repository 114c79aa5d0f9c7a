// An all-reduce between two ranks with nothing but its copies, the library's kernel and a spinning barrier. It checks
// and records nothing and has no deadline, so it shows what the library's protocol adds, and not how good
// its kernel is.
#pragma once

#include <fcntl.h>
#include <hwy/cache_control.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "meshcomm/backends/shm/shared_memory.h"
#include "meshcomm/core/prefetch.h"
#include "meshcomm/core/reduction.h"
#include "meshcomm/meshcomm.h"

namespace meshcomm::bench {

class BareAllReduce {
 public:
  // Past this, rewriting a buffer takes another time by itself than between calls, so that cannot be subtracted.
  static constexpr int64_t kLargestBytes = 8 << 20;

  enum class Way : uint8_t {
    mapped,  // Each rank reduces half of the two shared buffers.
    whole,   // Each copies all its data out, and reduces everything.
    halves,  // Each copies out the other's half, and gets it back reduced.
  };

  struct Call {
    std::byte* data;  // shared_buffer(), if the way is mapped.
    int64_t bytes;    // A whole number of elements in each half.
    DType dtype;
    ReduceOp op;
    Way way;
    internal::ReduceKernel* kernel = internal::reduce_kernel(dtype, op);
  };

  static absl::StatusOr<BareAllReduce> create(const World& world) {
    if (world.size() != 2 || world.local_size() != 2) {
      return absl::FailedPreconditionError("a bare all-reduce needs 2 ranks on one host.");
    }
    MESHCOMM_ASSIGN_OR_RETURN(const internal::FileDescriptor own, SharedMemory::create("bare", sizeof(Shared)));
    int32_t place[] = {getpid(), own.get(), sched_getcpu()};
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor view, Tensor::view(place, {3}, DType::int32, Device::cpu()));
    MESHCOMM_RETURN_IF_ERROR(world.group().broadcast(view, GroupRank(0)));
    cpu_set_t cores;
    sched_getaffinity(0, sizeof(cores), &cores);
    if (world.rank() != GlobalRank(0) && CPU_ISSET(place[2], &cores)) {
      return absl::FailedPreconditionError("a bare all-reduce spins, so its ranks need --bind-to-cores.");
    }
    const std::string path = absl::StrFormat("/proc/%d/fd/%d", place[0], place[1]);
    const internal::FileDescriptor first(open(path.c_str(), O_RDWR));
    if (!first.valid()) return absl::ErrnoToStatus(errno, path);
    MESHCOMM_ASSIGN_OR_RETURN(std::shared_ptr<SharedMemory> memory, SharedMemory::map(first));
    MESHCOMM_RETURN_IF_ERROR(world.group().barrier());  // Rank 0 keeps its descriptor open until here.
    return BareAllReduce(std::move(memory), world.rank().value());
  }

  std::byte* shared_buffer() const { return buffer_of(rank_); }

  // The ranks must meet between two calls that go different ways.
  void run(const Call& call) {
    const int64_t half = call.bytes / 2;
    if (call.way == Way::mapped) {
      meet();
      std::byte* const own = call.data + rank_ * half;
      std::byte* const theirs = buffer_of(1 - rank_) + rank_ * half;
      reduce(call, own, theirs, half, true);
      meet();
    } else if (call.way == Way::whole) {
      // A rank writes the buffer that it last read, as with the library's trays.
      const int filled = rank_ ^ static_cast<int>(meetings_ % 2);
      std::memcpy(buffer_of(filled), call.data, call.bytes);
      meet();
      reduce(call, call.data, buffer_of(1 - filled), call.bytes, false);
    } else {
      for (int64_t at = 0; at < half; at += kChunkBytes) {
        const int64_t bytes = std::min(kChunkBytes, half - at);
        std::byte* const lent = call.data + (1 - rank_) * half + at;
        std::memcpy(buffer_of(rank_), lent, bytes);
        meet();
        reduce(call, call.data + rank_ * half + at, buffer_of(1 - rank_), bytes, true);
        meet();
        std::memcpy(lent, buffer_of(rank_), bytes);
      }
    }
  }

 private:
  using SharedMemory = internal::shm::SharedMemory;
  static constexpr int64_t kPage = 4 << 10, kChunkBytes = 128 << 10;
  static constexpr int kFlags = 8;

  struct Shared {
    struct alignas(2 * internal::kLine) Flag {
      std::atomic<uint64_t> meeting;
    };
    Flag flags[kFlags][2];
    // The extra pages keep the two from crowding the same cache sets.
    alignas(kPage) std::byte buffers[2][kLargestBytes + 5 * kPage];
  };

  BareAllReduce(std::shared_ptr<SharedMemory> memory, int rank)
      : memory_(std::move(memory)), shared_(reinterpret_cast<Shared*>(memory_->data())), rank_(rank) {}

  std::byte* buffer_of(int rank) const { return shared_->buffers[rank]; }

  void meet() {
    const auto flags = shared_->flags[++meetings_ % kFlags];
    flags[rank_].meeting.store(meetings_, std::memory_order_release);
    while (flags[1 - rank_].meeting.load(std::memory_order_acquire) < meetings_) hwy::Pause();
  }

  static void reduce(const Call& call, std::byte* own, std::byte* theirs, int64_t bytes, bool into_both) {
    const std::byte* const inputs[] = {own, theirs};
    std::byte* const outputs[] = {own, theirs};
    internal::prefetch_start(theirs, bytes);
    call.kernel({inputs, {outputs, into_both ? 2U : 1U}, bytes / size_of(call.dtype), call.dtype, call.op});
  }

  std::shared_ptr<SharedMemory> memory_;
  Shared* shared_;
  int rank_;
  uint64_t meetings_ = 0;
};

}  // namespace meshcomm::bench
