// Results on each of the shared-memory backend's paths, and where one gives way to another.
#include <algorithm>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/backends/shm/copy_trial.h"
#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/tuning.h"
#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/reduction.h"
#include "tests/collectives/op_model.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

namespace shm = internal::shm;

// For dtypes that check_trial() lacks. The kernel has tests of its own, so here it is the model.
void check_all_reduce(const World& world, DType dtype, ReduceOp op, int64_t count, uint64_t seed) {
  std::vector<Bytes> inputs(world.size());
  std::vector<const std::byte*> places(world.size());
  for (int rank = 0; rank < world.size(); ++rank) {
    inputs[rank] = random_bytes(count * size_of(dtype), seed * world.size() + rank);
    for (uint8_t& byte : inputs[rank]) byte &= 0xbf;  // Finite in every dtype.
    places[rank] = reinterpret_cast<const std::byte*>(inputs[rank].data());
  }
  Bytes expected(inputs[0].size());
  auto* const result = reinterpret_cast<std::byte*>(expected.data());
  internal::reduce_on_cpu({places, {&result, 1}, count, dtype, op});

  const auto start = static_cast<int64_t>((seed + world.rank().value()) % 3);
  const Tensor tensor = VALUE(VALUE(Tensor::empty({start + count}, dtype)).narrow(0, start, count));
  set_bytes(tensor, inputs[world.rank().value()]);
  EXPECT_OK(world.group().all_reduce(tensor, op));
  EXPECT_EQ(bytes_of(tensor), expected);
}

TEST_CASE("every operation is right on both sides of each path's threshold", "[cpu]") {
  const int ranks = GENERATE(1, 2, 3, 4, 5, 6, 7, 8);
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  if (ranks == 2) internal::memory_traits.gains_from_dirtied_lines = GENERATE(false, true);
  if (ranks <= 3) {
    internal::memory_traits.gains_from_short_loops = internal::memory_traits.gains_from_looped_trays =
        GENERATE(false, true);
  }
  on_ranks(ranks, [](const World& world) {
    const int64_t beside_stamp = shm::kBesideStampBytes;
    uint64_t seed = 0;
    for (const int64_t threshold :
         {beside_stamp, beside_stamp / std::max(world.size() - 1, 1), shm::kBesideNumberBytes, shm::kEnclosedUpToBytes,
          shm::kInlineUpToBytes, shm::kSmallestChunkBytes, shm::kMappedFromBytes, shm::fetched_twice_below_bytes(),
          shm::kOnePhaseUpToBytes / world.size()}) {
      for (const int64_t bytes : {threshold - 1, threshold, threshold + 1}) {
        for (const OpKind kind : kDataOps) {
          for (const Memory memory : {Memory::plain, Memory::world}) {
            check_trial(world, world.group(),
                        {.kind = kind, .rows = bytes, .dtype = DType::uint8, .memory = memory, .seed = ++seed});
          }
        }
      }
    }
  });
}

TEST_CASE("a pair's calls of every short length are right, whichever of the two use spare stamps", "[cpu][one host]") {
  Job job{2};
  const int gaining_ranks = GENERATE(0, 1, 2);
  job.before_joining = [=](int rank) {
    internal::memory_traits.gains_from_spare_lines = rank < gaining_ranks;
    internal::memory_traits.gains_from_demoted_payloads = rank == 0;
  };
  on_ranks(job, [](const World& world) {
    uint64_t seed = 0;
    for (int64_t bytes = 0; bytes <= shm::kLine + 1; ++bytes) {
      for (const OpKind kind : kDataOps) {
        for (const int form : {0, 1, 2}) {
          check_trial(world, world.group(),
                      {.kind = kind,
                       .rows = bytes,
                       .dtype = DType::uint8,
                       .uneven = form == 1,
                       .in_place = form == 2,
                       .seed = ++seed});
        }
      }
    }
  });
}

