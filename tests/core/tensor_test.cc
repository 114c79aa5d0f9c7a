#include <random>
#include <set>
#include <unordered_set>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/overlap.h"
#include "tests/support/catch.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

Tensor counting(Dims shape) {
  const int64_t count = VALUE(Tensor::empty(shape, DType::int64, Device::meta())).numel();
  return VALUE(Tensor::from_vector(iota(count), shape));
}

// The model: each element's offset, in row-major order, by plain indexing.
Ints offsets(const Tensor& tensor, const Tensor& base) {
  Ints all = {static_cast<int64_t*>(tensor.data()) - static_cast<int64_t*>(base.data())};
  for (size_t dim = 0; dim < tensor.shape().size(); ++dim) {
    Ints longer;
    for (const int64_t offset : all) {
      for (int64_t index = 0; index < tensor.shape()[dim]; ++index)
        longer.push_back(offset + index * tensor.strides()[dim]);
    }
    all = longer;
  }
  return all;
}

Tensor random_view(Tensor tensor, std::mt19937& random) {
  for (int step = 0; step < 3; ++step) {
    const int dim = static_cast<int>(random() % tensor.shape().size());
    const int64_t start = random() % tensor.shape()[dim];
    tensor = VALUE(random() % 2 == 0 ? tensor.transpose(dim, -1)
                                     : tensor.narrow(dim, start, 1 + random() % (tensor.shape()[dim] - start)));
  }
  return tensor;
}

TEST_CASE("views show the same storage") {
  const Tensor matrix = counting({2, 3});
  EXPECT_EQ(values_of(VALUE(matrix.transpose(0, 1))), Ints{0, 3, 1, 4, 2, 5});
  EXPECT_EQ(values_of(VALUE(matrix.narrow(-1, 1, 2))), Ints{1, 2, 4, 5});
  EXPECT_EQ(VALUE(matrix.reshape({-1, 2})).shape(), Shape{3, 2});
  EXPECT_OK(VALUE(matrix.narrow(1, 2, 1)).copy_from(VALUE(Tensor::from_vector<int64_t>({7, 8}, {2, 1}))));
  EXPECT_EQ(values_of(matrix), Ints{0, 1, 7, 3, 4, 8});
  CHECK(VALUE(matrix.to(Device::cpu())).data() == matrix.data());
  CHECK(to_string(VALUE(matrix.to(Device::meta()))) == "int64[2,3] on meta");
}

