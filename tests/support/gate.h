// Ordering the steps of a test's processes and threads, without sleeps and without using what is under test.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "meshcomm/collectives/world.h"

namespace meshcomm::test {

// Polls, and fails if `condition` has not come true within a minute.
void eventually(const std::function<bool()>& condition);

// A `T` of zeros that the processes forked after this call share.
std::shared_ptr<void> map_shared(size_t bytes);
template <typename T>
std::shared_ptr<T> shared_with_forks() {
  return std::static_pointer_cast<T>(map_shared(sizeof(T)));
}

// Counts arrivals, in this process and in those forked after it is made.
class Gate {
 public:
  void arrive() const { ++*count_; }
  void await(int arrivals) const {
    eventually([&] { return *count_ >= arrivals; });
  }
  // Unlike a barrier, it returns only when every rank is out of its last call, which a fault can then no longer fail.
  void meet(const World& world) const {
    arrive();
    await(world.size());
  }

 private:
  std::shared_ptr<std::atomic<int>> count_ = shared_with_forks<std::atomic<int>>();
};

}  // namespace meshcomm::test
