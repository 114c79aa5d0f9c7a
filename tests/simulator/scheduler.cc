#include "tests/simulator/scheduler.h"

#include <algorithm>
#include <csignal>
#include <deque>
#include <thread>

#include "tests/simulator/machine.h"

namespace meshcomm::simulator {
namespace {

using Time = std::chrono::steady_clock::time_point;
// No doorbell rings when a peer dies, so a waiter looks again this often.
constexpr std::chrono::milliseconds kLookAgain(50);

struct Queued {
  Clock after;
  Time due;
  bool is_kernel;
  Step step;
  std::shared_ptr<const void> keep;
  bool has_started = false;
};

struct Lane {
  int device;
  uint64_t submitted = 0;
  std::deque<Queued> queue = {};
  // The last operations submitted, back to the first that the host has not seen end.
  std::deque<std::shared_ptr<const Operation>> unobserved = {};
};

// Signals belong to the program's own threads.
void start_thread(std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(std::move(body)).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

struct Scheduler {
  Scheduler() {
    start_thread([this] {
      const std::scoped_lock lock(machine().mutex);
      while (true) {
        const uint32_t seen = machine().doorbell.rings();
        const Time next = advance();
        machine().doorbell.sleep(seen, std::max(next - std::chrono::steady_clock::now(), Time::duration::zero()));
      }
    });
  }

  bool may_start(const Lane& lane) const {
    const Queued& head = lane.queue.front();
    if (machine().streams_paused || !done.covers(head.after)) return false;
    return !(head.is_kernel && machine().options.one_kernel_at_a_time && running_kernels.contains(lane.device));
  }

  // Whether the first operation of the lane has ended.
  bool step_head(size_t index) {
    Lane& lane = lanes[index];
    Queued& head = lane.queue.front();
    if (!std::exchange(head.has_started, true) && head.is_kernel) running_kernels.insert(lane.device);
    if (!head.step()) return false;
    if (head.is_kernel) running_kernels.erase(running_kernels.find(lane.device));
    lane.queue.pop_front();
    done.raise(index, done[index] + 1);
    return true;
  }

  // Runs all that can run now. Gives the time at which more will be due.
  Time advance() {
    const Time now = std::chrono::steady_clock::now();
    Time next = now + std::chrono::hours(1);
    int ended = 0;
    for (int ended_before = -1; ended > ended_before;) {
      ended_before = ended;
      std::shuffle(busy.begin(), busy.end(), machine().random);
      for (const size_t index : busy) {
        const Queued& head = lanes[index].queue.front();
        if (!head.has_started && !may_start(lanes[index])) continue;
        if (!head.has_started && waiters == 0 && head.due > now) {
          next = std::min(next, head.due);
        } else if (step_head(index)) {
          ++ended;
        }
      }
      std::erase_if(busy, [&](size_t index) { return lanes[index].queue.empty(); });
    }
    if (ended > 0 && waiters > 0) machine().doorbell.ring();
    return next;
  }

  // An operation that conflicts with `access` and does not come before `clock`, if there is one.
  const Operation* find_race(const Access& access, const Clock& clock) const {
    for (const size_t index : unobserved_lanes) {
      const Lane& lane = lanes[index];
      const size_t unordered = std::min<size_t>(lane.submitted - clock[index], lane.unobserved.size());
      for (size_t at = lane.unobserved.size() - unordered; at < lane.unobserved.size(); ++at) {
        for (const Access& other : lane.unobserved[at]->accesses) {
          if (conflict(access, other)) return lane.unobserved[at].get();
        }
      }
    }
    return nullptr;
  }

  std::deque<Lane> lanes;
  std::vector<size_t> busy;
  std::set<size_t> unobserved_lanes;
  std::multiset<int> running_kernels;  // By device.
  std::map<int, Clock> last_nccl_launch;
  Clock done, host;
  int waiters = 0;
};

Scheduler& scheduler() {
  static auto& instance = *new Scheduler;
  return instance;
}

}  // namespace

void Clock::raise(size_t lane, uint64_t count) {
  if (lane >= counts_.size()) counts_.resize(lane + 1);
  counts_[lane] = std::max(counts_[lane], count);
}

void Clock::join(const Clock& other) {
  for (size_t lane = other.counts_.size(); lane-- > 0;) raise(lane, other.counts_[lane]);
}

bool Clock::covers(const Clock& other) const {
  for (size_t lane = 0; lane < other.counts_.size(); ++lane) {
    if ((*this)[lane] < other.counts_[lane]) return false;
  }
  return true;
}

size_t new_lane(int device) {
  scheduler().lanes.push_back({device});
  return scheduler().lanes.size() - 1;
}

void submit(size_t index, Clock& clock, const std::shared_ptr<const Operation>& operation, bool is_replay,
            std::shared_ptr<const void> keep) {
  Scheduler& self = scheduler();
  Lane& lane = self.lanes[index];
  clock.join(self.host);
  for (const auto& chain : operation->chains) clock.join(*chain);
  Step step = operation->prepare ? operation->prepare(is_replay) : [] { return true; };
  for (const Access& access : operation->accesses) {
    if (const Operation* const other = self.find_race(access, clock)) {
      violation(operation->name, access.is_write ? " writes" : " reads", " memory that ", other->name,
                " uses on another stream, with no dependency between them");
    }
  }

  const std::chrono::microseconds delay(machine().random_up_to(machine().options.max_delay_us));
  Queued queued{clock, std::chrono::steady_clock::now() + delay, operation->kind != Operation::Kind::transfer,
                std::move(step), std::move(keep)};
  clock.raise(index, ++lane.submitted);
  for (const auto& chain : operation->chains) *chain = clock;
  if (operation->kind == Operation::Kind::nccl_kernel) {
    Clock& last = self.last_nccl_launch[lane.device];
    if (machine().options.nccl_version >= 22600 && variable_is("NCCL_LAUNCH_ORDER_IMPLICIT", "1")) {
      queued.after.join(last);  // Not in `clock`: the real kernels may overlap, so this protects no memory.
    }
    if (!queued.after.covers(last)) ++machine().counters.unordered_launches;
    last = clock;
  }

  lane.unobserved.push_back(operation);
  self.unobserved_lanes.insert(index);
  lane.queue.push_back(std::move(queued));
  if (lane.queue.size() > 1) return;
  self.busy.push_back(index);
  machine().doorbell.ring();
}

void check_host_access(const Access& access, const std::string& user) {
  if (const Operation* const other = scheduler().find_race(access, scheduler().host)) {
    violation(user, " of memory that ", other->name, " may still be using");
  }
}

Clock everything_queued_on(int device) {
  Clock clock;
  for (const size_t index : scheduler().unobserved_lanes) {
    const Lane& lane = scheduler().lanes[index];
    if (lane.device == device) clock.raise(index, lane.submitted);
  }
  return clock;
}

bool is_done(const Clock& clock) { return scheduler().done.covers(clock); }

void observe(const Clock& clock) {
  Scheduler& self = scheduler();
  self.host.join(clock);
  std::erase_if(self.unobserved_lanes, [&](size_t index) {
    Lane& lane = self.lanes[index];
    while (lane.unobserved.size() > lane.submitted - self.host[index]) lane.unobserved.pop_front();
    return lane.unobserved.empty();
  });
}

void wait_until(const std::function<bool()>& condition) {
  Scheduler& self = scheduler();
  ++self.waiters;
  while (true) {
    const uint32_t seen = machine().doorbell.rings();
    self.advance();
    if (condition()) break;
    machine().doorbell.sleep(seen, kLookAgain);
  }
  --self.waiters;
}

void wait_for(const Clock& clock) {
  wait_until([copy = clock] { return is_done(copy); });
}

void call_back(std::function<void()> function) {
  start_thread([function = std::move(function)] {
    in_host_callback = true;
    function();
  });
}

}  // namespace meshcomm::simulator