// With no model to work out between the calls, the two are in step, and a stamp is found on any of its lines.
TEST_CASE("a pair's small calls are right back to back, as one or the other falls behind", "[cpu][one host]") {
  // Not in before_joining, so that the ranks can be threads under ThreadSanitizer.
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_spare_lines = true;
  on_ranks(2, [](const World& world) {
    const ProcessGroup group = world.group();
    const int rank = world.rank().value();
    for (const int64_t count : {1, 7, 8, 128}) {
      const Tensor tensor = VALUE(Tensor::empty({count}, DType::int64));
      auto* const values = static_cast<int64_t*>(tensor.data());
      std::minstd_rand random(1 + rank);
      int64_t wrong = 0;
      for (int64_t call = 0; call < 20'000; ++call) {
        for (auto lag = random() % 128; lag > 0; --lag) asm volatile("");
        std::fill_n(values, count, 2 * call + rank);
        const int root = static_cast<int>(call / 3 % 2);
        const bool sums = call % 3 != 0;
        EXPECT_OK(sums ? group.all_reduce(tensor) : group.broadcast(tensor, GroupRank(root)));
        wrong += count - std::count(values, values + count, sums ? 4 * call + 1 : 2 * call + root);
      }
      EXPECT_EQ(wrong, 0);
    }
  });
}

TEST_CASE("every operation is right when it goes round the slots more than once", "[cpu]") {
  on_ranks(GENERATE(2, 3, 5), [](const World& world) {
    const int64_t rows = (shm::kSlots + 2) * shm::kSlotBytes / 12 + 1;
    uint64_t seed = 0;
    for (const OpKind kind : kDataOps) {
      check_trial(world, world.group(), {.kind = kind, .rows = rows, .columns = 3, .seed = ++seed});
      check_trial(world, world.group(),
                  {.kind = kind, .rows = rows, .columns = 3, .memory = Memory::mixed, .uneven = true, .seed = ++seed});
    }
  });
}

// Who holds which tray depends on the chunks of all earlier calls, and a member may run ahead into the next call.
TEST_CASE("operations of any number of chunks follow each other on the trays", "[cpu]") {
  Job job{GENERATE(2, 3, 4)};
  // Those that stream refill their trays early, and among two or three so do those that join copies.
  const int streaming_ranks = GENERATE(0, 1, 4);
  job.before_joining = [streaming_ranks](int rank) {
    const bool streams = rank < streaming_ranks;
    if (streams) internal::memory_traits = {.usable_cache_bytes = 0};
    internal::memory_traits.far_nanoseconds = rank == 1 ? -1 : INFINITY;
    internal::memory_traits.gains_from_strands = !streams || rank % 2 == 1;
    internal::memory_traits.gains_from_short_loops = internal::memory_traits.gains_from_strands;
    internal::memory_traits.gains_from_joined_copies = !streams || rank > 0;
    internal::memory_traits.gains_from_early_deals = !streams || rank > 0;
  };
  on_ranks(job, [](const World& world) {
    constexpr OpKind kKinds[] = {OpKind::all_to_all, OpKind::reduce_scatter, OpKind::all_gather, OpKind::all_reduce,
                                 OpKind::reduce};
    const int64_t tray_rows = shm::kSlotBytes / (world.size() - 1) / shm::kLine * shm::kLine / 4;
    std::mt19937_64 random(world.size());
    for (uint64_t seed = 0; seed < 60; ++seed) {
      const OpKind kind = kKinds[random() % std::size(kKinds)];
      const int64_t pieces = kind == OpKind::all_reduce || kind == OpKind::reduce ? world.size() : 1;
      const auto whole_trays = static_cast<int64_t>(random() % 5);
      const int64_t rows =
          whole_trays == 0 ? 100 : whole_trays * tray_rows * pieces + static_cast<int64_t>(random() % 3) - 1;
      check_trial(world, world.group(),
                  {.kind = kind,
                   .rows = rows,
                   .dtype = DType::float32,
                   .uneven = random() % 4 == 0,
                   .in_place = random() % 2 == 0,
                   .seed = seed});
    }
  });
}

