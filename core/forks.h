#pragma once

#include <pthread.h>

#include <atomic>

namespace meshcomm::internal {

// Tells whether the process that made it is still the one that holds it, with no system call. What a forked child
// inherits of a world is its parent's, and is not the child's to reuse or tear down.
class ForkCheck {
 public:
  bool in_child() const { return depth().load(std::memory_order_relaxed) != depth_at_birth_; }

 private:
  static std::atomic<int>& depth() {
    static std::atomic<int> forks = 0;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
    return forks;
  }

  const int depth_at_birth_ = depth();
};

}  // namespace meshcomm::internal
