// Runs queued work, and refuses work whose result would depend on the order in which it runs.
//
// A lane is a first-in first-out queue of operations, numbered from 1. A clock says, for each lane, how many of its
// operations come before some point. Each operation gets a clock when it is queued and may start once that much is
// done; beyond that the order is the seed's. The host has a clock too, which moves only when the host learns that work
// has ended. Two operations race if they conflict in memory and the later one's clock does not cover the earlier. That
// is decided when the later is queued, so a missing wait is found on every run, whatever the timing.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tests/simulator/memory.h"

namespace meshcomm::simulator {

class Clock {
 public:
  uint64_t operator[](size_t lane) const { return lane < counts_.size() ? counts_[lane] : 0; }
  void raise(size_t lane, uint64_t count);
  void join(const Clock& other);
  bool covers(const Clock& other) const;

 private:
  std::vector<uint64_t> counts_;
};

// Does what can be done without waiting, and says whether that was all. It is called again at each doorbell.
using Step = std::function<bool()>;

struct Operation {
  enum class Kind { transfer, kernel, nccl_kernel };

  std::string name;
  Kind kind = Kind::transfer;
  std::vector<Access> accesses = {};
  // Called each time that the operation is queued, which a graph does many times.
  std::function<Step(bool is_replay)> prepare = {};
  // The operation also comes after each of these, and then becomes it.
  std::vector<std::shared_ptr<Clock>> chains = {};
};

size_t new_lane(int device);

// Queues `operation` on lane `index` after `clock`, and moves `clock` past it. `keep` is held until it has run.
void submit(size_t index, Clock& clock, const std::shared_ptr<const Operation>& operation, bool is_replay = false,
            std::shared_ptr<const void> keep = {});

// A violation if work that the host has not seen end conflicts with `access`.
void check_host_access(const Access& access, const std::string& user);

Clock everything_queued_on(int device);
bool is_done(const Clock& clock);
// Tells the host that all this is done.
void observe(const Clock& clock);

// Sleeps, without the machine's lock, until `condition` holds. Meanwhile no work is delayed.
void wait_until(const std::function<bool()>& condition);
void wait_for(const Clock& clock);

// Calls `function` on a thread of its own, on which CUDA calls are refused.
void call_back(std::function<void()> function);

}  // namespace meshcomm::simulator
