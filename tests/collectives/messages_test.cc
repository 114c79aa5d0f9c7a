// Sends and recvs through shared memory, in long series.
#include <cmath>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/shm_communicator.h"
#include "meshcomm/core/memory_traits.h"
#include "tests/collectives/op_model.h"
#include "tests/collectives/plain_monitor.h"
#include "tests/collectives/shm_members.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

namespace shm = internal::shm;
using Bytes = std::vector<uint8_t>;

Bytes content(int sender, int message, int64_t bytes) {
  Bytes values(bytes);
  for (int64_t at = 0; at < bytes; ++at) values[at] = static_cast<uint8_t>(at % 251 + 7 * message + 101 * sender);
  return values;
}

Tensor holding(const World& world, const Bytes& values, bool in_arena = false) {
  Tensor plain = VALUE(Tensor::from_vector(values, {std::ssize(values)}));
  if (!in_arena) return plain;
  Tensor shared = VALUE(world.empty(plain.shape(), DType::uint8));
  EXPECT_OK(shared.copy_from(plain));
  return shared;
}

int64_t near_a_threshold(std::mt19937& random) {
  constexpr int64_t kThresholds[] = {1,
                                     shm::kBesideNumberBytes,
                                     shm::kStreamedFarFromBytes,
                                     shm::kEnclosedUpToBytes,
                                     3 * shm::kSmallestChunkBytes,
                                     shm::kParcelledArenasUpToBytes,
                                     shm::kParcelBytes};
  const int64_t threshold = kThresholds[random() % std::size(kThresholds)];
  return threshold + static_cast<int64_t>(random() % 3) - 1;
}

void exchange_at_random(const World& world) {
  const ProcessGroup group = world.group();
  const int rank = world.rank().value();
  const GroupRank peer(1 - rank);
  std::mt19937 shared(3), own(rank);
  for (int message = 0; message < 2500;) {
    // A run of messages one way, or of exchanges.
    const int sender = static_cast<int>(shared() % 3);
    for (auto run = 1 + shared() % (2 * shm::kEnvelopes); run > 0; --run, ++message) {
      const int64_t lengths[] = {near_a_threshold(shared), near_a_threshold(shared)};
      const Tensor in = holding(world, content(rank, message, lengths[rank]), own() % 2 == 0);
      const Tensor out = holding(world, Bytes(lengths[1 - rank]), own() % 2 == 0);
      if (sender == 2) {
        Op both[] = {op::Send{in, peer}, op::Recv{out, peer}};
        if (own() % 2 == 0) std::swap(both[0], both[1]);
        EXPECT_OK(VALUE(group.start(both)).wait());
      } else {
        EXPECT_OK(sender == rank ? group.send(in, peer) : group.recv(out, peer));
      }
      if (sender != rank) EXPECT(VALUE(out.to_vector<uint8_t>()) == content(1 - rank, message, out.numel()));
    }
  }
}

TEST_CASE("messages of every form follow each other both ways, near or far", "[cpu][one host]") {
  // Not in before_joining, so that the ranks can be threads under ThreadSanitizer.
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_spare_lines = true;
  internal::memory_traits.gains_from_dirtied_lines = GENERATE(false, true);
  internal::memory_traits.far_nanoseconds = GENERATE(false, true) ? -1 : INFINITY;
  on_ranks(2, exchange_at_random);
}

TEST_CASE("messages arrive when one rank or neither uses spare lines", "[cpu][one host]") {
  Job job{2};
  const int gaining_ranks = GENERATE(0, 1);
  job.before_joining = [=](int rank) {
    internal::memory_traits.gains_from_spare_lines = rank < gaining_ranks;
    internal::memory_traits.gains_from_parcelled_arenas = rank == gaining_ranks;
  };
  on_ranks(job, exchange_at_random);
}

// How far start() gets by itself depends on who is late, and the rest goes to the queue.
TEST_CASE("random batches of messages arrive in order, whether or not the last batch has ended", "[cpu][one host]") {
  on_ranks(GENERATE(2, 3), [](const World& world) {
    const int rank = world.rank().value(), size = world.size();
    std::mt19937 shared(5), own(rank);
    std::vector<std::pair<Tensor, Bytes>> expected;
    std::vector<Work> works;
    constexpr int kBatches = 600;
    for (int batch = 0, message = 0; batch < kBatches; ++batch) {
      std::vector<Op> sends, recvs;
      const bool is_ring = shared() % 2 == 0;
      const int messages = is_ring ? size : 1 + static_cast<int>(shared() % 12);
      for (int index = 0; index < messages; ++index, ++message) {
        const int from = is_ring ? index : static_cast<int>(shared() % size);
        const int to = (from + 1 + (is_ring ? 0 : static_cast<int>(shared() % (size - 1)))) % size;
        const int64_t bytes = near_a_threshold(shared);
        const std::string label = shared() % 4 == 0 ? std::to_string(message) : "";
        if (from == rank) {
          sends.emplace_back(
              op::Send{holding(world, content(from, message, bytes), own() % 2 == 0), GroupRank(to), label});
        } else if (to == rank) {
          expected.emplace_back(holding(world, Bytes(bytes), own() % 2 == 0), content(from, message, bytes));
          recvs.emplace_back(op::Recv{expected.back().first, GroupRank(from), label});
        }
      }
      sends.insert(own() % 2 == 0 ? sends.begin() : sends.end(), recvs.begin(), recvs.end());
      // So that the ranks start together, when nothing else is queued.
      if (shared() % 2 == 0) EXPECT_OK(world.group().barrier());
      works.push_back(VALUE(world.group().start(sends)));
      if (own() % 4 == 0 && batch + 1 < kBatches) continue;
      for (const Work& work : std::exchange(works, {})) EXPECT_OK(work.wait());
      for (const auto& [tensor, values] : std::exchange(expected, {}))
        EXPECT(VALUE(tensor.to_vector<uint8_t>()) == values);
    }
  });
}

