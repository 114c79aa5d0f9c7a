#pragma once

#include <atomic>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace meshcomm::internal {

// Keeps the first failure that it is given. Any thread may use it, and asking costs one load while all is well.
class FirstCause {
 public:
  // Whether `cause` is the first. If so, `announce` is called before any other thread can see it.
  bool offer(
      const absl::Status& cause, absl::FunctionRef<void()> announce = [] {}) {
    const std::scoped_lock lock(mutex_);
    if (cause.ok() || is_set()) return false;
    announce();
    cause_ = cause;
    is_set_.store(true, std::memory_order_release);
    return true;
  }

  bool is_set() const { return is_set_.load(std::memory_order_acquire); }
  absl::Status get() const { return is_set() ? cause_ : absl::OkStatus(); }

 private:
  std::mutex mutex_;
  absl::Status cause_;  // Written once, before is_set_.
  std::atomic<bool> is_set_ = false;
};

}  // namespace meshcomm::internal
