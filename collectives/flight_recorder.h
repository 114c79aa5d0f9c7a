#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "meshcomm/collectives/call_record.h"
#include "meshcomm/collectives/roster.h"

namespace meshcomm::internal {

// A group's last operations. One thread at a time notes them, and any thread may read. A call of one operation that is
// not timed takes no lock.
class FlightRecorder {
 public:
  // In nanoseconds since 1970. All the operations of a batch have the same.
  struct Times {
    int64_t began = 0, ended = 0;  // `ended` is 0 until then.
    bool failed = false;
  };
  struct TimedRecord {
    CallRecord record;
    Times times;
  };

  // One that is timed remembers more, and must be given every call through begin() and end().
  explicit FlightRecorder(bool is_timed);

  void note(const CallRecord& record) {
    note(record, {record.shape, std::min<size_t>(record.dims, CallRecord::kDims)});
  }
  // For a record whose own shape was not filled in.
  void note(const CallRecord& record, Dims shape) {
    const uint64_t index = noted_.load(std::memory_order_relaxed);
    Entry& entry = ring_[index & mask_];
    // Release, so that a reader who sees a new word also sees that its place has been given up.
    const auto store = [&](size_t offset, uint64_t value) {
      entry.words[offset / sizeof(value)].store(value, std::memory_order_release);
    };
    store(offsetof(CallRecord, number), record.number);
    store(offsetof(CallRecord, fingerprint), record.fingerprint);
    store(offsetof(CallRecord, origin), reinterpret_cast<uintptr_t>(record.origin));
    store(offsetof(CallRecord, peer), word_of(static_cast<uint32_t>(record.peer), record.refusals));
    store(offsetof(CallRecord, kind), word_of(record.kind, record.dtype, record.reduce, record.dims, record.on_cuda,
                                              record.uneven, record.label_is_cut, record.label_bytes));
    for (size_t dim = 0; dim < CallRecord::kDims && dim < shape.size(); ++dim) {
      store(offsetof(CallRecord, shape) + dim * sizeof(int64_t), shape[dim]);
    }
    for (size_t at = 0; at < record.label_bytes; at += sizeof(uint64_t)) {
      uint64_t letters = 0;
      std::memcpy(&letters, record.label + at, sizeof(letters));
      store(offsetof(CallRecord, label) + at, letters);
    }
    noted_.store(index + 1, std::memory_order_release);
  }

  // Notes a batch, for which the ring grows if it must.
  void begin(absl::Span<const CallRecord> batch);
  void end(bool failed);
  // Makes one batch of the latest operations, which were noted one by one.
  void join_latest(size_t operations);
  void remember_at_least(size_t operations);

  uint64_t count() const { return noted_.load(std::memory_order_acquire); }  // Of all operations so far.
  std::vector<CallRecord> records() const;                                   // Oldest first.
  std::vector<CallRecord> latest_call() const;
  std::vector<TimedRecord> timed_records() const;  // Only if it is timed.

 private:
  static constexpr size_t kWords = sizeof(CallRecord) / sizeof(uint64_t);

  struct Entry {
    std::atomic<uint64_t> words[kWords];
  };

  // Adjacent fields as they would lie in memory, even if they are still in registers.
  template <class... Fields>
  static uint64_t word_of(Fields... fields) {
    static_assert((sizeof(Fields) + ...) == sizeof(uint64_t) && std::endian::native == std::endian::little);
    uint64_t word = 0;
    int shift = 0;
    ((word |= static_cast<uint64_t>(fields) << std::exchange(shift, shift + 8 * int{sizeof(Fields)})), ...);
    return word;
  }

  // These need the mutex. The first gives those from `first` up to `end` that are still there.
  std::vector<CallRecord> read(uint64_t first, uint64_t end) const;
  void grow(size_t operations);

  std::atomic<uint64_t> noted_ = 0;
  // Only the noting thread changes these two, under the mutex.
  std::vector<Entry> ring_;
  uint64_t mask_ = 0;
  const bool is_timed_;

  mutable std::mutex mutex_;  // Guards the fields below.
  uint64_t oldest_ = 0;       // Those before it were lost before the ring last grew.
  uint64_t batch_first_ = 0, batch_end_ = 0;
  std::vector<Times> times_;  // Beside ring_, if timed.
};

// all_reduce(float32[4,8], sum, label "bucket 3")
std::string describe(const CallRecord& record, const Roster& roster);
// all_reduce(float32[4], sum) on the world group (global ranks 0,1)
inline std::string describe_with_group(const CallRecord& record, const Roster& roster) {
  return describe(record, roster) + " on " + roster.describe();
}

}  // namespace meshcomm::internal
