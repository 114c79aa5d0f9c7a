// Which operations a Transfer issues, and between whom, as counted at the Communicator seam.
#include "tests/dtensor/samples.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

// Tensors that go from one placement to another on one mesh.
struct Model {
  void add(const DeviceMesh& mesh, const char* before, const char* after, const Shape& shape, Random& own) {
    const std::string name = "w" + std::to_string(from.size());
    const Sample sample = sample_of(mesh, VALUE(Layout::create(mesh.grid(), placed(before), shape)), own);
    from[name] = sample.tensor;
    to[name] = blank_dtensor(mesh, VALUE(Layout::create(mesh.grid(), placed(after), shape)), own);
    wholes[name] = sample.whole;
  }

  void check() const {
    for (const auto& [name, tensor] : to) expect_values(std::get<DTensor>(tensor), wholes.at(name));
  }

  StateDict from, to;
  std::map<std::string, std::vector<double>> wholes;
};

TEST_CASE("a transfer with a named pattern is one collective, or as many as its scratch needs") {
  const int size = GENERATE(2, 3);
  on_ranks(size, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"fsdp", -1}}));
    Random own(world.rank().value());
    for (const auto& [before, after] : {std::pair("S(0)", "R"),
                                        {"S(1,segments=[3,4])", "R"},
                                        {"S(0)", "S(1)"},
                                        {"S(1)", "S(0,block=2)"},
                                        {"P(sum)", "S(0)"},
                                        {"P(max)", "S(1,segments=[3,4])"},
                                        {"P(avg)", "R"}}) {
      for (const bool is_tight : {false, true}) {
        const Context context(std::string(before) + " to " + after + (is_tight ? " in little scratch" : ""));
        Model model;
        for (const Shape& shape : {Shape{4, 7}, Shape{5, 7, 3}, Shape{13, 7}})
          model.add(mesh, before, after, shape, own);
        const TransferOptions options{.scratch_bytes = is_tight && world.rank().value() == 1 ? 1024 : 1 << 20};
        const Transfer transfer = VALUE(Transfer::create(world.group(), model.from, model.to, options));
        const internal::Traffic traffic = run_counted(world, transfer, pick(own, 0, 1) == 0);
        EXPECT_EQ(traffic.point_to_point, 0);
        is_tight ? EXPECT(traffic.collectives > 1) : EXPECT_EQ(traffic.collectives, 1);
        EXPECT(scratch_of(transfer) <= options.scratch_bytes);
        model.check();
      }
    }
  });
}

TEST_CASE("a layer's prefetch gathers large weights unpacked, and the small ones together") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"fsdp", 2}, {"tp", 2}}));
    const std::map<std::string, Shape> shapes = {
        {"up", {602, 300}}, {"down", {300, 602}}, {"bias", {602}}, {"norm", {300}}, {"gate", {2}}};
    for (const DType dtype : {DType::float32, DType::float64}) {
      StateDict from, to;
      std::map<std::string, std::vector<double>> wholes;
      for (const auto& [name, shape] : shapes) {
        const Ints numbers = iota(product(shape));
        const Tensor whole = tensor_of(world, wholes[name] = {numbers.begin(), numbers.end()}, shape);
        from[name] = VALUE(DTensor::distribute(whole, mesh, placed("S(0,order=1),S(0)")));
        to[name] = VALUE(DTensor::meta(mesh, placed("R,S(0)"), shape, dtype));
      }
      const bool casts = dtype == DType::float32;
      const TransferOptions options{.cast = casts, .scratch_bytes = casts ? 400 << 10 : 20 << 10};
      const Transfer transfer = VALUE(Transfer::create(VALUE(mesh.group("fsdp")), from, to, options));
      const internal::Traffic traffic = run_counted(world, transfer, true);
      EXPECT_EQ(traffic.collectives, 3);
      EXPECT_EQ(traffic.point_to_point, 0);
      for (const auto& [name, whole] : wholes) {
        const Tensor gathered = VALUE(full_tensor(to[name]));
        EXPECT(casts ? values_of<float>(gathered) == std::vector<float>(whole.begin(), whole.end())
                     : values_of<double>(gathered) == whole);
      }
    }
  });
}

TEST_CASE("what one member has and all the others want is broadcast, and tied weights once") {
  on_ranks(3, [](const World& world) {
    const bool is_root = world.rank().value() == 1;
    const std::vector<float> values = {1, 2, 3, 4, 5, 6};
    for (const bool root_wants_it : {false, true}) {
      const Tensor weight = VALUE(tensor_of(world, values, {3, 2}).transpose(0, 1));
      StateDict from, to;
      if (is_root) from = {{"embedding", weight}, {"head", weight}};
      for (const char* name : {"embedding", "head"}) {
        if (!is_root || root_wants_it) to[name] = meta_of({2, 3}, DType::float64);
      }
      const internal::Traffic traffic =
          run_counted(world, VALUE(Transfer::create(world.group(), from, to, {.cast = true})));
      EXPECT_EQ(traffic.collectives, 1);
      EXPECT_EQ(traffic.point_to_point, 0);
      EXPECT_EQ(traffic.bytes_received, is_root ? 0 : 6 * 4);
      for (const auto& [name, tensor] : to) {
        EXPECT_EQ(values_of<double>(std::get<Tensor>(tensor)), std::vector<double>{1, 3, 5, 2, 4, 6});
      }
    }
  });
}

TEST_CASE("a member with no tensors joins a collective on the others' device") {
  on_ranks(3, [](const World& world) {
    const int64_t rank = world.rank().value();
    Pieces row{{2, 2}, DType::int64, {}}, column = row;
    if (rank < 2) {
      row.pieces = {{{rank, 0}, VALUE(Tensor::from_vector(iota(2, 2 * rank), {1, 2}))}};
      column.pieces = {{{0, rank}, VALUE(Tensor::empty({2, 1}, DType::int64))}};
    }
    StateDict to = {{"w", column}};
    EXPECT_EQ(run_counted(world, VALUE(Transfer::create(world.group(), {{"w", row}}, to))).collectives, 1);
    if (rank < 2) EXPECT_EQ(values_of(column.pieces[0].tensor), Ints{rank, rank + 2});
  });
}

TEST_CASE("one transfer mixes collectives with sends for the tensors that fit none") {
  on_ranks(4, [](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", 2}, {"tp", 2}}));
    Random own(world.rank().value());
    Model model;
    model.add(mesh, "S(0),S(1)", "R,R", {6, 6}, own);
    model.add(mesh, "S(0),S(0)", "S(1),S(1)", {8, 8}, own);
    for (const char* before : {"R,S(0)", "P,P", "P,S(0)"}) model.add(mesh, before, "R,R", {6, 6}, own);
    model.add(mesh, "S(0),S(1)", "S(1),S(0)", {6, 6}, own);
    const internal::Traffic traffic = run_counted(world, VALUE(Transfer::create(world.group(), model.from, model.to)));
    EXPECT_EQ(traffic.collectives, 2);
    EXPECT(traffic.point_to_point > 0);
    model.check();
  });
}

}  // namespace
}  // namespace meshcomm::test
