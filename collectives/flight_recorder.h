#pragma once

#include <atomic>
#include <cstring>
#include <mutex>
#include <string>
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
    const uint64_t index = noted_.load(std::memory_order_relaxed);
    Entry& entry = ring_[index & mask_];
    const auto store = [&](size_t word) {
      uint64_t value = 0;
      std::memcpy(&value, reinterpret_cast<const char*>(&record) + word * sizeof(value), sizeof(value));
      // Release, so that a reader who sees a new word also sees that its place has been given up.
      entry.words[word].store(value, std::memory_order_release);
    };
#pragma GCC unroll 16
    for (size_t word = 0; word < kWordsBeforeLabel; ++word) store(word);
    for (size_t word = kWordsBeforeLabel; record.label_bytes > 0 && word < kWords; ++word) store(word);
    noted_.store(index + 1, std::memory_order_release);
  }

  // Notes a batch, for which the ring grows if it must.
  void begin(absl::Span<const CallRecord> batch);
  void end(bool failed);
  void remember_at_least(size_t operations);

  uint64_t count() const { return noted_.load(std::memory_order_acquire); }  // Of all operations so far.
  std::vector<CallRecord> records() const;                                   // Oldest first.
  std::vector<CallRecord> latest_call() const;
  std::vector<TimedRecord> timed_records() const;  // Only if it is timed.

 private:
  static constexpr size_t kWords = sizeof(CallRecord) / sizeof(uint64_t);
  static constexpr size_t kWordsBeforeLabel = offsetof(CallRecord, label) / sizeof(uint64_t);
  struct Entry {
    std::atomic<uint64_t> words[kWords];
  };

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
