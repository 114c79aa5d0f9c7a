// Real PyTorch tensors through collectives and a DTensor, checked by PyTorch's own arithmetic.
// scripts/extras/libtorch builds it and runs it on 3 ranks.
#include <ATen/DLConvertor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <iostream>

#include "meshcomm/core/dlpack.h"
#include "meshcomm/meshcomm.h"

namespace {

using namespace meshcomm;

void require(const absl::Status& status) { TORCH_CHECK(status.ok(), status.ToString()); }

Tensor ours(const at::Tensor& tensor) { return from_dlpack(at::toDLPack(tensor)).value(); }
at::Tensor theirs(const Tensor& tensor) { return at::fromDLPack(to_dlpack(tensor).value()); }
at::Tensor counting(int64_t rows, int64_t columns) {
  return at::arange(rows * columns, at::kFloat).view({rows, columns});
}

void every_dtype_goes_there_and_back(const World& world) {
  for (const at::ScalarType type : {at::kBool, at::kChar, at::kByte, at::kShort, at::kUInt16, at::kInt, at::kUInt32,
                                    at::kLong, at::kUInt64, at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kHalf,
                                    at::kBFloat16, at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble}) {
    const at::Tensor tensor = (counting(3, 4) * world.rank().value()).to(type).t();
    require(world.group().broadcast(ours(tensor), GlobalRank(1)));
    const at::Tensor back = theirs(ours(tensor));
    TORCH_CHECK(back.scalar_type() == type && back.data_ptr() == tensor.data_ptr() &&
                back.strides() == tensor.strides());
    TORCH_CHECK(back.to(at::kComplexDouble).equal(counting(3, 4).to(type).t().to(at::kComplexDouble)), type);
  }
}

void collectives_work_in_place_on_views(const World& world) {
  using View = at::Tensor (*)(const at::Tensor&);
  const View views[] = {[](const at::Tensor& base) { return base; },
                        [](const at::Tensor& base) { return base.t(); },
                        [](const at::Tensor& base) { return base.slice(0, 1, 300, 2).slice(1, 5, 90, 3); },
                        [](const at::Tensor& base) {
                          return base.view({30, 10, 100}).permute({2, 0, 1});
                        },
                        [](const at::Tensor& base) { return base.diagonal(); },
                        [](const at::Tensor& base) { return base[7][3]; },
                        [](const at::Tensor& base) { return base.narrow(1, 4, 0); }};
  for (const View view : views) {
    const at::Tensor base = counting(300, 100), expected = base.clone();
    view(expected).mul_(world.size());
    require(world.group().all_reduce(ours(view(base))));
    TORCH_CHECK(base.equal(expected), view(base).strides());
  }

  const at::Tensor repeated = (counting(1, 1) + world.rank().value()).expand({1, 5});
  const at::Tensor gathered = at::zeros({5, world.size()}).t();
  require(world.group().all_gather(ours(repeated), ours(gathered)));
  TORCH_CHECK(gathered.equal(counting(world.size(), 1).expand({world.size(), 5})));
  TORCH_CHECK(absl::IsInvalidArgument(world.group().all_reduce(ours(repeated))));
}

void a_dtensor_holds_their_memory(const World& world) {
  const int rank = world.rank().value();
  const DeviceMesh mesh = DeviceMesh::create(world, {{"tp", -1}}).value();
  const at::Tensor whole = counting(7, 11).t();
  const at::Tensor my_rows = whole.chunk(world.size(), 0)[rank];
  const DTensor rows = DTensor::from_local(ours(my_rows), mesh, {Shard{0}}, {11, 7}).value();
  TORCH_CHECK(theirs(rows.to_local().value()).data_ptr() == my_rows.data_ptr());
  TORCH_CHECK(theirs(rows.full_tensor().value()).equal(whole));

  const at::Tensor my_columns = at::zeros({7, 11}).t().chunk(world.size(), 1)[rank];
  require(DTensor::from_local(ours(my_columns), mesh, {Shard{1}}, {11, 7}).value().copy_from(rows));
  TORCH_CHECK(my_columns.equal(whole.chunk(world.size(), 1)[rank]));

  // A row-parallel product, on a shard that only PyTorch's handle keeps alive.
  const at::Tensor shard = theirs(DTensor::distribute(ours(whole), mesh, {Shard{0}}).value().to_local().value());
  const at::Tensor term = counting(2, 11).chunk(world.size(), 1)[rank].mm(shard);
  const DTensor product = DTensor::from_local(ours(term), mesh, {Partial{}}, {2, 7}).value();
  TORCH_CHECK(theirs(product.full_tensor().value()).equal(counting(2, 11).mm(whole)));
}

void their_tensor_lives_as_long_as_our_view() {
  const at::Tensor tensor = at::zeros({2, 2});
  Tensor view = ours(tensor);
  TORCH_CHECK(tensor.storage().use_count() + tensor.use_count() > 2);
  view = {};
  TORCH_CHECK(tensor.storage().use_count() + tensor.use_count() == 2);
}

}  // namespace

int main() {
  const Allocator allocator = [](int64_t bytes, Device, Stream) {
    const at::Tensor block = at::zeros({bytes}, at::kByte);
    return std::shared_ptr<void>(block.data_ptr(), [block](void*) {});
  };
  for (const Allocator* choice : {static_cast<const Allocator*>(nullptr), &allocator}) {
    const World world =
        World::from_env({.device = Device::cpu(), .timeout = absl::Seconds(60), .allocator = choice}).value();
    every_dtype_goes_there_and_back(world);
    collectives_work_in_place_on_views(world);
    a_dtensor_holds_their_memory(world);
    require(world.close());
  }
  their_tensor_lives_as_long_as_our_view();
  std::cout << "passed\n";
}
