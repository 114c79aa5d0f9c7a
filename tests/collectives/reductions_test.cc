#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/core/memory_traits.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

// One size for each path: inline, one phase, halves, two phases or mapped, and many rounds.
constexpr int64_t kCounts[] = {1, 67, 2001, 3001, 5001, 9001, 300'001};

Job on_cpu(int size) {
  Job job{size};
  job.options.device = Device::cpu();
  return job;
}

// Calls `check` with a CPU tensor of each size, in plain and in shared memory.
void for_each_path(const World& world, DType dtype, const std::function<void(const Tensor&)>& check) {
  for (const int64_t count : kCounts) {
    check(VALUE(Tensor::empty({count}, dtype)));
    check(VALUE(world.empty({count}, dtype)));
  }
}

template <typename T>
absl::Span<T> elements(const Tensor& tensor) {
  return {static_cast<T*>(tensor.data()), static_cast<size_t>(tensor.numel())};
}

TEST_CASE("avg in a group of one returns the input for every dtype and count") {
  on_ranks(1, [](const World& world) {
    for (const DType dtype : kAllDTypes) {
      for (const int64_t count : {0, 1, 7, 1000}) {
        const Tensor in = VALUE(world.empty({count}, dtype));
        const Tensor out = VALUE(world.empty({count}, dtype));
        const Bytes bytes = random_bytes(in.nbytes(), count);
        set_bytes(in, bytes);
        EXPECT_OK(world.group().all_reduce(in, ReduceOp::avg));
        EXPECT_OK(world.group().reduce_scatter(in, out, ReduceOp::avg));
        EXPECT_EQ(bytes_of(out), bytes);
      }
    }
  });
}

TEST_CASE("all ranks get the same bits, wherever in a cache line the tensor of each starts", "[cpu]") {
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  const bool halves = GENERATE(false, true);
  internal::memory_traits.gains_from_halved_conversions = halves;
  if (halves) internal::memory_traits.far_nanoseconds = INFINITY;
  on_ranks(on_cpu(GENERATE(2, 3)), [](const World& world) {
    const int rank = world.rank().value();
    for (const DType dtype : {DType::float8_e5m2, DType::float16, DType::bfloat16, DType::float32, DType::complex128}) {
      for_each_path(world, dtype, [&](const Tensor& whole) {
        const int64_t count = std::max<int64_t>(whole.numel() - 16, 0);
        const auto reduce_at = [&](int64_t start, const Bytes& input, ReduceOp op = ReduceOp::sum) {
          const Tensor tensor = VALUE(whole.narrow(0, count > 0 ? start : 0, count));
          set_bytes(tensor, input);
          EXPECT_OK(world.group().all_reduce(tensor, op));
          return tensor;
        };
        Bytes input = random_bytes(count * size_of(dtype), rank);
        for (uint8_t& byte : input) byte &= 0xbf;  // Finite in every dtype.
        const Bytes aligned = bytes_of(reduce_at(0, input));
        EXPECT(bytes_of(reduce_at(1 + 5 * rank, input)) == aligned);

        // Which of two NaNs is kept can depend on the loop that an element falls to.
        std::fill(input.begin(), input.end(), 0xff);
        for (size_t at = 0; at < input.size(); at += size_of(dtype)) input[at] -= rank;
        for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg, ReduceOp::product, ReduceOp::min, ReduceOp::max}) {
          if (dtype == DType::complex128 && (op == ReduceOp::min || op == ReduceOp::max)) continue;
          const Tensor result = reduce_at(5 * rank, input, op);
          const Bytes own = bytes_of(result);
          EXPECT_OK(world.group().broadcast(result, GroupRank(0)));
          EXPECT(bytes_of(result) == own);
        }
      });
    }
  });
}

TEST_CASE("a NaN on any one rank gives NaN on all, for min and max", "[cpu]") {
  on_ranks(on_cpu(3), [](const World& world) {
    for (const ReduceOp reduce : {ReduceOp::min, ReduceOp::max}) {
      for_each_path(world, DType::float32, [&](const Tensor& tensor) {
        const int rank = world.rank().value();
        int64_t at = 0;
        for (float& value : elements<float>(tensor)) value = at++ % 4 == rank ? NAN : static_cast<float>(rank);
        EXPECT_OK(world.group().all_reduce(tensor, reduce));
        at = 0;
        for (const float value : elements<float>(tensor)) {
          EXPECT(at++ % 4 < 3 ? std::isnan(value) : value == (reduce == ReduceOp::min ? 0 : 2));
        }
      });
    }
  });
}

TEST_CASE("the bfloat16 sum of 256, 1, 1, 1, 1 is 260 at every size", "[cpu]") {
  on_ranks(on_cpu(5), [](const World& world) {
    for_each_path(world, DType::bfloat16, [&](const Tensor& tensor) {
      const absl::Span<uint16_t> bits = elements<uint16_t>(tensor);
      std::fill(bits.begin(), bits.end(), world.rank() == GlobalRank(0) ? 0x4380 : 0x3f80);
      EXPECT_OK(world.group().all_reduce(tensor));
      EXPECT_EQ(std::count(bits.begin(), bits.end(), 0x4382), tensor.numel());
    });
  });
}

TEST_CASE("floats add in group order, to the same bits on every rank and path", "[cpu]") {
  on_ranks(on_cpu(3), [](const World& world) {
    const float by_global_rank[] = {1, 1e8, -1e8};
    const ProcessGroup one_last = VALUE(world.new_group(global_ranks({1, 2, 0})));
    for (const auto& [group, sum] : {std::pair(world.group(), 0.0F), std::pair(one_last, 1.0F)}) {
      for_each_path(world, DType::float32, [&, group = group, sum = sum](const Tensor& tensor) {
        const absl::Span<float> values = elements<float>(tensor);
        std::fill(values.begin(), values.end(), by_global_rank[world.rank().value()]);
        EXPECT_OK(group.all_reduce(tensor));
        EXPECT_EQ(std::count(values.begin(), values.end(), sum), tensor.numel());
      });
    }
  });
}

TEST_CASE("booleans reduce by or and by and") {
  on_ranks(2, [](const World& world) {
    const bool first = world.rank() == GlobalRank(0);
    for (const ReduceOp reduce : {ReduceOp::sum, ReduceOp::max, ReduceOp::product, ReduceOp::min}) {
      const Tensor flags = tensor_of<bool>(world, {false, first, !first, true}, {4});
      EXPECT_OK(world.group().all_reduce(flags, reduce));
      const uint8_t either = reduce == ReduceOp::sum || reduce == ReduceOp::max ? 1 : 0;
      EXPECT_EQ(bytes_of(flags), Bytes{0, either, either, 1});
    }
  });
}

TEST_CASE("a tensor may have more than 2^31 elements", "[cpu]") {
  on_ranks(on_cpu(2), [](const World& world) {
    constexpr int64_t kCount = (int64_t{1} << 31) + 5;
    const Tensor tensor = VALUE(Tensor::empty({kCount}, DType::uint8));
    const absl::Span<uint8_t> values = elements<uint8_t>(tensor);
    const uint8_t own = world.rank().value() + 1;
    std::memset(values.data(), own, kCount);
    values.back() = 10 * own;
    EXPECT_OK(world.group().all_reduce(tensor));
    EXPECT_EQ(values.front(), 3);
    EXPECT_EQ(std::memcmp(values.data(), values.data() + 1, kCount - 2), 0);
    EXPECT_EQ(values.back(), 30);
  });
}

}  // namespace
}  // namespace meshcomm::test
