#pragma once

#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#include "meshcomm/collectives/call_record.h"
#include "meshcomm/collectives/roster.h"

namespace meshcomm::internal {

// A group's last operations. One thread at a time notes them, with no lock, and any thread may read.
class FlightRecorder {
 public:
  void note(const CallRecord& record) {
    const uint64_t index = noted_.load(std::memory_order_relaxed);
    const auto store = [&](size_t word) {
      uint64_t value = 0;
      std::memcpy(&value, reinterpret_cast<const char*>(&record) + word * sizeof(value), sizeof(value));
      // Release, so that a reader who sees a new word also sees that its place has been given up.
      ring_[index % kRecords][word].store(value, std::memory_order_release);
    };
#pragma GCC unroll 16
    for (size_t word = 0; word < kWordsBeforeLabel; ++word) store(word);
    for (size_t word = kWordsBeforeLabel; record.label_bytes > 0 && word < kWords; ++word) store(word);
    noted_.store(index + 1, std::memory_order_release);
  }

  std::vector<CallRecord> records() const;  // Oldest first.

 private:
  static constexpr size_t kRecords = 64;
  static constexpr size_t kWords = sizeof(CallRecord) / sizeof(uint64_t);
  static constexpr size_t kWordsBeforeLabel = offsetof(CallRecord, label) / sizeof(uint64_t);

  std::atomic<uint64_t> noted_ = 0;
  std::atomic<uint64_t> ring_[kRecords][kWords] = {};
};

// all_reduce(float32[4,8], sum, label "bucket 3")
std::string describe(const CallRecord& record, const Roster& roster);

}  // namespace meshcomm::internal
