#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace meshcomm::internal::shm {

// Whether a series of like calls is quicker copied once, straight to the peer's output, or twice.
//
// That depends on what the callers do in between. An output that its owner has just read can be slower to take from
// that core than two copies are, and one that has left its cache is not. So now and then a few calls go each way, and
// are timed. The two members mostly try each way together. If their counts differ, either can still ask for two
// copies, and one that sees no single copy stops asking.
class CopyTrial {
 public:
  static constexpr int kPeriod = 512, kFirstCall = 8;
  static constexpr int kCallsEachWay = 6;      // Two are timed under each root, if that alternates.
  static inline float weight_of_one_copy = 1;  // Only tests change it.

  struct Turn {
    bool copies_twice;
    bool is_timed = false;
  };

  Turn take_turn() {
    constexpr int kUntimedCalls = 2;  // They leave the lines where this way has them, under either root.
    const int place = static_cast<int>(calls_++ % kPeriod) - kFirstCall;
    if (place == 0) once_ = twice_ = INFINITY;
    if (place < 0 || place >= 2 * kCallsEachWay) return {prefers_twice()};
    return {place >= kCallsEachWay, place % kCallsEachWay >= kUntimedCalls};
  }

  // The way that the call took, which buffers outside the arenas may have settled.
  void note_time(bool copied_twice, float time_a_byte) {
    float& quickest = copied_twice ? twice_ : once_;
    quickest = std::min(quickest, time_a_byte);
  }

 private:
  bool prefers_twice() const { return std::isfinite(once_) && twice_ < weight_of_one_copy * once_; }

  uint32_t calls_ = 0;
  float once_ = INFINITY, twice_ = INFINITY;
};

}  // namespace meshcomm::internal::shm