TEST_CASE("a pair's 16-bit all-reduces are right, and so are the trays after them, whoever asks for halves",
          "[cpu][one host]") {
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_halved_conversions = true;
  internal::memory_traits.far_nanoseconds = INFINITY;
  Job job{2};
  const int far_ranks = GENERATE(0b00, 0b01, 0b10, 0b11);
  if (far_ranks != 0) {  // Otherwise the ranks can be threads under ThreadSanitizer.
    job.before_joining = [=](int rank) {
      if ((far_ranks >> rank & 1) != 0) internal::memory_traits.far_nanoseconds = -1;
    };
  }
  on_ranks(job, [](const World& world) {
    constexpr ReduceOp kOps[] = {ReduceOp::sum, ReduceOp::avg, ReduceOp::product, ReduceOp::max};
    constexpr int64_t kFewest = shm::kMappedFromBytes / 2, kMost = shm::kOnePhaseUpToBytes / 4;
    std::mt19937_64 random(2);
    for (uint64_t seed = 0; seed < 120; ++seed) {
      const int64_t counts[] = {kFewest, kMost, std::uniform_int_distribution(kFewest, kMost)(random)};
      const DType dtype = random() % 2 == 0 ? DType::bfloat16 : DType::float16;
      check_all_reduce(world, dtype, kOps[random() % std::size(kOps)], counts[seed % 3], seed);
      if (random() % 2 == 0)
        check_trial(world, world.group(), {.kind = OpKind::all_gather, .rows = 1500, .seed = seed});
    }
  });
}

TEST_CASE("all-reduces with slow kernels are right on both sides of where they take two phases", "[cpu][one host]") {
  on_ranks(GENERATE(2, 3, 7), [](const World& world) {
    const std::pair<DType, ReduceOp> kernels[] = {{DType::float8_e4m3fn, ReduceOp::sum},
                                                  {DType::float8_e5m2, ReduceOp::avg},
                                                  {DType::int16, ReduceOp::avg},
                                                  {DType::complex128, ReduceOp::product}};
    uint64_t seed = 0;
    for (const auto& [dtype, op] : kernels) {
      const int64_t most_inline = shm::kInlineUpToBytes / size_of(dtype);
      for (const int64_t count : {most_inline, most_inline + 1, 3 * most_inline + 5, 8 * most_inline + 1}) {
        check_all_reduce(world, dtype, op, count, ++seed);
        check_trial(world, world.group(), {.kind = OpKind::all_to_all, .rows = 300, .seed = seed});
      }
    }
  });
}

TEST_CASE("trays are refilled again and again, by every member or by one", "[cpu][one host]") {
  Job job{GENERATE(2, 3)};
  const bool streams = GENERATE(false, true);
  const bool only_one = GENERATE(false, true);
  job.before_joining = [=](int rank) {
    internal::memory_traits = {.usable_cache_bytes = streams ? 0 : int64_t{1} << 40,
                               .gains_from_strands = rank == 0,
                               .gains_from_short_loops = rank == 0,
                               .gains_from_prefetched_turns = rank == 0 && only_one,
                               .gains_from_joined_copies = rank == 0 || !only_one,
                               .gains_from_early_deals = rank == 0 || !only_one,
                               .gains_from_cold_prefetches = rank == 1};
  };
  on_ranks(job, [](const World& world) {
    const int64_t rows = (2 * shm::kTrays + 2) * shm::kSlotBytes / (world.size() - 1) / 4 + 3;
    uint64_t seed = 0;
    for (const OpKind kind : {OpKind::all_reduce, OpKind::reduce}) {
      for (const bool in_place : {false, true}) {
        check_trial(world, world.group(),
                    {.kind = kind, .rows = rows * world.size(), .in_place = in_place, .seed = ++seed});
      }
    }
    // Uneven pieces run out at different chunks, so that some trays are refilled and others are not.
    for (const OpKind kind : {OpKind::all_gather, OpKind::all_to_all}) {
      for (int trial = 0; trial < 6; ++trial) {
        check_trial(world, world.group(),
                    {.kind = kind, .rows = rows, .uneven = trial > 1, .in_place = trial % 2 == 1, .seed = ++seed});
      }
    }
  });
}

