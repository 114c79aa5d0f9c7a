#include "meshcomm/dtensor/transfer.h"

#include "absl/time/clock.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/dtensor/inventory.h"
#include "tests/dtensor/samples.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

using internal::GroupAccess;

Tensor tensor_in(const StateDict& state, const char* name) { return std::get<Tensor>(state.at(name)); }

TEST_CASE("random models move between random meshes, with the fewest bytes and within the scratch bound") {
  const int size = GENERATE(1, 3, 6);
  on_ranks(size, [](const World& world) {
    Random shared(world.size());
    Random own(world.rank().value());
    const DeviceMesh line = VALUE(DeviceMesh::create(world, {{"all", -1}}));
    for (int round = 0; round < rounds_on(world, 90); ++round) {
      // On one line of all the ranks, most patterns have names.
      const DeviceMesh first = round % 3 == 0 ? line : random_mesh(world, shared);
      const DeviceMesh second = round % 3 == 0 ? line : random_mesh(world, shared);
      StateDict from, to;
      std::map<std::string, std::vector<double>> wholes;
      int64_t lacking = 0;
      for (const char* name : {"a", "b", "c", "d", "e"}) {
        const Shape shape = random_shape(shared);
        const auto ops = [&] { return round % 2 == 0 ? std::vector<ReduceOp>() : random_ops(shared); };
        const Layout before = random_layout(shared, first.grid(), shape, ops());
        const Layout after = random_layout(shared, second.grid(), shape, ops());
        const Sample sample = sample_of(first, before, own);
        from[name] = sample.tensor;
        to[name] = blank_dtensor(second, after, own);
        wholes[name] = sample.whole;
        lacking += count_lacking(before, after, world.rank());
      }
      const TransferOptions options{.scratch_bytes = int64_t{2048} << pick(own, 0, 4)};
      const Transfer transfer = VALUE(Transfer::create(world.group(), from, to, options));
      run_counted(world, transfer, pick(own, 0, 1) == 0);
      EXPECT(scratch_of(transfer) <= options.scratch_bytes);
      if (round % 2 == 0) EXPECT_EQ(transfer.bytes_received(), 8 * lacking);
      for (const auto& [name, tensor] : to) {
        const Context context(to_string(std::get<DTensor>(from[name])) + " to " + to_string(std::get<DTensor>(tensor)));
        expect_values(std::get<DTensor>(tensor), wholes[name]);
      }
    }
  });
}

TEST_CASE("two KV heads at tp=4 each go to two ranks") {
  on_ranks(4, [](const World& world) {
    const int head = world.rank().value() / 2;
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"fsdp", 4}}));
    const StateDict from = {{"k", VALUE(DTensor::distribute(tensor_of(world, iota(24), {6, 4}), mesh, {Shard{1}}))}};
    const Tensor mine = meta_of({3, 4});
    StateDict to = {{"k", Pieces{{6, 4}, DType::int64, {{{3 * head, 0}, mine}}}}};
    run_counted(world, VALUE(Transfer::create(world.group(), from, to)));
    EXPECT_EQ(values_of(mine), iota(12, 12 * head));
  });
}

TEST_CASE("overlapping pieces cover a target between them, and what a rank holds stays off the wire") {
  on_ranks(3, [](const World& world) {
    const int64_t first = 3 * world.rank().value();
    const StateDict from = {{"x", Pieces{{12}, DType::int64, {{{first}, tensor_of(world, iota(6, first), {6})}}}}};
    StateDict to = {{"x", meta_of({12})}};
    const Transfer transfer = VALUE(Transfer::create(world.group(), from, to));
    run_counted(world, transfer);
    EXPECT_EQ(transfer.bytes_received(), 6 * 8);
    EXPECT_EQ(values_of(tensor_in(to, "x")), iota(12));
  });
}

