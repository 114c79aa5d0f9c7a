// One thread plays every member here, so that each test knows what has been written when a member looks.
#include <deque>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/steps.h"
#include "tests/collectives/plain_monitor.h"
#include "tests/support/catch.h"
#include "tests/support/checks.h"

namespace meshcomm::internal::shm {
namespace {

constexpr uint64_t kFingerprint = uint64_t{1} << 32;

class Members {
 public:
  // One for each entry, which says whether its processor gains from spare lines and prefetched stamps.
  explicit Members(const std::vector<bool>& gains, bool crowded = false) {
    const absl::Cleanup restore = [traits = memory_traits] { memory_traits = traits; };
    const int size = static_cast<int>(gains.size());
    const auto segment = VALUE(SharedMemory::map(VALUE(create_segment(size))));
    for (int rank = 0; rank < size; ++rank) {
      memory_traits.gains_from_spare_lines = memory_traits.gains_from_prefetched_stamps = gains[rank];
      Endpoint& endpoint = endpoints_.emplace_back(
          Membership{GroupRank(rank), segment, nullptr, std::vector<std::shared_ptr<SharedMemory>>(size), crowded},
          monitor_);
      endpoint.begin_call(call_);
      steps_.emplace_back(endpoint);
    }
  }

  Steps& operator[](int rank) { return steps_[rank]; }

  // Every member begins a call of one step, in which member 0 writes `value`.
  uint64_t send(std::byte value) {
    uint64_t step = 0;
    for (Steps& steps : steps_) {
      steps.begin_call(kFingerprint);
      step = steps.reserve(1);
    }
    EXPECT_OK(steps_[0].claim(step));
    steps_[0].stamp(step, [value](std::byte* place) { *place = value; });
    return step;
  }

  const StampLine& receive(uint64_t step) {
    const StampLine* line = nullptr;
    EXPECT_OK(steps_[1].await(0, step, line));
    for (Steps& steps : steps_) steps.consume_below(step + 1);
    REQUIRE(line != nullptr);
    return *line;
  }

 private:
  PlainMonitor monitor_;
  CallContext call_{absl::Milliseconds(20)};
  std::deque<Endpoint> endpoints_;
  std::deque<Steps> steps_;
};

TEST_CASE("a pair uses spare stamps if both gain from them, and either may leave them out") {
  const bool writer_gains = GENERATE(false, true);
  const bool reader_gains = GENERATE(false, true);
  Members members({writer_gains, reader_gains});
  for (int call = 0; call < 3 * kSlots; ++call) {
    const uint64_t step = members.send(std::byte(call));
    const Slot& slot = members[0].own_slot(step);
    const StampLine& line = members.receive(step);
    CHECK(&line == (writer_gains && reader_gains ? &slot.spares[0] : &slot.head));
    CHECK(line.beside_stamp[0] == std::byte(call));
  }
}

TEST_CASE("a reader that came too early for some stamps finds the payload beside the next") {
  Members members({true, true});
  for (int missed = 0; missed <= kSpareStamps; ++missed) {
    const uint64_t step = members.send(std::byte{7});
    Slot& slot = members[0].own_slot(step);
    for (int spare = 0; spare < missed; ++spare) {
      slot.spares[spare].stamp -= kSlots;
      slot.spares[spare].beside_stamp[0] = std::byte{0};
    }
    const StampLine& line = members.receive(step);
    CHECK(&line == (missed < kSpareStamps ? &slot.spares[missed] : &slot.head));
    CHECK(line.beside_stamp[0] == std::byte{7});
  }
}

TEST_CASE("no spare stamp passes for that of another call") {
  Members members({true, true});
  const uint64_t step = members.send(std::byte{7});
  members[1].begin_call(kFingerprint + 1);
  CHECK(absl::IsDeadlineExceeded(members[1].await(0, step)));
}

TEST_CASE("more members than two, or than cores, write no spare stamps") {
  const bool crowded = GENERATE(false, true);
  Members members(std::vector(crowded ? 2 : 3, true), crowded);
  const uint64_t step = members.send(std::byte{7});
  for (const StampLine& spare : members[0].own_slot(step).spares) CHECK(spare.stamp == 0);
  CHECK(&members.receive(step) == &members[0].own_slot(step).head);
}

TEST_CASE("every slot and envelope has its turn, and no two steps in a row go the same way and distance") {
  const auto check_order = [](int (*place_for)(uint64_t), int places, int longest_stride) {
    std::set<int> used;
    for (int turn = 0; turn < places; ++turn) {
      used.insert(place_for(turn));
      CHECK(place_for(turn + places) == place_for(turn));
      for (int stride = 1; stride <= longest_stride; ++stride) {
        const int middle = place_for(turn + stride);
        CHECK(middle - place_for(turn) != place_for(turn + 2 * stride) - middle);
      }
    }
    CHECK(std::ssize(used) == places);
    CHECK(*used.rbegin() == places - 1);
  };
  check_order(slot_for, kSlots, 3);
  check_order(envelope_for, kEnvelopes, 1);
}

// A stop that came twice would be in the cache the second time, and make a far core seem near.
TEST_CASE("a trail comes to no stop twice, and is seldom the same as the last") {
  Distance distance;
  std::set<std::vector<uint32_t>> routes;
  for (int laid = 0; laid < 500; ++laid) {
    Trail trail{};
    distance.lay_trail(trail);
    std::vector<uint32_t> route = {0};
    for (int hop = 0; hop < Distance::kHops; ++hop) route.push_back(trail.stops[route.back()].next);
    REQUIRE(std::set(route.begin(), route.end()).size() == route.size());
    routes.insert(route);
  }
  CHECK(routes.size() >= 50);
}

}  // namespace
}  // namespace meshcomm::internal::shm
