#include <algorithm>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/tuning.h"
#include "meshcomm/core/memory_traits.h"
#include "tests/collectives/op_model.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

namespace shm = internal::shm;

TEST_CASE("every operation is right on both sides of each path's threshold", "[cpu]") {
  on_ranks(GENERATE(1, 2, 3, 4, 5, 6, 7, 8), [](const World& world) {
    const int64_t beside_stamp = shm::kBesideStampBytes;
    uint64_t seed = 0;
    for (const int64_t threshold : {beside_stamp, beside_stamp / std::max(world.size() - 1, 1), shm::kEnvelopeBytes,
                                    shm::kInlineUpToBytes, shm::kSmallestChunkBytes, shm::kMappedFromBytes,
                                    shm::kFetchedTwiceBelowBytes, shm::kOnePhaseUpToBytes / world.size()}) {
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
  job.before_joining = [=](int rank) { internal::memory_traits.gains_from_prefetched_stamps = rank < gaining_ranks; };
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
  internal::memory_traits.gains_from_prefetched_stamps = true;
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
  // Those that stream refill their trays early, and among two or three so do those that go in strands.
  const int streaming_ranks = GENERATE(0, 1, 4);
  job.before_joining = [streaming_ranks](int rank) {
    shm::far_nanoseconds = rank == 1 ? -1 : INFINITY;
    internal::memory_traits.gains_from_strands = true;
    if (rank < streaming_ranks)
      internal::memory_traits = {.usable_cache_bytes = 0, .gains_from_strands = rank % 2 == 1};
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

TEST_CASE("trays are refilled again and again, by every member or by one", "[cpu][one host]") {
  Job job{GENERATE(2, 3)};
  const bool streams = GENERATE(false, true);
  const bool only_one = GENERATE(false, true);
  job.before_joining = [=](int rank) {
    internal::memory_traits = {.usable_cache_bytes = streams ? 0 : int64_t{1} << 40,
                               .gains_from_strands = rank == 0 || !only_one};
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
  job.before_joining = [=](int rank) {
    shm::far_nanoseconds = rank == 0 && caching_ranks > 1 ? -1 : INFINITY;
    internal::memory_traits = {.usable_cache_bytes = kCacheBytes,
                               .gains_from_strands = rank < 2,
                               .gains_from_cached_own_pieces = rank < caching_ranks};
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
  job.before_joining = [](int) { shm::far_nanoseconds = INFINITY; };
  on_ranks(job, [](const World& world) {
    for (const int64_t rows : {shm::kSlotBytes - 1, shm::kSlotBytes, shm::kSlotBytes + 1}) {
      check_trial(world, world.group(),
                  {.kind = OpKind::reduce_scatter, .rows = rows, .dtype = DType::uint8, .memory = Memory::world});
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
  job.before_joining = [](int rank) { shm::far_nanoseconds = rank == 2 ? INFINITY : -1; };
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
    internal::memory_traits.gains_from_strands = rank != far_rank;
    shm::far_nanoseconds = rank == far_rank ? 0 : INFINITY;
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

TEST_CASE("random operations on a shuffled group match the model") {
  on_ranks(GENERATE(1, 2, 3, 4, 5, 6, 7, 8), [](const World& world) {
    std::mt19937_64 random(world.size());
    const ProcessGroup everyone = world.group();
    std::vector<GlobalRank> members(everyone.members().begin(), everyone.members().end());
    std::shuffle(members.begin(), members.end(), random);
    const ProcessGroup group = VALUE(world.new_group(members));
    for (int trial = 0; trial < 250; ++trial) check_trial(world, group, random_trial(random));
  });
}

TEST_CASE("every operation is right on 64 ranks") {
  on_ranks(64, [](const World& world) {
    for (const OpKind kind : kDataOps) {
      for (const bool uneven : {false, true}) {
        check_trial(world, world.group(), {.kind = kind, .rows = 3, .columns = 2, .uneven = uneven, .seed = 7});
      }
    }
    check_trial(world, world.group(), {.kind = OpKind::all_reduce, .rows = 1000});
    EXPECT_OK(world.group().barrier());
  });
}

TEST_CASE("every dtype can be moved") {
  on_ranks(3, [](const World& world) {
    for (const DType dtype : kAllDTypes) {
      for (const OpKind kind : kDataOps) {
        if (!is_reduction(kind)) check_trial(world, world.group(), {kind, 5, 3, dtype});
      }
    }
  });
}

TEST_CASE("transposed and narrowed views work as input and as output") {
  on_ranks(3, [](const World& world) {
    for (const OpKind kind : kDataOps) {
      for (const Strides strides : {Strides::transposed, Strides::narrowed}) {
        for (const bool in_place : {false, true}) {
          check_trial(world, world.group(),
                      {.kind = kind, .rows = 70, .columns = 90, .strides = strides, .in_place = in_place});
        }
      }
    }
  });
}

TEST_CASE("zero-size and zero-dimensional tensors work in every call") {
  on_ranks(GENERATE(1, 2), [](const World& world) {
    const ProcessGroup group = world.group();
    for (const OpKind kind : kDataOps) check_trial(world, group, {.kind = kind, .rows = 0, .columns = 4});

    const int size = world.size();
    const int64_t rank = world.rank().value();
    const GroupRank last(size - 1);
    const auto scalar = [&](int64_t value) { return tensor_of(world, {value}, {}); };
    const Tensor one = scalar(rank + 1);
    const Tensor other = scalar(0);
    const Tensor all = tensor_of(world, Ints(size), {size});
    EXPECT_OK(group.all_gather(one, all));
    EXPECT_EQ(values_of(all), iota(size, 1));
    EXPECT_OK(group.reduce_scatter(all, other));
    EXPECT_EQ(values_of(other), Ints{size * (rank + 1)});
    EXPECT_OK(group.run(op::Gather{other, all, last}));
    EXPECT_OK(group.run(op::Scatter{all, one, last}));
    EXPECT_EQ(values_of(one), Ints{size * (rank + 1)});
    EXPECT_OK(group.broadcast(one, last));
    EXPECT_OK(group.all_reduce(one));
    EXPECT_EQ(values_of(one), Ints{size * size * size});
    EXPECT_OK(group.run(op::Reduce{scalar(rank), other, group.size() == 1 ? last : GroupRank(0), ReduceOp::max}));
    if (rank == 0) EXPECT_EQ(values_of(other), Ints{size - 1});

    const GroupRank peer(static_cast<int>(size - 1 - rank));
    op::Rows only_peer(size);
    only_peer[peer.value()] = 1;
    EXPECT_OK(group.run(op::AllToAll{scalar(rank), other, only_peer, only_peer}));
    EXPECT_EQ(values_of(other), Ints{peer.value()});
    EXPECT_OK(VALUE(group.start({op::Recv{other, peer}, op::Send{scalar(rank + 5), peer}})).wait());
    EXPECT_EQ(values_of(other), Ints{peer.value() + 5});
  });
}

TEST_CASE("a gather may stack its pieces, and follows group order") {
  on_ranks(4, [](const World& world) {
    const ProcessGroup reversed = VALUE(world.new_group(global_ranks({3, 2, 1, 0})));
    const int64_t rank = world.rank().value();
    const Tensor stacked = tensor_of(world, Ints(8), {4, 2});
    EXPECT_OK(reversed.all_gather(tensor_of(world, {rank, 10 + rank}, {2}), stacked));
    EXPECT_EQ(values_of(stacked), Ints{3, 13, 2, 12, 1, 11, 0, 10});
  });
}

TEST_CASE("the sends and recvs of a batch cannot deadlock on their order") {
  on_ranks(4, [](const World& world) {
    const int rank = world.rank().value();
    const auto length = [](int message) { return message % 3 == 0 ? 3 : 40'000; };
    const auto payload = [&](int from, int to, int message) {
      return iota(length(message), 100 * from + 10 * to + message);
    };
    std::vector<Op> ops;
    std::vector<std::pair<Tensor, Ints>> expected;
    for (const bool sending : {rank % 2 == 0, rank % 2 != 0}) {
      for (int peer = 0; peer < world.size(); ++peer) {
        for (int message = 0; message < 7; ++message) {
          const Tensor tensor = tensor_of(world, payload(rank, peer, message), {length(message)});
          if (sending) {
            ops.emplace_back(op::Send{tensor, GlobalRank(peer)});
          } else {
            ops.emplace_back(op::Recv{tensor, GlobalRank(peer)});
            expected.emplace_back(tensor, payload(peer, rank, message));
          }
        }
      }
    }
    const Tensor count = tensor_of(world, {1}, {1});
    ops.insert(ops.begin() + rank, op::AllReduce{count, count});
    EXPECT_OK(VALUE(world.group().start(ops)).wait());
    for (const auto& [tensor, values] : expected) EXPECT_EQ(values_of(tensor), values);
    EXPECT_EQ(values_of(count), Ints{4});
  });
}

// A view with no gaps, or gaps after each entry of dim 0, or after each of dim 1, in a tensor of -1s.
struct Gapped {
  Gapped(const World& world, const Shape& shape, int gapped_dim, bool is_mapped) {
    Shape padded = shape;
    padded[gapped_dim] += 2;
    const Tensor plain = VALUE(Tensor::from_vector(Ints(padded[0] * padded[1] * padded[2], -1), padded));
    whole = is_mapped ? VALUE(world.empty(padded, DType::int64)) : plain;
    EXPECT_OK(whole.copy_from(plain));
    view = VALUE(whole.narrow(gapped_dim, 1, shape[gapped_dim]));
  }

  void fill(const Ints& values) const { EXPECT_OK(view.copy_from(VALUE(Tensor::from_vector(values, view.shape())))); }
  void expect(const Ints& values) const {
    EXPECT(values_of(view) == values);
    const Ints all = values_of(whole);
    EXPECT_EQ(std::count(all.begin(), all.end(), -1), whole.numel() - view.numel());
  }

  Tensor whole, view;
};

TEST_CASE("sends and all_to_all step over the gaps between long rows, on either side and in any memory", "[cpu]") {
  Job job{GENERATE(2, 3)};
  job.before_joining = [](int) { internal::memory_traits.usable_cache_bytes = 4 << 20; };
  on_ranks(job, [](const World& world) {
    const int rank = world.rank().value();
    const int size = world.size();
    std::mt19937 shared(5), own(rank);
    const auto gapped = [&](const Shape& shape) {
      return Gapped(world, shape, static_cast<int>(own() % 3), own() % 4 > 0);
    };
    for (int trial = 0; trial < 50; ++trial) {
      // The first outgrows the cache, and the last ten have pieces of a few KiB.
      const int64_t planes = trial == 0 ? 140 : trial >= 40 ? 1 : 1 + static_cast<int64_t>(shared() % 20);
      const Shape shape = {size * planes, 3, trial == 0 ? 515 : 30 + static_cast<int64_t>(shared() % 300)};
      const int64_t piece = planes * 3 * shape[2];
      const auto values_from = [&](int sender) { return iota(size * piece, 1'000'000 * sender + trial); };
      const Gapped in = gapped(shape), message = gapped(shape), out = gapped(shape);
      in.fill(values_from(rank));
      const Op ring[] = {op::Send{in.view, GlobalRank((rank + 1) % size)},
                         op::Recv{message.view, GlobalRank((rank + size - 1) % size)}};
      EXPECT_OK(VALUE(world.group().start(ring)).wait());
      message.expect(values_from((rank + size - 1) % size));

      EXPECT_OK(world.group().all_to_all(in.view, out.view));
      Ints expected;
      for (int sender = 0; sender < size; ++sender) {
        const Ints theirs = values_from(sender);
        expected.insert(expected.end(), theirs.begin() + rank * piece, theirs.begin() + (rank + 1) * piece);
      }
      out.expect(expected);
    }
  });
}

TEST_CASE("blocking sends arrive first in, first out") {
  on_ranks(2, [](const World& world) {
    for (int64_t message = 0; message < 40; ++message) {
      const int64_t length = message % 10 == 9 ? 5000 : 1;
      const bool sends = world.rank() == GlobalRank(0);
      const Tensor tensor = tensor_of(world, sends ? iota(length, message) : Ints(length), {length});
      EXPECT_OK(sends ? world.group().send(tensor, GlobalRank(1)) : world.group().recv(tensor, GroupRank(0)));
      EXPECT_EQ(values_of(tensor), iota(length, message));
    }
  });
}

TEST_CASE("calls run in issue order, started or not") {
  on_ranks(3, [](const World& world) {
    const Tensor tensor = tensor_of(world, Ints(5000, 1), {5000});
    const Work first = VALUE(world.group().start({op::AllReduce{tensor, tensor}}));
    EXPECT_OK(world.group().start({op::AllReduce{tensor, tensor}}));
    EXPECT_OK(world.group().all_reduce(tensor));
    EXPECT_EQ(values_of(tensor), Ints(5000, 27));
    EXPECT(first.done());
    EXPECT_OK(first.wait());
  });
}

TEST_CASE("all_gather_bytes carries text of any length") {
  on_ranks(3, [](const World& world) {
    const std::vector<std::string> texts = {std::string("a\0b", 3), "", std::string(100'000, 'x')};
    EXPECT_EQ(VALUE(world.group().all_gather_bytes(texts[world.rank().value()])), texts);
    EXPECT_EQ(VALUE(world.group().all_gather_bytes("")), std::vector<std::string>(3));
  });
}

TEST_CASE("agree gives every member the first failure, and names its rank unless all had it") {
  on_ranks(3, [](const World& world) {
    const ProcessGroup group = VALUE(world.new_group(global_ranks({2, 1, 0})));
    const int rank = world.rank().value();
    const absl::Status own = absl::NotFoundError("no file " + std::to_string(rank));
    EXPECT_OK(group.agree(absl::OkStatus()));
    EXPECT_ERROR(group.agree(rank == 2 ? absl::OkStatus() : own), kNotFound, "global rank 1 on ", ": no file 1");
    EXPECT_ERROR(group.agree(own), kNotFound, "global rank 2 on ", ": no file 2");
    EXPECT_ERROR(group.agree(rank == 0 ? absl::DataLossError("") : absl::OkStatus()), kDataLoss, "global rank 0 on ");
    EXPECT_EQ(group.agree(absl::InvalidArgumentError("bad flag")), absl::InvalidArgumentError("bad flag"));
    EXPECT_OK(group.barrier());
    EXPECT_ERROR(ProcessGroup().agree(absl::OkStatus()), kInvalidArgument, "ProcessGroup");
  });
}

TEST_CASE("disjoint sets of ranks make their own groups with no call by the others") {
  on_ranks(4, [](const World& world) {
    const int64_t rank = world.rank().value();
    const bool low = rank < 2;
    for (int made = 0; made < (low ? 1 : 3); ++made) {
      const ProcessGroup pair = VALUE(world.new_group(low ? global_ranks({0, 1}) : global_ranks({2, 3})));
      const Tensor sum = tensor_of(world, {rank}, {1});
      EXPECT_OK(pair.all_reduce(sum));
      EXPECT_EQ(values_of(sum), Ints{low ? 1 : 5});
    }
    EXPECT_OK(VALUE(world.new_group(global_ranks({0, 1, 2, 3}))).barrier());
  });
}

}  // namespace
}  // namespace meshcomm::test
