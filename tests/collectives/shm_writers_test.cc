// A cache line that every member writes would slow a collective more with each core. Two cores cannot time that, so
// here the members take turns, and what changes in shared memory during a turn was written by that member.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <set>

#include "meshcomm/backends/shm/segment.h"
#include "meshcomm/backends/shm/tuning.h"
#include "tests/collectives/op_model.h"
#include "tests/collectives/plain_monitor.h"
#include "tests/collectives/shm_members.h"
#include "tests/support/catch.h"

namespace meshcomm::internal::shm {
namespace {

// One member runs at a time, until it would sleep.
class Turns final : public PlainMonitor {
 public:
  explicit Turns(const ThreadMembers& members) : ports_(reinterpret_cast<Port*>(members.segment->data())) {
    watched_.emplace_back(*members.segment);
    for (const auto& arena : members.arenas) watched_.emplace_back(*arena);
  }

  void take(int rank) {
    std::unique_lock lock(mutex_);
    queue_.push_back(rank);
    changed_.wait(lock, [&] { return queue_.front() == rank; });
  }

  // Returns whose turn it was.
  int give_up() {
    const std::scoped_lock lock(mutex_);
    const int rank = queue_.front();
    // So it does not sleep in its next turn, and nobody writes there to wake it.
    ports_[rank].asleep_for = 0;
    for (Watched& memory : watched_) note_changes(memory, rank);
    queue_.pop_front();
    changed_.notify_all();
    return rank;
  }

  void note_wait(const Wait&) override { take(give_up()); }

  const std::map<const std::byte*, std::set<int>>& writers() const { return writers_; }

 private:
  struct Watched {
    explicit Watched(const SharedMemory& memory) : now(memory.data()), before(now, now + memory.bytes()) {}
    const std::byte* now;
    std::vector<std::byte> before;
  };

  void note_changes(Watched& memory, int rank) {
    constexpr int64_t kStretch = 64 * kLine;  // Nearly all are unchanged, and longer comparisons are quicker.
    const auto differs = [&](int64_t at, int64_t bytes) {
      return std::memcmp(memory.now + at, &memory.before[at], bytes) != 0;
    };
    for (int64_t start = 0; start < std::ssize(memory.before); start += kStretch) {
      const int64_t bytes = std::min(kStretch, std::ssize(memory.before) - start);
      if (!differs(start, bytes)) continue;
      for (int64_t at = start; at < start + bytes; at += kLine) {
        if (differs(at, kLine)) writers_[memory.now + at].insert(rank);
      }
      std::memcpy(&memory.before[start], memory.now + start, bytes);
    }
  }

  Port* const ports_;
  std::vector<Watched> watched_;
  std::map<const std::byte*, std::set<int>> writers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<int> queue_;  // It is the first one's turn.
};

// Two members write a tray, and the line where their pieces of a target meet.
TEST_CASE("in a whole collective of even pieces, no cache line has more than two writers") {
  constexpr int kMembers = 5;
  const int64_t piece = GENERATE(3, kInlineUpToBytes + 1, kMappedFromBytes + 1, kSlotBytes / 2 + 1);
  const bool in_arenas = GENERATE(false, true);
  const int64_t half = (kMembers * piece / kLine + 1) * kLine;
  std::vector<OpKind> kinds(std::begin(test::kDataOps), std::end(test::kDataOps));
  std::replace(kinds.begin(), kinds.end(), OpKind::send, OpKind::barrier);

  const ThreadMembers members(kMembers, 2 * half);
  for (const OpKind kind : kinds) {
    std::vector<std::vector<std::byte>> plain(kMembers, std::vector<std::byte>(2 * half));
    const auto buffer_of = [&](int rank) { return in_arenas ? members.arenas[rank]->data() : plain[rank].data(); };
    // A write shows only if it changes something.
    std::minstd_rand random(1 + static_cast<int>(kind));
    for (int rank = 0; rank < kMembers; ++rank) {
      std::generate_n(buffer_of(rank), 2 * half, [&] { return static_cast<std::byte>(random()); });
    }
    std::memset(members.segment->data(), 0, members.segment->bytes());

    Turns turns(members);
    members.run(turns, true, [&](int rank, std::byte*, auto run) {
      std::byte* const in = buffer_of(rank);
      turns.take(rank);
      run({.kind = kind, .in = in, .out = kind == OpKind::broadcast ? in : in + half, .count = piece});
      turns.give_up();
    });

    size_t most_writers = 0;
    std::set<int> all_writers;
    for (const auto& [line, writers] : turns.writers()) {
      most_writers = std::max(most_writers, writers.size());
      all_writers.insert(writers.begin(), writers.end());
    }
    INFO(name_of(kind) << " of " << piece << (in_arenas ? " in arenas" : ""));
    CHECK(all_writers.size() == kMembers);
    CHECK(most_writers <= 2);
  }
}

}  // namespace
}  // namespace meshcomm::internal::shm
