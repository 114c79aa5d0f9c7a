#include "meshcomm/core/dlpack.h"

#include <dlpack/dlpack.h>

#include <cstring>

#include "tests/support/catch.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

// Another framework's int64[2,3] over 0, 1, 2, ..., which counts the calls of its deleter.
struct Foreign {
  Foreign() {
    managed.dl_tensor = {values.data(), {kDLCPU, 0}, 2, {kDLInt, 64, 1}, shape, nullptr, 0};
    managed.manager_ctx = this;
    managed.deleter = [](DLManagedTensor* self) { ++static_cast<Foreign*>(self->manager_ctx)->deletions; };
  }
  Foreign(const Foreign&) = delete;
  void set_device_type(int32_t type) { std::memcpy(&managed.dl_tensor.device.device_type, &type, sizeof(type)); }

  Ints values = iota(12);
  int64_t shape[2] = {2, 3};
  DLManagedTensor managed;
  int deletions = 0;
};

TEST_CASE("a DLPack tensor is viewed where it lies, and deleted with its last view", "[cpu]") {
  Foreign foreign;
  Tensor whole = VALUE(from_dlpack(&foreign.managed));
  CHECK(whole.data() == foreign.values.data());
  CHECK(values_of(whole) == iota(6));
  Tensor row = VALUE(whole.narrow(0, 1, 1));
  whole = {};
  CHECK(foreign.deletions == 0);
  row = {};
  CHECK(foreign.deletions == 1);
}

TEST_CASE("DLPack's offsets, strides, devices and null fields are understood", "[cpu]") {
  Foreign foreign;
  DLTensor& source = foreign.managed.dl_tensor;
  foreign.managed.deleter = nullptr;
  const auto imported = [&] { return VALUE(from_dlpack(&foreign.managed)); };
  int64_t strides[] = {1, 4};
  source.strides = strides;
  source.byte_offset = 2 * sizeof(int64_t);
  CHECK(values_of(imported()) == Ints{2, 6, 10, 3, 7, 11});

  foreign.shape[0] = 1;
  strides[0] = -12;
  CHECK(values_of(imported()) == Ints{2, 6, 10});

  for (const auto& [type, device] : {std::pair{2, Device::cuda(1)}, {3, Device::cpu()}, {13, Device::cuda(1)}}) {
    foreign.set_device_type(type);
    source.device.device_id = 1;
    CHECK(imported().device() == device);
  }

  source = {foreign.values.data() + 7, {kDLCPU, 0}, 0, source.dtype, nullptr, nullptr, 0};
  CHECK(values_of(imported()) == Ints{7});

  foreign.shape[0] = 0;
  source = {nullptr, {kDLCPU, 0}, 2, source.dtype, foreign.shape, nullptr, 8};
  CHECK(imported().shape() == Shape{0, 3});
}

TEST_CASE("a DLPack tensor that cannot be viewed is refused by name, and still deleted once", "[cpu]") {
  int64_t backwards[] = {-3, 1};
  const std::pair<const char*, std::function<void(Foreign&, DLTensor&)>> faults[] = {
      {"4 lanes", [](Foreign&, DLTensor& source) { source.dtype.lanes = 4; }},
      {"code 8, 8 bits",
       [](Foreign&, DLTensor& source) {
         source.dtype = {8, 8, 1};
       }},
      {"4 bits", [](Foreign&, DLTensor& source) { source.dtype.bits = 4; }},
      {"device type 17", [](Foreign& foreign, DLTensor&) { foreign.set_device_type(17); }},
      {"ndim is -1", [](Foreign&, DLTensor& source) { source.ndim = -1; }},
      {"no shape", [](Foreign&, DLTensor& source) { source.shape = nullptr; }},
      {"null data", [](Foreign&, DLTensor& source) { source.data = nullptr; }},
      {"negative", [&](Foreign&, DLTensor& source) { source.strides = backwards; }}};
  for (const auto& [words, spoil] : faults) {
    Foreign foreign;
    spoil(foreign, foreign.managed.dl_tensor);
    EXPECT_ERROR(from_dlpack(&foreign.managed), kInvalidArgument, "from_dlpack", words);
    CHECK(foreign.deletions == 1);
  }
  EXPECT_ERROR(from_dlpack(nullptr), kInvalidArgument, "null");
  EXPECT_ERROR(to_dlpack(Tensor()), kInvalidArgument, "default-constructed");
  EXPECT_ERROR(to_dlpack(VALUE(Tensor::empty({2}, DType::int8, Device::meta()))), kFailedPrecondition, "no storage");
}

TEST_CASE("an exported tensor has DLPack's codes, real strides and no offset", "[cpu]") {
  const int codes[] = {6, 0, 1, 0, 1, 0, 1, 0, 1, 10, 12, 2, 4, 2, 2, 5, 5};
  for (size_t at = 0; at < std::size(kAllDTypes); ++at) {
    const Tensor whole = VALUE(Tensor::empty({4, 5}, kAllDTypes[at]));
    const Tensor view = VALUE(VALUE(whole.narrow(1, 2, 3)).transpose(0, 1));
    DLManagedTensor* const managed = VALUE(to_dlpack(view));
    const DLTensor& sent = managed->dl_tensor;
    CHECK(Ints{sent.dtype.code, sent.dtype.bits, sent.dtype.lanes} == Ints{codes[at], 8 * size_of(view.dtype()), 1});
    CHECK(Ints{sent.ndim, sent.shape[0], sent.shape[1], sent.strides[0], sent.strides[1]} == Ints{2, 3, 4, 1, 5});
    CHECK((sent.data == view.data() && sent.byte_offset == 0 && sent.device.device_type == kDLCPU));
    CHECK(VALUE(from_dlpack(managed)).dtype() == view.dtype());
  }
  CHECK(VALUE(from_dlpack(VALUE(to_dlpack(VALUE(Tensor::empty({0, 2}, DType::int8)))))).data() == nullptr);
}

TEST_CASE("an exported tensor keeps its storage until the receiver deletes it", "[cpu]") {
  Foreign foreign;
  DLManagedTensor* const managed = VALUE(to_dlpack(VALUE(from_dlpack(&foreign.managed))));
  CHECK(foreign.deletions == 0);
  managed->deleter(managed);
  CHECK(foreign.deletions == 1);
}

TEST_CASE("a collective on a strided DLPack tensor writes into its owner's memory") {
  on_ranks(2, [](const World& world) {
    const Tensor owned = tensor_of(world, iota(6), {2, 3});
    const Tensor column = VALUE(from_dlpack(VALUE(to_dlpack(VALUE(owned.narrow(1, 1, 1))))));
    EXPECT_EQ(column.device(), world.device());
    EXPECT_OK(world.group().all_reduce(column));
    EXPECT_EQ(values_of(owned), Ints{0, 2, 2, 3, 8, 5});
  });
}

}  // namespace
}  // namespace meshcomm::test