TEST_CASE("six training ranks hand their weights to two inference ranks of another world") {
  on_ranks(8, [](const World& both) {
    const int rank = both.rank().value();
    const bool trains = rank < 6;
    const auto share = [&](const std::string& mine) -> absl::StatusOr<std::string> {
      return VALUE(both.group().all_gather_bytes(mine))[trains ? 0 : 6];
    };
    const World side =
        VALUE(World::connect(share, GlobalRank(trains ? rank : rank - 6), trains ? 6 : 2, {.device = both.device()}));
    const DeviceMesh mesh = VALUE(DeviceMesh::create(side, VALUE(parse_mesh(trains ? "dp=2,fsdp=3" : "tp=2"))));
    const Shape shape = {301, 600};
    const DTensor weight =
        VALUE(DTensor::meta(mesh, placed(trains ? "R,S(0)" : "S(1,segments=[200,200,200])"), shape, DType::int64));
    const auto train = [&](int64_t first) {
      const Tensor values = tensor_of(side, iota(product(shape), first), shape);
      EXPECT_OK(weight.copy_from(VALUE(DTensor::distribute(values, mesh, weight.layout().placements()))));
    };
    if (trains) train(0);
    StateDict from, to;
    (trains ? from : to)["qkv"] = weight;
    const Transfer transfer = VALUE(Transfer::create(both.group(), from, to, {.scratch_bytes = 600 << 10}));
    EXPECT(scratch_of(transfer) <= 600 << 10);
    // Every replica takes a share, unless only its twin is on the receivers' host.
    const auto is_near = [&](int other) {
      return VALUE(both.host_of(GlobalRank(other))) == VALUE(both.host_of(GlobalRank(6)));
    };
    const bool sends = trains && (is_near(rank) || !is_near((rank + 3) % 6));
    for (int step = 1; step < 3; ++step) {
      if (trains) train(step);
      const int64_t sent = GroupAccess::traffic(both).bytes_sent;
      run_counted(both, transfer, step == 2);
      EXPECT_EQ(GroupAccess::traffic(both).bytes_sent > sent, sends);
      if (!trains) EXPECT_EQ(values_of(VALUE(weight.full_tensor())), iota(product(shape), step));
    }
    EXPECT_OK(side.close());
  });
}

TEST_CASE("a cast travels in the narrower dtype") {
  on_ranks(2, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 2}}));
    const std::vector<double> values = {1.5, -2, 0.25, 8, 3, 4};
    const std::vector<float> floats(values.begin(), values.end());
    const StateDict from = {
        {"down", VALUE(DTensor::distribute(tensor_of(world, values, {3, 2}), mesh, {Shard{1}}))},
        {"up", VALUE(DTensor::distribute(tensor_of(world, floats, {3, 2}), mesh, {Shard{1}}))},
        {"sum", VALUE(DTensor::from_local(tensor_of<double>(world, {world.rank().value() == 0 ? 1e10 + 1 : -1e10}, {}),
                                          mesh, {Partial{}}, {}))}};
    StateDict to = {{"down", meta_of({3, 2}, DType::float32)},
                    {"up", meta_of({3, 2}, DType::float64)},
                    {"sum", meta_of({}, DType::float32)}};
    EXPECT_ERROR(Transfer::create(world.group(), from, to), kFailedPrecondition, "\"down\"", "TransferOptions::cast");
    const Transfer transfer = VALUE(Transfer::create(world.group(), from, to, {.cast = true}));
    run_counted(world, transfer);
    EXPECT_EQ(transfer.bytes_received(), 3 * 4 + 3 * 4 + 8);
    EXPECT_EQ(values_of<float>(tensor_in(to, "down")), floats);
    EXPECT_EQ(values_of<double>(tensor_in(to, "up")), values);
    EXPECT_EQ(values_of<float>(tensor_in(to, "sum")), std::vector{1.0F});
  });
}

