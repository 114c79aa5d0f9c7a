// The backend between hosts, on ranks that MESHCOMM_HOST_ID sets apart.
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/backends/tiered/tiered_collectives.h"
#include "tests/collectives/op_model.h"
#include "tests/support/catch.h"
#include "tests/support/gate.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

namespace tiered = internal::tiered;

constexpr int64_t kLarge = 100'000;

// `hosts` has a letter for each rank.
Job spread_over(const std::string& hosts) {
  return {.size = static_cast<int>(hosts.size()),
          .before_joining = [hosts](int rank) { setenv("MESHCOMM_HOST_ID", hosts.substr(rank, 1).c_str(), 1); }};
}

Tensor bytes(int64_t count) { return VALUE(Tensor::from_vector(Bytes(count), {count})); }
int rank_of(const World& world) { return world.rank().value(); }
int64_t entries_in(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

ProcessGroup copy_of_world(const World& world) {
  const ProcessGroup everyone = world.group();
  return VALUE(world.new_group({everyone.members().begin(), everyone.members().end()}));
}

void require_all_ok_but(int victim, std::vector<Outcome> outcomes) {
  EXPECT_EQ(outcomes[victim].signal, SIGKILL);
  outcomes.erase(outcomes.begin() + victim);
  require_all_ok(outcomes);
}

TEST_CASE("every operation is right on uneven hosts, on both sides of each threshold") {
  on_ranks(spread_over(GENERATE("ab", "abb", "babca", "abcdefa")), [](const World& world) {
    uint64_t seed = 0;
    for (const int64_t threshold : {int64_t{1}, tiered::kEnclosedUpToBytes / 2, tiered::kEnclosedUpToBytes,
                                    tiered::kReduceWholeUpToBytes / world.size()}) {
      for (const int64_t rows : {threshold - 1, threshold, threshold + 1}) {
        for (const OpKind kind : kDataOps) {
          ++seed;
          check_trial(world, world.group(),
                      {.kind = kind, .rows = rows, .dtype = DType::uint8, .uneven = seed % 4 == 0, .seed = seed});
        }
      }
    }
  });
}

TEST_CASE("broadcasts and reductions are right when they take several rounds") {
  on_ranks(spread_over("abca"), [](const World& world) {
    const auto rows_for = [](int64_t bytes) { return bytes / 8 + 5; };
    Trial trial{.dtype = DType::int64, .memory = Memory::mixed};
    // The hosts form a tree for the first size, and a chain for the second.
    for (const int chunks : {1, 2}) {
      trial.rows = rows_for(chunks * tiered::kChunkBytes);
      trial.seed = chunks;
      check_trial(world, world.group(), trial);
    }
    for (const OpKind kind : {OpKind::all_reduce, OpKind::reduce, OpKind::reduce_scatter}) {
      trial.kind = kind;
      trial.in_place = true;
      trial.rows = rows_for(tiered::kScratchBytes / (kind == OpKind::reduce_scatter ? world.size() : 1));
      check_trial(world, world.group(), trial);
    }
  });
}

TEST_CASE("a reduction has the same bits however its ranks are spread") {
  const auto hash_of_sums = [](const std::string& hosts) {
    const std::vector<Outcome> outcomes = run_ranks(spread_over(hosts), [](const World& world) {
      std::mt19937 random(rank_of(world));
      for (const int64_t count : {int64_t{7}, kLarge}) {
        std::vector<float> values(count);
        for (float& value : values)
          value = std::ldexp(static_cast<float>(random()) - 2e9F, static_cast<int>(random() % 20));
        const Tensor tensor = tensor_of(world, values, {count});
        EXPECT_OK(world.group().all_reduce(tensor, ReduceOp::avg));
        const Bytes sums = bytes_of(tensor);
        std::printf("%zx ", std::hash<std::string>()({sums.begin(), sums.end()}));
      }
    });
    require_all_ok(outcomes);
    for (const Outcome& outcome : outcomes) EXPECT_EQ(outcome.output, outcomes[0].output);
    return outcomes[0].output;
  };
  const std::string on_one_host = hash_of_sums("aaaaa");
  for (const char* hosts : {"aabbb", "ababa", "abcde"}) EXPECT_EQ(hash_of_sums(hosts), on_one_host);
}

TEST_CASE("a reduction's scratch does not grow with the tensor") {
  on_ranks(spread_over("ab"), [](const World& world) {
    const auto peak_bytes = [] {
      rusage usage = {};
      getrusage(RUSAGE_SELF, &usage);
      return usage.ru_maxrss << 10;
    };
    const Tensor tensor = bytes(12 * tiered::kScratchBytes);
    const int64_t before = peak_bytes();
    EXPECT_OK(world.group().all_reduce(tensor));
    EXPECT(peak_bytes() - before < 3 * tiered::kScratchBytes);
  });
}

TEST_CASE("barriers and metadata start no thread, and link each rank to few others") {
  on_ranks(spread_over("abcdefghijklmnopqrstuvwx"), [](const World& world) {
    const int64_t threads = entries_in("/proc/self/task");
    const int64_t descriptors = entries_in("/proc/self/fd");
    for (int made = 0; made < 3; ++made) {
      const ProcessGroup group = copy_of_world(world);
      EXPECT_OK(group.barrier());
      EXPECT_EQ(VALUE(group.all_gather_bytes(absl::StrCat(rank_of(world)))).back(), "23");
    }
    EXPECT_EQ(entries_in("/proc/self/task"), threads);
    // Five doublings reach eight peers, and two ranks that dial at once keep two links.
    EXPECT(entries_in("/proc/self/fd") - descriptors <= 16);
  });
}

TEST_CASE("groups that moved tensors between hosts leave no descriptors or threads") {
  on_ranks(spread_over("ab"), [](const World& world) {
    const auto resources = [] { return entries_in("/proc/self/fd") + entries_in("/proc/self/task"); };
    EXPECT_OK(world.group().all_reduce(bytes(kLarge)));
    const int64_t before = resources();
    for (int made = 0; made < 20; ++made) EXPECT_OK(copy_of_world(world).all_reduce(bytes(kLarge)));
    EXPECT(resources() <= before + 4);
  });
}

TEST_CASE("a batch goes on between hosts while it waits within one, and the other way round") {
  on_ranks(spread_over("aab"), [](const World& world) {
    const ProcessGroup group = world.group();
    for (const auto& [first, last] : {std::pair(1, 2), std::pair(2, 1)}) {
      const Tensor token = tensor_of(world, rank_of(world) == 0 ? iota(kLarge) : Ints(kLarge), {kLarge});
      if (rank_of(world) == 0) {
        const Tensor returned = tensor_of(world, Ints(kLarge), {kLarge});
        EXPECT_OK(
            VALUE(group.start({op::Recv{returned, GlobalRank(last)}, op::Send{token, GlobalRank(first)}})).wait());
        EXPECT_EQ(values_of(returned), iota(kLarge));
      } else {
        EXPECT_OK(group.recv(token, GlobalRank(rank_of(world) == first ? 0 : first)));
        EXPECT_OK(group.send(token, GlobalRank(rank_of(world) == first ? last : 0)));
      }
    }
  });
}

TEST_CASE("a small send may wait for its recv while collectives go by") {
  on_ranks(spread_over("aab"), [](const World& world) {
    const ProcessGroup group = world.group();
    const Tensor message = tensor_of(world, {rank_of(world)}, {1});
    if (rank_of(world) > 0) EXPECT_OK(group.send(message, GlobalRank(0)));
    EXPECT_OK(group.barrier());
    EXPECT_OK(group.all_reduce(bytes(kLarge)));
    for (int from = 1; rank_of(world) == 0 && from < 3; ++from) {
      EXPECT_OK(group.recv(message, GlobalRank(from)));
      EXPECT_EQ(values_of(message), Ints{from});
    }
  });
}

TEST_CASE("a root cannot run far ahead of another host") {
  on_ranks(spread_over("ab"), [](const World& world) {
    const ProcessGroup group = copy_of_world(world);
    if (rank_of(world) == 0) {
      absl::Status status;
      int sent = 0;
      for (; status.ok() && sent < 1000; ++sent) {
        status = group.broadcast(bytes(8), GroupRank(0), {.timeout = absl::Milliseconds(200)});
      }
      EXPECT_ERROR(status, kDeadlineExceeded, "global rank 1 on ");
      EXPECT(sent > 1 && sent < 64);
    }
    EXPECT_OK(world.group().barrier());
    world.close().IgnoreError();  // It repeats the failure on rank 1.
  });
}

TEST_CASE("ranks that disagree are found when no message passes between them") {
  on_ranks(spread_over(GENERATE("ab", "aabb", "abab")), [](const World& world) {
    const int size = world.size();
    const ProcessGroup everyone_waits = copy_of_world(world);
    const ProcessGroup one_host_differs = copy_of_world(world);
    const GroupRank next((rank_of(world) + 1) % size);
    EXPECT_ERROR(everyone_waits.run(op::Scatter{{}, bytes(kLarge), next}), kFailedPrecondition, "ranks disagree");
    EXPECT_ERROR(rank_of(world) == size - 1 ? one_host_differs.broadcast(bytes(kLarge), GroupRank(0))
                                            : one_host_differs.all_gather(bytes(kLarge), bytes(size * kLarge)),
                 kFailedPrecondition, "broadcast(", "all_gather(");
  });
}

TEST_CASE("a rank that waits behind a relay names the one that is missing") {
  const Gate ready;
  on_ranks(spread_over("aabb"), [&](const World& world) {
    const ProcessGroup group = copy_of_world(world);
    ready.meet(world);
    if (rank_of(world) != 3) {
      const absl::Duration timeout = rank_of(world) == 1 ? absl::Milliseconds(500) : absl::Seconds(60);
      EXPECT_ERROR(group.barrier({.timeout = timeout}), kDeadlineExceeded, "waited 500ms for\n  global rank 3 on ");
    }
    EXPECT_OK(world.group().barrier());
    world.close().IgnoreError();  // It repeats the failure on rank 3.
  });
}

TEST_CASE("a death is found while the rank that would see it first is elsewhere") {
  const Gate ready;
  require_all_ok_but(3, run_ranks(spread_over("aabb"), [&](const World& world) {
                       ProcessGroup apart;
                       if (rank_of(world) % 2 == 0) apart = VALUE(world.new_group(global_ranks({0, 2})));
                       EXPECT_OK(world.group().barrier());
                       ready.meet(world);
                       if (rank_of(world) == 3) raise(SIGKILL);
                       if (rank_of(world) != 2)
                         EXPECT_ERROR(world.group().barrier(), kUnavailable, "global rank 3 on ");
                       if (rank_of(world) == 0) EXPECT_OK(apart.barrier());
                       if (rank_of(world) == 2) apart.barrier().IgnoreError();
                     }));
}

TEST_CASE("a rank that is killed in the middle of a transfer is named, and raises no SIGPIPE") {
  const int victim = GENERATE(0, 2);
  const int milliseconds = GENERATE(3, 15, 60);
  const Gate ready;
  const auto body = [&](const World& world) {
    const Tensor tensor = bytes(16 << 20);
    EXPECT_OK(world.group().barrier());
    ready.meet(world);
    std::jthread killer([&] {
      absl::SleepFor(absl::Milliseconds(milliseconds));
      if (rank_of(world) == victim) raise(SIGKILL);
    });
    absl::Status status;
    while (status.ok()) status = world.group().all_reduce(tensor);
    EXPECT_ERROR(status, kUnavailable, absl::StrCat("global rank ", victim, " on "));
  };
  require_all_ok_but(victim, run_ranks(spread_over("aab"), body));
}

TEST_CASE("a transfer that is abandoned leaves its memory alone, and other groups working") {
  const Gate ready;
  on_ranks(spread_over("ab"), [&](const World& world) {
    const ProcessGroup group = copy_of_world(world);
    EXPECT_OK(group.all_reduce(bytes(kLarge)));
    ready.meet(world);
    if (rank_of(world) == 0) {
      // Unmapped as soon as the call has failed.
      EXPECT_ERROR(group.send(bytes(40 << 20), GlobalRank(1), {.timeout = absl::Milliseconds(100)}), kDeadlineExceeded,
                   "global rank 1 on ");
    }
    EXPECT_OK(world.group().barrier());
    EXPECT_ERROR(group.recv(bytes(40 << 20), GlobalRank(1 - rank_of(world))), kDeadlineExceeded, "global rank 1 on ");
    check_trial(world, world.group(), {.kind = OpKind::all_gather, .rows = kLarge});
  });
}

TEST_CASE("a connection that breaks in the middle of a message is named before the deadline") {
  on_ranks(spread_over("ab"), [](const World& world) {
    // Reading the payload into memory that cannot be written fails, as it does after a reset.
    void* const memory = mmap(nullptr, kLarge, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(memory != MAP_FAILED);
    const Tensor tensor = VALUE(Tensor::view(memory, {kLarge}, DType::uint8, Device::cpu()));
    const ProcessGroup group = world.group();
    EXPECT_ERROR(rank_of(world) == 0 ? group.send(tensor, GlobalRank(1)) : group.recv(tensor, GlobalRank(0)),
                 kUnavailable, "cannot move data to or from global rank 0 on ");
  });
}

TEST_CASE("a rank that has no descriptor left for a connection says so") {
  on_ranks(spread_over("ab"), [](const World& world) {
    EXPECT_OK(world.group().barrier());
    const rlimit few = {3, 3};
    if (rank_of(world) == 1) EXPECT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
    EXPECT_ERROR(world.group().all_reduce(bytes(kLarge)), kResourceExhausted, "global rank 1 on ",
                 "Too many open files", "ulimit -n");
  });
}

}  // namespace
}  // namespace meshcomm::test