TEST_CASE("pieces arrive whole as calls outgrow the cache, whether or not a member caches its own", "[cpu][one host]") {
  constexpr int64_t kCacheBytes = 4 << 20;
  Job job{GENERATE(2, 3)};
  const int caching_ranks = GENERATE(1, 3);
  const bool is_zen5 = GENERATE(false, true);
  job.before_joining = [=](int rank) {
    internal::memory_traits = {.usable_cache_bytes = kCacheBytes,
                               .gains_from_strands = rank < 2 && !is_zen5,
                               .gains_from_cached_own_pieces = rank < caching_ranks,
                               .gains_from_joined_copies = rank < 2 && !is_zen5,
                               .gains_from_cold_prefetches = is_zen5};
    internal::memory_traits.far_nanoseconds = rank == 0 && caching_ranks > 1 ? -1 : INFINITY;
  };
  on_ranks(job, [](const World& world) {
    const int64_t size = world.size();
    uint64_t seed = 0;
    for (const OpKind kind : {OpKind::all_gather, OpKind::all_to_all}) {
      const int64_t pieces = kind == OpKind::all_gather ? size * (size + 1) : 2 * size * size;
      const int64_t rows_filling_cache = kCacheBytes / pieces / 4;
      for (const int64_t rows : {rows_filling_cache + 1, 2 * rows_filling_cache, 2 * rows_filling_cache + 2}) {
        for (const Memory memory : {Memory::plain, Memory::world}) {
          for (const bool in_place : {false, true}) {
            check_trial(world, world.group(),
                        {.kind = kind,
                         .rows = rows,
                         .dtype = DType::float32,
                         .memory = memory,
                         .uneven = seed % 3 == 2,
                         .in_place = in_place,
                         .seed = seed});
            ++seed;
          }
        }
      }
    }
  });
}

TEST_CASE("a mapped reduce_scatter is right on both sides of a tray's length", "[cpu][one host]") {
  Job job{2};
  job.before_joining = [](int) {
    internal::memory_traits.far_nanoseconds = INFINITY;
    internal::memory_traits.gains_from_dirtied_lines = false;
  };
  on_ranks(job, [](const World& world) {
    for (const int64_t rows : {shm::kSlotBytes - 1, shm::kSlotBytes, shm::kSlotBytes + 1}) {
      check_trial(world, world.group(),
                  {.kind = OpKind::reduce_scatter, .rows = rows, .dtype = DType::uint8, .memory = Memory::world});
    }
  });
}

TEST_CASE("a pair's calls are right when readers dirty the slots", "[cpu][one host]") {
  // Not in before_joining, so that the ranks can be threads under ThreadSanitizer.
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_dirtied_lines = true;
  if (GENERATE(false, true)) internal::memory_traits.usable_cache_bytes = 0;
  internal::memory_traits.far_nanoseconds = INFINITY;
  on_ranks(2, [](const World& world) {
    constexpr int64_t kLengths[] = {shm::kInlineUpToBytes, shm::kMappedFromBytes, 5 * shm::kSmallestChunkBytes};
    std::mt19937_64 random(2);
    for (uint64_t seed = 0; seed < 200; ++seed) {
      check_trial(world, world.group(),
                  {.kind = kDataOps[random() % std::size(kDataOps)],
                   .rows = kLengths[random() % std::size(kLengths)] + static_cast<int64_t>(random() % 600) - 100,
                   .dtype = DType::uint8,
                   .memory = random() % 2 == 0 ? Memory::plain : Memory::world,
                   .uneven = random() % 3 == 0,
                   .in_place = random() % 2 == 0,
                   .seed = seed});
    }
  });
}