TEST_CASE("a tensor far larger than the scratch is cast between strided views") {
  const int size = GENERATE(1, 2);
  on_ranks(size, [](const World& world) {
    const Ints numbers = iota(60 * 50);
    const std::vector<double> values(numbers.begin(), numbers.end());
    const Tensor narrow = VALUE(VALUE(world.empty({60, 50}, DType::float32)).transpose(0, 1));
    StateDict from, to = {{"w", narrow}};
    if (world.rank().value() == 0) from["w"] = VALUE(tensor_of(world, values, {60, 50}).transpose(0, 1));
    const Transfer transfer = VALUE(Transfer::create(world.group(), from, to, {.cast = true, .scratch_bytes = 4000}));
    run_counted(world, transfer);
    EXPECT(scratch_of(transfer) <= 4000);
    EXPECT_EQ(values_of<float>(VALUE(narrow.transpose(0, 1))), std::vector<float>(values.begin(), values.end()));
  });
}

TEST_CASE("columns that outgrow the cache arrive whole", "[cpu]") {
  on_ranks(2, [](const World& world) {
    const Shape shape = {8200, 259};
    const auto columns = [&](const Ints& values) {
      return VALUE(tensor_of(world, values, {shape[0], shape[1] + 2}).narrow(1, 1, shape[1]));
    };
    const Ints values = iota(shape[0] * (shape[1] + 2));
    const bool sends = world.rank().value() == 0;
    StateDict none, state = {{"w", columns(sends ? values : Ints(values.size()))}};
    run_counted(world, VALUE(Transfer::create(world.group(), sends ? state : none, sends ? none : state)));
    EXPECT(values_of(tensor_in(state, "w")) == values_of(columns(values)));
  });
}

TEST_CASE("many columns of a tall matrix are found to be apart without going through its rows", "[cpu]") {
  on_ranks(1, [](const World& world) {
    constexpr int64_t kRows = 1 << 18, kColumns = 1024;  // A walk for each pair would outlast the deadline.
    const Tensor matrix = VALUE(Tensor::empty({kRows, kColumns}, DType::uint8));
    StateDict to;
    for (int64_t column = 0; column < kColumns; ++column)
      to[std::to_string(column)] = VALUE(matrix.narrow(1, column, 1));
    EXPECT_OK(internal::Inventory::take(world, {}, to));
    to["corner"] = VALUE(VALUE(matrix.narrow(0, kRows - 1, 1)).narrow(1, 7, 1));
    EXPECT_ERROR(internal::Inventory::take(world, {}, to), kInvalidArgument, "\"corner\" shares memory", "\"7\"");
  });
}

TEST_CASE("a rank that leaves a transfer is named", "[cpu]") {
  const bool started = GENERATE(false, true);
  require_all_ok(run_ranks({2}, [&](const World& world) {
    StateDict from, to;
    (world.rank().value() == 1 ? from : to)["w"] = VALUE(tensor_of(world, iota(6), {2, 3}).transpose(0, 1));
    const Transfer transfer = VALUE(Transfer::create(world.group(), from, to));
    if (world.rank().value() == 1) return;
    const absl::StatusOr<Work> work = started ? transfer.start() : absl::StatusOr<Work>(Work());
    EXPECT_ERROR(!started ? transfer.run() : work.ok() ? work->wait() : work.status(), kUnavailable, "global rank 1");
  }));
}

TEST_CASE("tied weights travel once and stay tied, and small tensors share a message") {
  on_ranks(2, [](const World& world) {
    const bool sends = world.rank().value() == 0;
    const Tensor embedding = sends ? tensor_of(world, iota(4), {4}) : meta_of({4});
    StateDict state = {{"embedding", embedding}, {"head", embedding}};
    state["untied"] = sends ? VALUE(embedding.reshape({4})) : meta_of({4});
    for (int layer = 0; layer < 50; ++layer) {
      state["norm" + std::to_string(layer)] = sends ? tensor_of(world, {layer}, {}) : meta_of({});
    }
    StateDict none;
    const Transfer transfer = VALUE(Transfer::create(world.group(), sends ? state : none, sends ? none : state));
    const int64_t messages = GroupAccess::traffic(world).point_to_point;
    run_counted(world, transfer);
    EXPECT_EQ(GroupAccess::traffic(world).point_to_point, messages + 1);
    EXPECT_EQ(transfer.bytes_received(), sends ? 0 : (4 + 50) * 8);
    EXPECT_EQ(tensor_in(state, "head").data(), embedding.data());
    for (const char* name : {"head", "untied"}) EXPECT_EQ(values_of(tensor_in(state, name)), iota(4));
    EXPECT_EQ(values_of(tensor_in(state, "norm49")), Ints{49});
  });
}

