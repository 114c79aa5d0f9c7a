// Our kernels, and the reductions built from them, against the CPU's.
#include <algorithm>
#include <random>

#include "meshcomm/core/cuda/kernel_code.h"
#include "meshcomm/core/local_ops.h"
#include "tests/nccl/gpus.h"

namespace meshcomm::test {
namespace {

using internal::BoxCopy;

constexpr ReduceOp kReduceOps[] = {ReduceOp::sum, ReduceOp::product, ReduceOp::min, ReduceOp::max, ReduceOp::avg};

std::byte* data_of(const Tensor& tensor) { return static_cast<std::byte*>(tensor.data()); }

Tensor holding(const Bytes& bytes, DType dtype, Device device) {
  Tensor tensor = VALUE(Tensor::empty({std::ssize(bytes) / size_of(dtype)}, dtype, device));
  set_bytes(tensor, bytes);
  return tensor;
}

// Floats as float64, with every NaN alike, since a NaN's payload is the processor's own affair.
Bytes comparable(const Tensor& tensor) {
  Bytes bytes = bytes_of(tensor);
  DType dtype = tensor.dtype();
  if (internal::is_complex(dtype)) dtype = dtype == DType::complex64 ? DType::float32 : DType::float64;
  if (!internal::is_floating(dtype)) return bytes;
  std::vector<double> values(bytes.size() / size_of(dtype));
  internal::cast_on_cpu(reinterpret_cast<std::byte*>(values.data()), DType::float64,
                        reinterpret_cast<const std::byte*>(bytes.data()), dtype, std::ssize(values));
  for (double& value : values) value = std::isnan(value) ? NAN : value;
  const auto* const first = reinterpret_cast<const uint8_t*>(values.data());
  return {first, first + values.size() * sizeof(double)};
}

// A box of random shape, strides and alignment, within `slot` bytes of each buffer.
BoxCopy random_box(std::mt19937_64& random, std::byte* to, const std::byte* from, int64_t slot) {
  const int64_t element = int64_t{1} << random() % 5;
  while (true) {
    Shape shape(random() % 5);
    for (int64_t& length : shape) length = static_cast<int64_t>(random() % (shape.size() < 3 ? 70 : 7));
    bool fits = true;
    const auto random_strides = [&] {
      Ints order = iota(std::ssize(shape));
      if (random() % 3 == 0) std::shuffle(order.begin(), order.end(), random);
      Shape strides(shape.size());
      int64_t stride = 1;
      for (const int64_t dim : order) {
        strides[dim] = stride;
        stride *= shape[dim] + static_cast<int64_t>(random() % 2);
      }
      fits &= (stride + 3) * element <= slot;
      return strides;
    };
    const Shape to_strides = random_strides();
    const Shape from_strides = random_strides();
    if (!fits) continue;
    return internal::plan_copy(to + random() % 3 * element, to_strides, from + random() % 3 * element, from_strides,
                               shape, element);
  }
}

TEST_CASE("random plans of boxes are copied as on the CPU", "[hardware]") {
  on_ranks(gpu_job(1), [](const World& world) {
    for (const int boxes : {1, 16, 17, 100, 700}) {
      const int64_t slot = boxes > 100 ? 1024 : 32768;
      std::vector<Bytes> results;
      for (const Device device : {Device::cpu(), world.device()}) {
        const Tensor from = holding(random_bytes(boxes * slot, 1), DType::uint8, device);
        const Tensor to = holding(random_bytes(boxes * slot, 2), DType::uint8, device);
        std::mt19937_64 random(boxes);
        std::vector<BoxCopy> plan(boxes);
        for (int box = 0; box < boxes; ++box) {
          plan[box] = random_box(random, data_of(to) + box * slot, data_of(from) + box * slot, slot);
        }
        EXPECT_OK(internal::copy_boxes(plan, device, nullptr));
        results.push_back(bytes_of(to));
      }
      EXPECT(results[0] == results[1]);
    }
  });
}

TEST_CASE("runs of every short length are copied from and to every alignment, and nothing around them", "[hardware]") {
  on_ranks(gpu_job(1), [](const World& world) {
    constexpr int64_t kLongest = 40, kWidest = internal::cuda::kWidestAccess, kSlot = 256;
    constexpr int64_t kBytes = kLongest * kWidest * kWidest * kSlot;
    for (const int64_t gap : {0, 1, 2, 4, 8, 16}) {
      const auto copied_on = [&](Device device) {
        const Tensor from = holding(random_bytes(kBytes, 1), DType::uint8, device);
        const Tensor to = holding(random_bytes(kBytes, 2), DType::uint8, device);
        std::vector<BoxCopy> plan;
        for (int64_t box = 0; box < kBytes / kSlot; ++box) {
          const int64_t run = box / kWidest / kWidest + 1;
          plan.push_back(internal::plan_copy(data_of(to) + box * kSlot + box % kWidest, {run + gap, 1},
                                             data_of(from) + box * kSlot + box / kWidest % kWidest, {run + kWidest, 1},
                                             {4, run}, 1));
        }
        EXPECT_OK(internal::copy_boxes(plan, device, nullptr));
        return bytes_of(to);
      };
      EXPECT(copied_on(world.device()) == copied_on(Device::cpu()));
    }
  });
}

TEST_CASE("a plan of 300 boxes is one launch") {
  on_ranks(gpu_job(1), [](const World& world) {
    const Tensor from = tensor_of(world, iota(1200), {4, 300});
    const Tensor to = filled(world, 1200, 0);
    std::vector<BoxCopy> plan;
    plan.reserve(300);
    for (int64_t column = 0; column < 300; ++column) {
      plan.push_back(internal::plan_copy(data_of(to) + column * 32, {1}, data_of(from) + column * 8, {300}, {4}, 8));
    }
    const int64_t before = simulator::call_count("cudaLaunchKernel");
    EXPECT_OK(internal::copy_boxes(plan, world.device(), nullptr));
    EXPECT_EQ(simulator::call_count("cudaLaunchKernel"), before + 1);
    EXPECT_EQ(values_of(to), values_of(VALUE(from.transpose(0, 1))));
  });
}

TEST_CASE("a box that is too large for the kernel is cut into parts that copy each of its bytes once") {
  constexpr int64_t kSlot = 4096;
  const Bytes from = random_bytes(kSlot, 1);
  for (int seed = 0; seed < 300; ++seed) {
    const auto copied_in_parts_of = [&](int64_t most_bytes) {
      Bytes to = random_bytes(kSlot, 2);
      std::mt19937_64 random(seed);
      const BoxCopy box = random_box(random, reinterpret_cast<std::byte*>(to.data()),
                                     reinterpret_cast<const std::byte*>(from.data()), kSlot);
      int64_t total = 0;
      internal::for_each_part(box, most_bytes, [&](const BoxCopy& part) {
        int64_t bytes = part.run_bytes;
        for (const BoxCopy::Axis& axis : part.axes) bytes *= axis.length;
        EXPECT(bytes > 0 && bytes <= most_bytes);
        total += bytes;
        internal::copy_on_cpu(part);
      });
      return std::pair(to, total);
    };
    const bool is_same = copied_in_parts_of(1 + seed % 100) == copied_in_parts_of(kSlot);
    REQUIRE(is_same);
  }
}

TEST_CASE("the copy kernel finds the last chunk of its largest box, however far apart the runs are") {
  using namespace internal::cuda;
  const CopyAxis axes[] = {{1 << 20, 4096, 5000}, {1 << 10, int64_t{1} << 33, int64_t{1} << 34}};
  std::byte origin{};
  const CopyBox box{.to = &origin, .from = &origin, .chunks = kMostBoxBytes, .run_chunks = 1, .axis_count = 2};
  const ChunkPlace place = locate_chunk(box, axes, box.chunks - 1);
  CHECK(place.to - box.to == (int64_t{1023} << 33) + int64_t{1048575} * 4096);
  CHECK(place.from - box.from == (int64_t{1023} << 34) + int64_t{1048575} * 5000);
  CHECK(place.index == 0);

  const CopyBox wide{.to = &origin, .from = &origin, .run_chunks = 1000, .axis_count = 1};
  const ChunkPlace within = locate_chunk(wide, axes, 1048575 * 1000 + 999);
  CHECK(within.to - wide.to == int64_t{1048575} * 4096);
  CHECK(within.from - wide.from == int64_t{1048575} * 5000);
  CHECK(within.index == 999);
}

TEST_CASE("local reductions and fills give the CPU's bits for every dtype", "[hardware]") {
  on_ranks(gpu_job(1), [](const World& world) {
    constexpr int64_t kCount = 2100;
    for (const DType dtype : kAllDTypes) {
      const int64_t element = size_of(dtype);
      for (const ReduceOp op : kReduceOps) {
        if (!internal::check_reducible(dtype, op, 3).ok()) continue;
        for (const int64_t skipped : {0, 1}) {
          const Context context(to_string(dtype) + " " + to_string(op));
          std::vector<Bytes> results;
          for (const Device device : {Device::cpu(), world.device()}) {
            const Tensor all = holding(random_bytes(4 * 2112 * element, 3), dtype, device);
            const auto row = [&](int64_t index) { return data_of(all) + (index * 2112 + skipped) * element; };
            EXPECT_OK(internal::reduce_buffers({{row(0), row(1), row(2)}, {row(1), row(3)}, kCount, dtype, op}, device,
                                               nullptr));
            const Bytes value = random_bytes(element, 4);
            EXPECT_OK(internal::fill_buffer(row(0), {reinterpret_cast<const std::byte*>(value.data()), value.size()},
                                            kCount + 1, device, nullptr));
            results.push_back(comparable(all));
          }
          EXPECT(results[0] == results[1]);
        }
      }
    }
  });
}

TEST_CASE("casts give the CPU's bits for every pair of floats", "[hardware]") {
  on_ranks(gpu_job(1), [](const World& world) {
    for (const DType from_dtype : kAllDTypes) {
      if (!internal::is_floating(from_dtype)) continue;
      // Every pattern of the top 16 bits. Half have nothing below, which puts many on a tie.
      const int64_t element = size_of(from_dtype);
      Bytes source = random_bytes(element << 16, 5);
      for (int64_t value = 0; element > 1 && value < 1 << 16; ++value) {
        if (source[value * element] % 2 == 0) std::fill_n(&source[value * element], element, 0);
        std::memcpy(&source[(value + 1) * element - 2], &value, 2);
      }
      for (const DType to_dtype : kAllDTypes) {
        if (!internal::is_floating(to_dtype)) continue;
        const Context context(to_string(from_dtype) + " to " + to_string(to_dtype));
        std::vector<Bytes> results;
        for (const Device device : {Device::cpu(), world.device()}) {
          const Tensor from = holding(source, from_dtype, device);
          const Tensor to = VALUE(Tensor::empty(from.shape(), to_dtype, device));
          EXPECT_OK(internal::cast_buffer(data_of(to), to_dtype, data_of(from), from_dtype, to.numel(), device, {}));
          results.push_back(comparable(to));
        }
        EXPECT(results[0] == results[1]);
      }
    }
  });
}

// Values whose reduction over three ranks does not depend on NCCL's order or rounding, where NCCL does it.
Bytes summands(DType dtype, int64_t count, int rank) {
  Bytes bytes = random_bytes(count * size_of(dtype), rank);
  if (dtype == DType::boolean) {
    for (uint8_t& byte : bytes) byte %= 2;
  }
  if (dtype < DType::float16) return bytes;
  const DType scalar = dtype == DType::complex64 ? DType::float32 : dtype == DType::complex128 ? DType::float64 : dtype;
  std::vector<double> values(bytes.size() / size_of(scalar));
  for (size_t at = 0; at < values.size(); ++at) values[at] = bytes[at] % 6 - 2.5;
  internal::cast_on_cpu(reinterpret_cast<std::byte*>(bytes.data()), scalar,
                        reinterpret_cast<const std::byte*>(values.data()), DType::float64, std::ssize(values));
  return bytes;
}

TEST_CASE("every reduction of every dtype agrees with the CPU's, whether NCCL has it or not", "[hardware]") {
  on_ranks(gpu_job(3), [](const World& world) {
    const ProcessGroup group = world.group();
    const int rank = world.rank().value();
    const op::Rows rows = {40, 0, 5};
    for (const DType dtype : kAllDTypes) {
      for (const ReduceOp reduce : kReduceOps) {
        if (!internal::check_reducible(dtype, reduce, 3).ok()) continue;
        const Context context(to_string(dtype) + " " + to_string(reduce));
        std::vector<Bytes> results;
        for (const Device device : {Device::cpu(), world.device()}) {
          const Tensor in = holding(summands(dtype, 45, rank), dtype, device);
          const Tensor out = holding(Bytes(120 * size_of(dtype)), dtype, device);
          const auto part = [&](int64_t start, int64_t length) { return VALUE(out.narrow(0, start, length)); };
          EXPECT_OK(group.run(op::Reduce{in, part(0, 45), GroupRank(1), reduce}));
          EXPECT_OK(group.reduce_scatter(in, part(45, 15), reduce));
          EXPECT_OK(group.run(op::ReduceScatter{in, part(60, rows[rank]), reduce, rows}));
          EXPECT_OK(group.run(op::AllReduce{VALUE(in.narrow(0, 0, 1)), part(100, 1), reduce}));
          EXPECT_OK(group.all_reduce(in, reduce));
          results.push_back(comparable(out));
          results.push_back(comparable(in));
        }
        EXPECT_EQ(results[2], results[0]);
        EXPECT_EQ(results[3], results[1]);
      }
    }
  });
}

}  // namespace
}  // namespace meshcomm::test