TEST_CASE("a pair's calls are right all through a trial of both ways, by one member or both", "[cpu][one host]") {
  Job job{2};
  const int trying_ranks = GENERATE(1, 2);
  job.before_joining = [=](int rank) { internal::memory_traits.gains_from_dirtied_lines = rank < trying_ranks; };
  on_ranks(job, [](const World& world) {
    for (const OpKind kind : kDataOps) {
      for (int call = 0; call < shm::CopyTrial::kFirstCall + 4 * shm::CopyTrial::kCallsEachWay; ++call) {
        check_trial(world, world.group(),
                    {.kind = kind,
                     .rows = 4 * shm::kMappedFromBytes + call,
                     .dtype = DType::uint8,
                     .memory = Memory::world,
                     .in_place = call % 3 == 0,
                     .seed = static_cast<uint64_t>(call)});
      }
    }
  });
}

TEST_CASE("every operation is right when it outgrows the cache", "[cpu]") {
  on_ranks(2, [](const World& world) {
    const int64_t rows = (16 << 20) / 12 + 1;
    EXPECT(internal::outgrows_cache(2 * rows * 12));
    for (const OpKind kind : kDataOps) {
      for (const Memory memory : {Memory::plain, Memory::world}) {
        check_trial(world, world.group(), {.kind = kind, .rows = rows, .columns = 3, .memory = memory});
      }
    }
  });
}

TEST_CASE("short pipelined calls are right before and after a rank finds its readers far", "[cpu][one host]") {
  Job job{GENERATE(2, 3)};
  job.before_joining = [](int rank) { internal::memory_traits.far_nanoseconds = rank == 2 ? INFINITY : -1; };
  on_ranks(job, [](const World& world) {
    constexpr OpKind kKinds[] = {OpKind::broadcast, OpKind::gather,     OpKind::scatter,
                                 OpKind::reduce,    OpKind::all_gather, OpKind::all_reduce};
    std::mt19937_64 random(world.size());
    std::uniform_int_distribution<int64_t> bytes(shm::kInlineUpToBytes + 1, shm::kMappedFromBytes - 1);
    for (int call = 0; call < 6 * shm::Distance::kCallsForEachSample; ++call) {
      check_trial(world, world.group(),
                  {.kind = kKinds[random() % std::size(kKinds)],
                   .rows = bytes(random),
                   .dtype = DType::uint8,
                   .uneven = random() % 4 == 0,
                   .seed = random()});
    }
  });
}

TEST_CASE("every operation is right when ranks differ in their caches and in how far they find each other", "[cpu]") {
  Job job{GENERATE(2, 3)};
  const int far_rank = GENERATE(-1, 0, 1);
  job.before_joining = [far_rank](int rank) {
    if (rank != 1) internal::memory_traits.usable_cache_bytes = 0;
    internal::memory_traits.nearest_cache_bytes = rank == 0 ? 16 << 10 : 128 << 10;
    internal::memory_traits.own_cache_bytes = rank == 0 ? 2 << 20 : 256 << 10;
    internal::memory_traits.gains_from_strands = rank != far_rank;
    internal::memory_traits.gains_from_short_loops = rank != far_rank;
    internal::memory_traits.gains_from_joined_copies = rank != far_rank;
    internal::memory_traits.gains_from_early_deals = rank != far_rank;
    internal::memory_traits.gains_from_dirtied_lines = rank != far_rank;
    internal::memory_traits.gains_from_cold_prefetches = rank == far_rank || rank == 0;
    internal::memory_traits.gains_from_prefetched_turns = rank == 1;
    internal::memory_traits.far_nanoseconds = rank == far_rank ? 0 : INFINITY;
  };
  on_ranks(job, [](const World& world) {
    uint64_t seed = 0;
    for (const OpKind kind : kDataOps) {
      for (const Memory memory : {Memory::plain, Memory::world}) {
        for (const bool uneven : {false, true}) {
          for (const int64_t rows : {5'001, 40'000}) {
            check_trial(world, world.group(),
                        {.kind = kind,
                         .rows = rows,
                         .columns = 3,
                         .dtype = uneven ? DType::int32 : DType::float32,
                         .memory = memory,
                         .uneven = uneven,
                         .in_place = rows == 5'001,
                         .seed = ++seed});
          }
        }
      }
    }
  });
}

}  // namespace
}  // namespace meshcomm::test