TEST_CASE("a prefetch gathers in place while the group goes on, and outlives its handles") {
  on_ranks(2, [](const World& world) {
    constexpr int64_t kHalf = 300'000;
    const int64_t first = world.rank().value() * kHalf;
    const Tensor whole = VALUE(world.empty({2 * kHalf}, DType::int64));
    const Tensor shard = VALUE(whole.narrow(0, first, kHalf));
    EXPECT_OK(shard.copy_from(tensor_of(world, iota(kHalf, first), {kHalf})));
    StateDict to = {{"w", whole}};
    const StateDict from = {{"w", Pieces{whole.shape(), DType::int64, {{{first}, shard}}}}};
    const Work work = VALUE(VALUE(Transfer::create(world.group(), from, to)).start());
    const Tensor ones = tensor_of(world, {1}, {1});
    EXPECT_OK(world.group().all_reduce(ones));
    EXPECT_OK(work.wait());
    EXPECT_EQ(values_of(ones), Ints{2});
    EXPECT_EQ(values_of(whole), iota(2 * kHalf));
  });
}

// Rank `sender` has `source`, and the other rank wants it in `target`.
Transfer one_way(const World& world, int sender, const Tensor& source, const Tensor& target) {
  StateDict from, to;
  const bool sends = world.rank().value() == sender;
  (sends ? from : to)["w"] = sends ? source : target;
  return VALUE(Transfer::create(world.group(), from, to));
}

TEST_CASE("run comes after what the group has started") {
  on_ranks(2, [](const World& world) {
    const bool first = world.rank().value() == 0;
    const auto column = [&](int64_t value) { return VALUE(tensor_of(world, Ints(4, value), {2, 2}).narrow(1, 0, 1)); };
    const Tensor relayed = column(0), result = column(0);
    const Transfer there = one_way(world, 0, column(7), relayed);
    const Transfer back = one_way(world, 1, relayed, result);
    if (first) absl::SleepFor(absl::Milliseconds(50));
    const Work work = VALUE(there.start());
    EXPECT_OK(back.run());
    EXPECT_OK(work.wait());
    if (first) EXPECT_EQ(values_of(result), Ints{7, 7});
  });
}

TEST_CASE("two transfers that look alike cannot be swapped", "[cpu]") {
  require_all_ok(run_ranks({2}, [](const World& world) {
    const Tensor tensor = tensor_of(world, {1}, {1});
    const Transfer both[] = {one_way(world, 0, tensor, tensor), one_way(world, 0, tensor, tensor)};
    absl::Status status = both[world.rank().value()].run();
    status.Update(world.close());
    EXPECT_ERROR(status, kFailedPrecondition, "disagree");
  }));
}

TEST_CASE("a Partial target may not be its own source") {
  on_ranks(2, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 2}}));
    const auto term = [&] { return VALUE(DTensor::from_local(tensor_of(world, {1}, {1}), mesh, {Partial{}}, {1})); };
    const StateDict from = {{"w", term()}};
    StateDict to = world.rank().value() == 1 ? from : StateDict{{"w", term()}};
    EXPECT_ERROR(Transfer::create(world.group(), from, to), kInvalidArgument, "shares memory");
  });
}

