#pragma once

#include <pthread.h>

#include <atomic>

namespace meshcomm::internal {

// Tells whether the process that made it is still the one that holds it, with no system call. What a forked child
// inherits of a world is its parent's, and is not the child's to reuse or tear down.
class ForkCheck {
 public:
  ForkCheck() {
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++depth_; });
  }

  bool in_child() const { return depth_.load(std::memory_order_relaxed) != depth_at_birth_; }

 private:
  static inline std::atomic<int> depth_ = 0;

  const int depth_at_birth_ = depth_;
};

}  // namespace meshcomm::internal