TEST_CASE("random views read, copy, reshape and overlap as plain indexing says") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const Tensor base = counting({2, 4, 1, trial % 50 == 0 ? 40 : 3, trial % 50 == 0 ? 35 : 4});
    const Tensor view = random_view(base, random);
    const Ints mine = offsets(view, base);
    EXPECT_EQ(values_of(view), mine);

    const Tensor other = random_view(base, random);
    const Ints theirs = offsets(other, base);
    const std::set<int64_t> lookup(mine.begin(), mine.end());
    EXPECT_EQ(internal::overlap(*internal::TensorAccess::state(view), *internal::TensorAccess::state(other)),
              std::any_of(theirs.begin(), theirs.end(), [&](int64_t offset) { return lookup.contains(offset); }));

    // A reshape to two dims is a view exactly when both step evenly.
    const int64_t columns = 1 + random() % 6;
    if (view.numel() % columns == 0) {
      const int64_t across = columns > 1 ? mine[1] - mine[0] : 0;
      const int64_t down = view.numel() > columns ? mine[columns] - mine[0] : 0;
      bool even = across >= 0 && down >= 0;
      for (int64_t at = 0; at < view.numel(); ++at)
        even &= mine[at] == mine[0] + at / columns * down + at % columns * across;
      const absl::StatusOr<Tensor> reshaped = view.reshape({-1, columns});
      EXPECT_EQ(reshaped.ok(), even);
      if (even) EXPECT_EQ(values_of(*reshaped), mine);
    }

    EXPECT_OK(view.copy_from(VALUE(Tensor::from_vector(iota(view.numel(), -100'000), view.shape()))));
    Ints expected = iota(base.numel());
    for (int64_t at = 0; at < view.numel(); ++at) expected[mine[at]] = at - 100'000;
    EXPECT_EQ(values_of(base), expected);
  }
}

TEST_CASE("a view of short rows that outgrows the cache is packed exactly") {
  const Tensor base = counting({2, 33'000, 35});
  const Tensor view = VALUE(VALUE(base.narrow(1, 1, 32'999)).narrow(2, 1, 33));
  const Ints packed = values_of(view);
  int64_t wrong = 0;
  for (int64_t at = 0; at < view.numel(); ++at) {
    const int64_t row = at / 33;
    wrong += packed[at] != (row + row / 32'999 + 1) * 35 + at % 33 + 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("rows that are copied past the cache arrive exactly, and leave the gaps between them alone") {
  const absl::Cleanup restore = [found = internal::memory_traits] { internal::memory_traits = found; };
  internal::memory_traits.usable_cache_bytes = 0;
  internal::memory_traits.gains_from_wide_rows = GENERATE(false, true);
  internal::memory_traits.gains_from_straight_rows = GENERATE(false, true);
  std::mt19937 random(1);
  const auto draw = [&](int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(random); };
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t planes = draw(1, 3), rows = draw(1, 40), row = trial % 4 == 0 ? 64 * draw(1, 17) : draw(50, 1100);
    const int64_t to_stride = row + draw(0, 1) * draw(1, 130), from_stride = row + draw(0, 1) * draw(1, 130);
    const int64_t start = draw(0, 63);
    INFO(planes << " planes of " << rows << " rows of " << row << ", from a stride of " << from_stride << " to one of "
                << to_stride);
    // A row is left out after each plane.
    const int64_t all_rows = planes * (rows + 1);
    std::vector<uint8_t> source(all_rows * from_stride), target(start + all_rows * to_stride, 0xff);
    std::generate(source.begin(), source.end(), [&] { return random() % 0xff; });
    std::vector<uint8_t> expected = target;
    for (int64_t at = 0; at < all_rows; ++at) {
      if (at % (rows + 1) < rows) std::copy_n(&source[at * from_stride], row, &expected[start + at * to_stride]);
    }

    const auto view = [&](uint8_t* data, int64_t stride) {
      return VALUE(
          Tensor::view(data, {planes, rows, row}, DType::uint8, Device::cpu(), {(rows + 1) * stride, stride, 1}));
    };
    EXPECT_OK(view(&target[start], to_stride).copy_from(view(source.data(), from_stride)));
    EXPECT(target == expected);
  }
}

TEST_CASE("a view keeps its owner alive") {
  auto owner = std::make_shared<Ints>(iota(4));
  const std::weak_ptr<Ints> watcher = owner;
  Tensor half = VALUE(VALUE(Tensor::view(owner->data(), {4}, DType::int64, Device::cpu(), {}, owner)).narrow(0, 2, 2));
  owner.reset();
  EXPECT_EQ(values_of(half), Ints{2, 3});
  half = {};
  CHECK(watcher.expired());
}

TEST_CASE("vectors of each C++ type go in and out") {
  EXPECT_EQ(values_of<bool>(VALUE(Tensor::from_vector<bool>({true, false}, {2}))), std::vector{true, false});
  CHECK(VALUE(Tensor::from_vector<int>({1}, {})).dtype() == DType::int32);
  CHECK(VALUE(Tensor::from_vector<uint16_t>({}, {0, 3})).dtype() == DType::uint16);
  CHECK(VALUE(Tensor::from_vector<std::complex<double>>({{1, 2}}, {1})).nbytes() == 16);
}

TEST_CASE("bad tensors are refused with the cause") {
  const Tensor matrix = counting({2, 3});
  void* const data = matrix.data();
  const Tensor meta = VALUE(matrix.to(Device::meta()));
  EXPECT_ERROR(Tensor::empty({2, -1}, DType::int8), kInvalidArgument, "[2,-1]", "negative");
  EXPECT_ERROR(Tensor::empty({1LL << 40, 1LL << 40, 0}, DType::int8), kResourceExhausted, "2^58");
  EXPECT_ERROR(Tensor::empty(Ints(65, 1), DType::int8), kResourceExhausted, "65 dims");
  EXPECT_ERROR(Tensor::empty({1}, static_cast<DType>(40)), kInvalidArgument, "DType(40)");
  EXPECT_ERROR(Tensor::view(nullptr, {1}, DType::int8, Device::cpu()), kInvalidArgument, "null");
  EXPECT_ERROR(Tensor::view(data, {2, 3}, DType::int8, Device::cpu(), {1}), kInvalidArgument, "strides [1]");
  EXPECT_ERROR(Tensor::view(data, {2}, DType::int8, Device::cpu(), {-1}), kInvalidArgument, "negative");
  EXPECT_ERROR(Tensor::view(data, {9}, DType::int8, Device::cpu(), {1LL << 62}), kInvalidArgument, "address space");
  EXPECT_ERROR(Tensor::from_vector<int>({1, 2}, {3}), kInvalidArgument, "3 values, not 2");
  EXPECT_ERROR(matrix.narrow(2, 0, 1), kInvalidArgument, "dim 2", "[2,3]");
  EXPECT_ERROR(matrix.narrow(1, 2, 2), kInvalidArgument, "do not fit");
  EXPECT_ERROR(matrix.reshape({4, -1}), kInvalidArgument, "6 elements");
  EXPECT_ERROR(VALUE(matrix.transpose(0, 1)).reshape({6}), kInvalidArgument, "cannot be viewed");
  EXPECT_ERROR(matrix.copy_from(counting({3, 2})), kInvalidArgument, "int64[3,2]", "int64[2,3]");
  EXPECT_ERROR(matrix.copy_from(meta), kFailedPrecondition, "source is a meta tensor");
  EXPECT_ERROR(VALUE(matrix.narrow(1, 0, 2)).copy_from(VALUE(matrix.narrow(1, 1, 2))), kInvalidArgument, "overlaps");
  EXPECT_ERROR(matrix.to_vector<float>(), kInvalidArgument, "int64, not float32");
  EXPECT_ERROR(Tensor().reshape({}), kInvalidArgument, "default-constructed");
}

TEST_CASE("value types compare, hash and print") {
  CHECK(std::unordered_set<Rank>{GlobalRank(1), GroupRank(1), GlobalRank(1)}.size() == 2);
  CHECK(std::unordered_set<Device>{Device::cpu(), Device::meta(), Device::cuda(0), Device::cuda(0)}.size() == 3);
  CHECK(to_string(GroupRank(3)) + to_string(Device::cuda(1)) + to_string(ReduceOp::avg) == "GroupRank(3)cuda:1avg");
  for (const DType dtype : kAllDTypes) CHECK(VALUE(parse_dtype(to_string(dtype))) == dtype);
  CHECK(VALUE(parse_dtype(" torch.BF16\r\n")) == DType::bfloat16);
  EXPECT_ERROR(parse_dtype("int4"), kInvalidArgument, "\"int4\"", "float32");
}

}  // namespace
}  // namespace meshcomm::test