TEST_CASE("the Partial terms of two worlds are not mixed") {
  on_ranks(4, [](const World& both) {
    const int rank = both.rank().value();
    const auto share = [&](const std::string& mine) {
      return VALUE(both.group().all_gather_bytes(mine))[rank / 2 * 2];
    };
    const World side = VALUE(World::connect(share, GlobalRank(rank % 2), 2, {.device = both.device()}));
    const DeviceMesh mesh = VALUE(DeviceMesh::create(side, {{"tp", 2}}));
    const Tensor term = tensor_of(side, {Ints{1, 9, 6, 4}[rank]}, {1});
    StateDict to = {{"w", meta_of({1})}};
    EXPECT_OK(
        VALUE(Transfer::create(both.group(), {{"w", VALUE(DTensor::from_local(term, mesh, {Partial{}}, {1}))}}, to))
            .run());
    EXPECT_EQ(values_of(tensor_in(to, "w")), Ints{10});
    EXPECT_OK(side.close());
  });
}

TEST_CASE("a transfer that cannot be made fails on every rank and changes nothing") {
  on_ranks(3, [](const World& world) {
    const int rank = world.rank().value();
    const Tensor values = tensor_of(world, iota(6), {6});
    const Tensor untouched = meta_of({6});
    // Rank 0 holds `source`, rank 1 looks on, and rank 2 wants `target`.
    const auto create = [&](const AnyTensor& source, const AnyTensor& target, const char* name = "w",
                            const TransferOptions& options = {}) {
      StateDict from, to;
      if (rank == 0) from = {{"fine", values}, {"w", source}};
      if (rank == 2) to = {{"fine", untouched}, {name, target}};
      return Transfer::create(world.group(), from, to, options);
    };
    const Pieces front{{6}, DType::int64, {{{0}, VALUE(values.narrow(0, 0, 4))}}};
    const Tensor first_again = VALUE(Tensor::view(values.data(), {6}, DType::int64, world.device(), {0}));
    EXPECT_ERROR(create(values, meta_of({5})), kFailedPrecondition, "\"w\"", "int64[5]", "int64[6] on global rank 0");
    EXPECT_ERROR(create(values, meta_of({6}, DType::float32), "w", {.cast = true}), kFailedPrecondition,
                 "floating-point");
    EXPECT_ERROR(create(values, meta_of({6}), "typo"), kNotFound, "global rank 2", "\"typo\"");
    EXPECT_ERROR(create(front, meta_of({6})), kNotFound, "\"w\"", "no member holds [4:6]");
    EXPECT_ERROR(create(meta_of({6}), meta_of({6})), kFailedPrecondition, "global rank 0", "\"w\"", "meta tensor");
    EXPECT_ERROR(create(Pieces{{6}, DType::int64, {{{1}, values}}}, values), kInvalidArgument, "does not fit");
    EXPECT_ERROR(create(values, first_again), kInvalidArgument, "overlaps itself");
    EXPECT_ERROR(create(values, Pieces{{6}, DType::int64, {front.pieces[0], {{1}, front.pieces[0].tensor}}}),
                 kInvalidArgument, "shares memory");
    EXPECT_ERROR(create(values, Tensor()), kInvalidArgument, "default-constructed");
    EXPECT_ERROR(create(values, values, "w", {.scratch_bytes = rank == 0 ? 8 : 1 << 20}), kInvalidArgument,
                 "scratch_bytes is too small");
    EXPECT_ERROR(Transfer().run(), kInvalidArgument, "default-constructed");
    EXPECT(untouched.device().is_meta());

    StateDict to = {{"w", meta_of({6})}};
    EXPECT_ERROR(Transfer::create(world.group(), {{"w", rank == 1 ? front.pieces[0].tensor : values}}, to),
                 kFailedPrecondition, "int64[6] on global rank 0", "int64[4] on global rank 1");
    run_counted(world, VALUE(create(values, meta_of({6}))));
    if (rank == 2) EXPECT_EQ(values_of(untouched), iota(6));
  });
}

}  // namespace
}  // namespace meshcomm::test
