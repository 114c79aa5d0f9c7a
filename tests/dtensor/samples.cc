#include "tests/dtensor/samples.h"

#include "meshcomm/dtensor/transfer_state.h"

#include <algorithm>

namespace meshcomm::test {
namespace {

// The value of an element at `coordinate`, once the Partials of the first `dims` mesh dims are reduced.
double value_at(const Layout& layout, int64_t element, std::vector<int> coordinate, size_t dims) {
  if (dims == 0) {
    int64_t term = 0;
    for (size_t dim = 0; dim < coordinate.size(); ++dim) {
      if (std::holds_alternative<Partial>(layout.placements()[dim])) term = term * 5 + coordinate[dim];
    }
    const auto size = static_cast<double>(layout.grid().ranks().size());
    const bool multiplies =
        std::count(layout.placements().begin(), layout.placements().end(), Placement(Partial{ReduceOp::product})) > 0;
    return size * static_cast<double>(multiplies ? (element + term) % 3 + 1 : (element * 7 + term * 31) % 1009 - 500);
  }
  const auto* partial = std::get_if<Partial>(&layout.placements()[dims - 1]);
  if (partial == nullptr) return value_at(layout, element, coordinate, dims - 1);
  const int count = layout.grid().dims()[dims - 1].size;
  double total = 0;
  for (int index = 0; index < count; ++index) {
    coordinate[dims - 1] = index;
    const double term = value_at(layout, element, coordinate, dims - 1);
    const double results[] = {total + term, total * term, std::min(total, term), std::max(total, term), total + term};
    total = index == 0 ? term : results[static_cast<int>(partial->reduce)];
  }
  return partial->reduce == ReduceOp::avg ? total / count : total;
}

}  // namespace

DeviceMesh random_mesh(const World& world, Random& shared) {
  const RankGrid grid = random_grid(shared, world.size());
  DeviceMesh mesh = VALUE(
      DeviceMesh::create(world, {grid.dims().begin(), grid.dims().end()}, {grid.ranks().begin(), grid.ranks().end()}));
  if (pick(shared, 0, 2) > 0) return mesh;
  std::vector<std::string> names;
  for (const MeshDim& dim : grid.dims()) names.insert(names.begin(), dim.name);
  return VALUE(mesh.slice(names));
}

std::vector<ReduceOp> random_ops(Random& shared) {
  const int kind = pick(shared, 0, 9);
  if (kind > 4) return {};
  if (kind == 4) return {ReduceOp::sum, ReduceOp::avg};
  return {static_cast<ReduceOp>(kind)};
}

bool has_partial(const Layout& layout) {
  return std::any_of(layout.placements().begin(), layout.placements().end(),
                     [](const Placement& placement) { return std::holds_alternative<Partial>(placement); });
}

Tensor blank_tensor(const World& world, Dims shape, Random& own) {
  const int kind = shape.empty() ? 0 : pick(own, 0, 3);
  Shape stored(shape.begin(), shape.end());
  if (kind == 1) std::swap(stored.front(), stored.back());
  if (kind == 2) stored.back() += 3;
  Tensor storage = tensor_of(world, std::vector<double>(product(stored), -12345), stored);
  if (kind == 1) return VALUE(storage.transpose(0, -1));
  return kind == 2 ? VALUE(storage.narrow(-1, 1, shape.back())) : storage;
}

DTensor blank_dtensor(const DeviceMesh& mesh, const Layout& layout, Random& own) {
  if (!mesh.coordinate()) return VALUE(DTensor::meta(mesh, layout.placements(), layout.shape(), DType::float64));
  const Tensor local = blank_tensor(mesh.world(), VALUE(layout.local_shape(mesh.world().rank())), own);
  return VALUE(DTensor::from_local(local, mesh, layout.placements(), layout.shape()));
}

Sample sample_of(const DeviceMesh& mesh, const Layout& layout, Random& own) {
  Sample sample{blank_dtensor(mesh, layout, own)};
  const size_t dims = layout.placements().size();
  for (const int64_t element : iota(product(layout.shape()))) {
    sample.whole.push_back(value_at(layout, element, std::vector<int>(dims), dims));
  }
  if (!mesh.coordinate()) return sample;
  const Held held = held_by(layout, mesh.world().rank());
  std::vector<double> values;
  values.reserve(held.elements.size());
  for (const int64_t element : held.elements) values.push_back(value_at(layout, element, *mesh.coordinate(), 0));
  EXPECT_OK(VALUE(sample.tensor.to_local()).copy_from(tensor_of(mesh.world(), values, held.shape)));
  return sample;
}

void expect_values(const DTensor& tensor, const std::vector<double>& whole) {
  if (!tensor.mesh().coordinate()) return;
  EXPECT_EQ(values_of<double>(VALUE(tensor.full_tensor())), whole);
  if (has_partial(tensor.layout())) return;
  std::vector<double> expected;
  for (const int64_t element : held_by(tensor.layout(), tensor.mesh().world().rank()).elements) {
    expected.push_back(whole[element]);
  }
  EXPECT_EQ(values_of<double>(VALUE(tensor.to_local())), expected);
}

int64_t scratch_of(const Transfer& transfer) {
  const std::vector<Tensor>& tensors = internal::TransferState::of(transfer)->pipeline().tensors;
  return tensors[0].nbytes() + tensors[1].nbytes();
}

internal::Traffic run_counted(const World& world, const Transfer& transfer, bool started) {
  const internal::Traffic before = internal::GroupAccess::traffic(world);
  EXPECT_OK(started ? VALUE(transfer.start()).wait() : transfer.run());
  const internal::Traffic after = internal::GroupAccess::traffic(world);
  EXPECT_EQ(after.bytes_received - before.bytes_received, transfer.bytes_received());
  return {after.bytes_sent - before.bytes_sent, transfer.bytes_received(), after.collectives - before.collectives,
          after.point_to_point - before.point_to_point};
}

}  // namespace meshcomm::test