// With nothing to work out in between, the two are in step, and an envelope is found on any of its lines.
TEST_CASE("a value goes back and forth, as one rank or the other falls behind", "[cpu][one host]") {
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_spare_lines = true;
  on_ranks(2, [](const World& world) {
    const ProcessGroup group = world.group();
    const int rank = world.rank().value();
    std::minstd_rand random(1 + rank);
    for (const int64_t count : {5, 6, 128}) {
      const Tensor tensor = VALUE(Tensor::empty({count}, DType::int64));
      auto* const values = static_cast<int64_t*>(tensor.data());
      int64_t wrong = 0;
      for (int64_t call = 0; call < 20'000; ++call) {
        for (auto lag = random() % 128; lag > 0; --lag) asm volatile("");
        const bool sends = call % 2 == rank;
        if (sends) std::fill_n(values, count, call);
        EXPECT_OK(sends ? group.send(tensor, GroupRank(1 - rank)) : group.recv(tensor, GroupRank(1 - rank)));
        wrong += count - std::count(values, values + count, call);
      }
      EXPECT_EQ(wrong, 0);
    }
  });
}

TEST_CASE("a ring of messages is right with an answer and without, in any memory and layout", "[cpu][one host]") {
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_dirtied_lines = GENERATE(false, true);
  on_ranks(GENERATE(2, 5), [](const World& world) {
    uint64_t seed = 0;
    for (const int64_t bytes :
         {2 * shm::kEnclosedUpToBytes, shm::kUnansweredUpToBytes, 2 * shm::kUnansweredUpToBytes}) {
      for (const Memory memory : {Memory::plain, Memory::world, Memory::mixed}) {
        for (const Strides strides : {Strides::row_major, Strides::narrowed, Strides::mixed}) {
          check_trial(world, world.group(),
                      {.kind = OpKind::send,
                       .rows = bytes / 2048,
                       .columns = 512,
                       .memory = memory,
                       .strides = strides,
                       .seed = ++seed});
        }
      }
    }
  });
}

TEST_CASE("a late receiver does not hold up a batch's send to a ready one", "[cpu][one host]") {
  on_ranks(3, [](const World& world) {
    const ProcessGroup group = world.group();
    const int rank = world.rank().value();
    const int64_t bytes = 3 * shm::kEnclosedUpToBytes;
    const Tensor out = holding(world, Bytes(bytes)), token = holding(world, Bytes(1));
    for (int round = 0; round < 6; ++round) {
      if (rank == 0) {
        const auto to = [&](int peer) {
          return op::Send{holding(world, content(peer, round, bytes)), GroupRank(peer)};
        };
        EXPECT_OK(VALUE(group.start({to(1), to(2)})).wait());
        continue;
      }
      if (rank == 1) EXPECT_OK(group.recv(token, GroupRank(2)));
      EXPECT_OK(group.recv(out, GroupRank(0)));
      if (rank == 2) EXPECT_OK(group.send(token, GroupRank(1)));
      EXPECT(VALUE(out.to_vector<uint8_t>()) == content(rank, round, bytes));
    }
  });
}

TEST_CASE("a recv fails if its sender gave up and may have reused the buffer", "[cpu][one host]") {
  constexpr int64_t kBytes = 64 << 10;
  const shm::ThreadMembers members(2, kBytes);
  const auto& arenas = members.arenas;
  internal::PlainMonitor monitor;
  const bool crowded = GENERATE(false, true);
  const auto member = [&](int rank) { return members.member(rank, monitor, crowded); };
  const internal::FlatOp send{.kind = OpKind::send, .peer = GroupRank(1), .in = arenas[0]->data(), .count = kBytes};
  const internal::FlatOp recv{.kind = OpKind::recv, .peer = GroupRank(0), .out = arenas[1]->data(), .count = kBytes};
  CHECK(absl::IsDeadlineExceeded(member(0)->run({&send, 1}, {absl::Milliseconds(5)})));
  CHECK(absl::IsUnavailable(member(1)->run({&recv, 1}, {absl::Seconds(60)})));
}

