#include <algorithm>
#include <random>

#include "meshcomm/core/memory_traits.h"
#include "tests/collectives/op_model.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

TEST_CASE("random operations on a shuffled group match the model") {
  on_ranks(GENERATE(1, 2, 3, 4, 5, 6, 7, 8), [](const World& world) {
    std::mt19937_64 random(world.size());
    const ProcessGroup everyone = world.group();
    std::vector<GlobalRank> members(everyone.members().begin(), everyone.members().end());
    std::shuffle(members.begin(), members.end(), random);
    const ProcessGroup group = VALUE(world.new_group(members));
    const int trials = uses_real_gpus() ? 60 : 250;  // Ranks that share a GPU take turns of some milliseconds.
    for (int trial = 0; trial < trials; ++trial) check_trial(world, group, random_trial(random));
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

TEST_CASE("a pair's first exchange may be one batch on one side and two calls on the other") {
  const int size = GENERATE(2, 3);
  const bool sends_first = GENERATE(false, true);
  on_ranks(size, [&](const World& world) {
    const int rank = world.rank().value();
    if (rank > 1) return;
    const GlobalRank peer(1 - rank);
    const Tensor received = tensor_of(world, Ints(5000), {5000});
    std::vector<Op> ops = {op::Recv{received, peer}, op::Send{tensor_of(world, iota(5000, rank), {5000}), peer}};
    if (sends_first) std::swap(ops[0], ops[1]);
    if (rank == 0) {
      EXPECT_OK(VALUE(world.group().start(ops)).wait());
    } else {
      for (const Op& op : ops) EXPECT_OK(world.group().run(op));
    }
    EXPECT_EQ(values_of(received), iota(5000, peer.value()));
  });
}

TEST_CASE("after an all_to_all, a batch may wait for a message that its own send sets off") {
  const op::Rows rows = GENERATE(op::Rows(), op::Rows{1, 1, 1});
  on_ranks(3, [&](const World& world) {
    const int rank = world.rank().value();
    const Tensor message = tensor_of(world, Ints(3, rank), {3});
    const Tensor received = tensor_of(world, Ints(3), {3});
    EXPECT_OK(world.group().run(op::AllToAll{message, received, rows, rows}));
    const op::Recv recv{received, GlobalRank((rank + 2) % 3)};
    if (rank == 0) {
      EXPECT_OK(VALUE(world.group().start({op::Send{message, GlobalRank(1)}, recv})).wait());
    } else {
      EXPECT_OK(world.group().run(recv));
      EXPECT_OK(world.group().send(received, GlobalRank((rank + 1) % 3)));
    }
    EXPECT_EQ(values_of(received), Ints(3, 0));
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