TEST_CASE("four sends of 8 KiB to each peer return before any recv is made", "[cpu]") {
  on_ranks(3, [](const World& world) {
    const int rank = world.rank().value();
    const Tensor out = holding(world, Bytes(8 << 10));
    for (const bool sends : {true, false}) {
      for (const int peer : {(rank + 1) % 3, (rank + 2) % 3}) {
        for (int message = 0; message < 4; ++message) {
          if (sends) {
            EXPECT_OK(world.group().send(holding(world, content(rank, message + peer, 8 << 10)), GroupRank(peer)));
          } else {
            EXPECT_OK(world.group().recv(out, GroupRank(peer)));
            EXPECT(VALUE(out.to_vector<uint8_t>()) == content(peer, message + rank, 8 << 10));
          }
        }
      }
    }
  });
}

TEST_CASE("a fifth send, or a longer one, waits for its recv", "[cpu][one host]") {
  const bool is_longer = GENERATE(false, true);
  on_ranks(2, [&](const World& world) {
    const ProcessGroup pair = VALUE(world.new_group(global_ranks({0, 1})));
    if (world.rank() == GlobalRank(0)) {
      const Tensor tensor = holding(world, Bytes((8 << 10) + (is_longer ? 1 : 0)));
      for (int message = 0; message < 4 && !is_longer; ++message) EXPECT_OK(pair.send(tensor, GroupRank(1)));
      EXPECT_ERROR(pair.send(tensor, GroupRank(1), {.timeout = absl::Milliseconds(50)}), kDeadlineExceeded, "send(");
    }
    EXPECT_OK(world.group().barrier());
    if (world.rank() == GlobalRank(1)) EXPECT_ERROR(pair.barrier(), kDeadlineExceeded, "send(");
  });
}

TEST_CASE("a longer send in an exchange waits for its recv too, though the other message has come", "[cpu][one host]") {
  on_ranks(2, [](const World& world) {
    const ProcessGroup pair = VALUE(world.new_group(global_ranks({0, 1})));
    const Tensor token = holding(world, Bytes(1));
    if (world.rank() == GlobalRank(1)) EXPECT_OK(pair.send(token, GroupRank(0)));
    EXPECT_OK(world.group().barrier());
    if (world.rank() == GlobalRank(0)) {
      const Op both[] = {op::Recv{token, GroupRank(1)}, op::Send{holding(world, Bytes((8 << 10) + 1)), GroupRank(1)}};
      EXPECT_ERROR(VALUE(pair.start(both, {.timeout = absl::Milliseconds(50)})).wait(), kDeadlineExceeded,
                   "send(uint8[8193]");
    }
    EXPECT_OK(world.group().barrier());
    if (world.rank() == GlobalRank(1)) EXPECT_ERROR(pair.barrier(), kDeadlineExceeded, "send(");
  });
}

TEST_CASE("an exchange with a recv of the wrong length starts, and then fails on both sides", "[cpu][one host]") {
  const int64_t bytes = GENERATE(8, 16 << 10);
  on_ranks(2, [&](const World& world) {
    const int rank = world.rank().value();
    const Op both[] = {op::Send{holding(world, Bytes(bytes)), GroupRank(1 - rank)},
                       op::Recv{holding(world, Bytes(bytes + rank)), GroupRank(1 - rank)}};
    EXPECT_OK(world.group().barrier());
    absl::Status status = VALUE(world.group().start(both)).wait();
    if (rank == 0 && bytes <= shm::kEnclosedUpToBytes) status.Update(world.close());
    EXPECT_ERROR(status, kFailedPrecondition, "message 1", "send(uint8[" + std::to_string(bytes),
                 "recv(uint8[" + std::to_string(bytes + 1));
  });
}

TEST_CASE("started work goes on while its rank blocks elsewhere, after many that were waited for at once", "[cpu]") {
  on_ranks(2, [](const World& world) {
    const ProcessGroup pair = VALUE(world.new_group(global_ranks({0, 1})));
    const int rank = world.rank().value();
    const Tensor in = holding(world, content(rank, 0, 8)), out = holding(world, Bytes(8));
    const Op both[] = {op::Send{in, GroupRank(1 - rank)}, op::Recv{out, GroupRank(1 - rank)}};
    for (int call = 0; call < 200; ++call) EXPECT_OK(VALUE(pair.start(both)).wait());
    const Work work = VALUE(pair.start(both));
    if (rank == 1) EXPECT_OK(work.wait());
    EXPECT_OK(world.group().barrier());
    EXPECT_OK(work.wait());
    EXPECT(VALUE(out.to_vector<uint8_t>()) == content(1 - rank, 0, 8));
  });
}

}  // namespace
}  // namespace meshcomm::test
