// The CPU's kernels, on each instruction set that this machine has, against arithmetic in doubles.
#include "meshcomm/core/reduction.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/core/bulk_copy.h"
#include "meshcomm/core/strands.h"
#include "tests/core/kernel_checks.h"
#include "tests/support/catch.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

constexpr ReduceOp kOps[] = {ReduceOp::sum, ReduceOp::product, ReduceOp::min, ReduceOp::max, ReduceOp::avg};

Bytes reduce(std::vector<Bytes> inputs, DType dtype, ReduceOp op) {
  Bytes beside(inputs[0].size());
  std::vector<const std::byte*> pointers;
  pointers.reserve(inputs.size());
  for (Bytes& input : inputs) pointers.push_back(raw(input));
  internal::reduce_on_cpu({pointers, {raw(inputs[1]), raw(beside)}, std::ssize(beside) / size_of(dtype), dtype, op});
  EXPECT_EQ(inputs[1], beside);
  return beside;
}

template <typename T>
T element(const Bytes& bytes, size_t index) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof(T)], sizeof(T));
  return value;
}

template <typename T>
T combine(T a, T b, ReduceOp op) {
  if (op == ReduceOp::product) return a * b;
  if (op != ReduceOp::min && op != ReduceOp::max) return a + b;
  if (std::isnan(static_cast<double>(b))) return b;
  return op == ReduceOp::min ? std::min(a, b) : std::max(a, b);
}

// A small float by its definition: a table of its values, and rounding by looking for the nearest.
struct Format {
  Format(DType type, int mantissa_bits) : dtype(type), sign(1U << (8 * size_of(type) - 1)) {
    const int exponents = static_cast<int>(sign >> mantissa_bits);
    const uint32_t too_large = dtype == DType::float8_e4m3fn ? sign - 1 : (exponents - 1) << mantissa_bits;
    for (uint32_t bits = 0; bits <= too_large; ++bits) {
      const int exponent = static_cast<int>(bits >> mantissa_bits);
      const double fraction = std::ldexp(bits % (1U << mantissa_bits), -mantissa_bits);
      values.push_back(std::ldexp(fraction + (exponent > 0 ? 1 : 0), std::max(exponent, 1) - (exponents / 2 - 1)));
    }
  }

  double decode(uint32_t bits) const {
    const size_t magnitude = bits & (sign - 1);
    const bool infinite = magnitude == values.size() - 1 && dtype != DType::float8_e4m3fn;
    const double value = magnitude < values.size() - 1 ? values[magnitude] : infinite ? INFINITY : NAN;
    return (bits & sign) != 0 ? -value : value;
  }
  double at(const Bytes& bytes, size_t index) const {
    return decode(size_of(dtype) == 1 ? bytes[index] : element<uint16_t>(bytes, index));
  }
  double round(double value) const {
    if (std::isnan(value)) return value;
    uint32_t bits = std::lower_bound(values.begin(), values.end() - 1, std::abs(value)) - values.begin();
    const double middle = bits == 0 ? -1 : (values[bits - 1] + values[bits]) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && bits % 2 == 1)) --bits;
    return decode(bits | (std::signbit(value) ? sign : 0));
  }

  DType dtype;
  uint32_t sign;
  std::vector<double> values;  // Ascending, and one past the largest.
};

std::vector<Format> small_formats() {
  return {{DType::float8_e4m3fn, 3}, {DType::float8_e5m2, 2}, {DType::float16, 10}, {DType::bfloat16, 7}};
}

void expect_same(double actual, double expected) {
  if (std::isnan(expected)) return EXPECT(std::isnan(actual));
  EXPECT_EQ(actual, expected);
  EXPECT_EQ(std::signbit(actual), std::signbit(expected));
}

// Random bits, so NaNs, infinities and subnormals come up. The odd count leaves a tail.
constexpr size_t kCount = 4099;
std::vector<Bytes> random_inputs(DType dtype) {
  const int64_t bytes = kCount * size_of(dtype);
  return {random_bytes(bytes, 1), random_bytes(bytes, 2), random_bytes(bytes, 3)};
}

template <typename Accumulator, class Read>
Accumulator expected_at(const std::vector<Bytes>& inputs, ReduceOp op, Read read) {
  const auto total =
      combine<Accumulator>(combine<Accumulator>(read(inputs[0]), read(inputs[1]), op), read(inputs[2]), op);
  return op == ReduceOp::avg ? total / 3 : total;
}

TEST_CASE("small floats accumulate in float32 and round once") {
  on_each_target([] {
    for (const Format& format : small_formats()) {
      const std::vector<Bytes> inputs = random_inputs(format.dtype);
      for (const ReduceOp op : kOps) {
        const Context context(to_string(format.dtype) + " " + to_string(op));
        const Bytes result = reduce(inputs, format.dtype, op);
        for (size_t at = 0; at < kCount; ++at) {
          const auto read = [&](const Bytes& input) { return format.at(input, at); };
          expect_same(format.at(result, at), format.round(expected_at<float>(inputs, op, read)));
        }
      }
    }
  });
}

// What `op` gives for two inputs, written over the second and into a buffer of its own.
template <typename Accumulator, class Read, class Round>
void check_two(std::array<Bytes, 2> pairs, DType dtype, ReduceOp op, Read read, Round round) {
  auto& [first, second] = pairs;
  const Context context(to_string(dtype) + " " + to_string(op));
  const int64_t count = std::ssize(first) / size_of(dtype);
  const Bytes result = reduce({first, second}, dtype, op);
  Bytes alone(first.size());
  internal::reduce_on_cpu(
      {{raw(first), raw(second)}, {raw(alone)}, count, dtype, op, internal::memory_traits.gains_from_cold_prefetches});
  for (int64_t at = 0; at < count; ++at) {
    const auto total = combine<Accumulator>(read(first, at), read(second, at), op);
    const double expected = round(op == ReduceOp::avg ? total / 2 : total);
    expect_same(read(result, at), expected);
    expect_same(read(alone, at), expected);
  }
}

void check_two(const Format& format, const std::array<Bytes, 2>& pairs, ReduceOp op) {
  check_two<float>(
      pairs, format.dtype, op, [&](const Bytes& bytes, size_t at) { return format.at(bytes, at); },
      [&](double value) { return format.round(value); });
}

// In the first half their exponents are alike, so that ties are common.
std::array<Bytes, 2> random_pairs(int64_t bytes) {
  std::array<Bytes, 2> pairs = {random_bytes(bytes, 4), random_bytes(bytes, 5)};
  for (int64_t at = 1; at < bytes / 2; at += 2) pairs[1][at] = pairs[0][at];
  return pairs;
}

// Two inputs have code of their own, which takes long buffers in strands.
TEST_CASE("a sum of two small floats is the nearest, in strands and into any number of outputs") {
  in_each_way([] {
    for (const Format& format : small_formats()) {
      check_two(format, random_pairs((2 * internal::kStrandsFromBytes + 7) * size_of(format.dtype)), ReduceOp::sum);
    }
  });
}

TEST_CASE("two floats reduce rightly by every op") {
  const std::array<Bytes, 2> pairs = random_pairs(internal::kStrandsFromBytes + 248);
  in_each_way([&] {
    for (const ReduceOp op : kOps) {
      check_two<float>(pairs, DType::float32, op, element<float>, std::identity());
      check_two<double>(pairs, DType::float64, op, element<double>, std::identity());
      for (const Format& format : small_formats()) check_two(format, pairs, op);
    }
  });
}

// A page between two that cannot be touched.
class GuardedPage {
 public:
  GuardedPage() { EXPECT_EQ(mprotect(begin(), bytes_, PROT_READ | PROT_WRITE), 0); }
  GuardedPage(const GuardedPage&) = delete;
  GuardedPage& operator=(const GuardedPage&) = delete;
  ~GuardedPage() { munmap(mapping_, 3 * bytes_); }

  std::byte* put(const Bytes& from, int64_t bytes, bool at_end) {
    return static_cast<std::byte*>(std::memcpy(at_end ? begin() + bytes_ - bytes : begin(), from.data(), bytes));
  }

 private:
  std::byte* begin() const { return static_cast<std::byte*>(mapping_) + bytes_; }

  int64_t bytes_ = sysconf(_SC_PAGESIZE);
  void* mapping_ = mmap(nullptr, 3 * bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
};

TEST_CASE("two floats reduce in place alike at every short length, and touch nothing beside their buffers") {
  constexpr int64_t kLongest = 2 * 256 + 64;  // Two turns of the widest loop, and a vector.
  std::array<Bytes, 2> pairs = random_pairs(kLongest);
  for (uint8_t& byte : pairs[1]) byte &= 0xbf;  // Finite, since either of two NaNs may be kept.
  GuardedPage first_page, second_page;
  on_each_target([&] {
    for (const DType dtype : {DType::float8_e5m2, DType::float16, DType::bfloat16, DType::float32}) {
      for (const ReduceOp op : kOps) {
        const Context context(to_string(dtype) + " " + to_string(op));
        const Bytes expected = reduce({pairs[0], pairs[1]}, dtype, op);
        for (int64_t bytes = size_of(dtype); bytes <= kLongest; bytes += size_of(dtype)) {
          for (const bool at_end : {false, true}) {
            std::byte* const first = first_page.put(pairs[0], bytes, at_end);
            std::byte* const second = second_page.put(pairs[1], bytes, at_end);
            internal::reduce_on_cpu({{first, second}, {first}, bytes / size_of(dtype), dtype, op});
            EXPECT_EQ(std::memcmp(first, expected.data(), bytes), 0);
          }
        }
      }
    }
  });
}

// Each of `values` beside each, in the first buffer and in the second.
std::array<Bytes, 2> all_pairs(const std::vector<uint16_t>& values, DType dtype) {
  std::array<Bytes, 2> pairs;
  for (const uint16_t first : values) {
    for (const uint16_t second : values) {
      for (int shift = 0; shift < 8 * size_of(dtype); shift += 8) {
        pairs[0].push_back(first >> shift);
        pairs[1].push_back(second >> shift);
      }
    }
  }
  return pairs;
}

TEST_CASE("zeros, infinities, NaNs and their neighbours reduce as in float32") {
  for (const Format& format : small_formats()) {
    const uint32_t too_large = format.values.size() - 1;
    std::vector<uint16_t> edges;
    for (const uint32_t bits :
         {0U, 1U, 2U, 3U, too_large - 2, too_large - 1, too_large, too_large + 1, format.sign - 1}) {
      edges.push_back(bits);
      edges.push_back(bits ^ format.sign);
    }
    const std::array<Bytes, 2> pairs = all_pairs(edges, format.dtype);
    on_each_target([&] {
      for (const ReduceOp op : kOps) check_two(format, pairs, op);
    });
  }
}

// A small addend can bring a sum nearer to a tie than random ones do.
TEST_CASE("a sum of two bfloat16 rounds rightly just beside a tie") {
  const Format format(DType::bfloat16, 7);
  std::vector<uint16_t> values;
  for (const int exponent : {0, 1, 7, 8, 9, 10, 11, 243, 244, 245, 246, 247, 253, 254}) {
    for (const int mantissa : {0, 1, 2, 126, 127}) {
      values.push_back(exponent << 7 | mantissa);
      values.push_back(values.back() | format.sign);
    }
  }
  const std::array<Bytes, 2> pairs = all_pairs(values, format.dtype);
  on_each_target([&] {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg}) check_two(format, pairs, op);
  });
}

template <typename T>
void check_native() {
  constexpr DType kDType = internal::dtype_of<T>();
  const std::vector<Bytes> inputs = random_inputs(kDType);
  for (const ReduceOp op : kOps) {
    const Context context(to_string(kDType) + " " + to_string(op));
    const Bytes result = reduce(inputs, kDType, op);
    for (size_t at = 0; at < kCount; ++at) {
      const auto read = [&](const Bytes& input) { return element<T>(input, at); };
      if constexpr (std::is_floating_point_v<T>) {
        expect_same(read(result), expected_at<T>(inputs, op, read));
      } else {
        EXPECT_EQ(read(result), op == ReduceOp::product ? static_cast<T>(expected_at<uint64_t>(inputs, op, read))
                                                        : static_cast<T>(expected_at<__int128_t>(inputs, op, read)));
      }
    }
  }
}

template <typename... Types>
void check_natives() {
  (check_native<Types>(), ...);
}

TEST_CASE("floats reduce in order, and integers wrap except in avg") {
  on_each_target(
      check_natives<float, double, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>);
}

template <typename T>
void check_sums_of_two() {
  std::mt19937_64 random(sizeof(T));
  for (const int64_t bytes : {int64_t{8}, int64_t{120}, int64_t{4104}, internal::kStrandsFromBytes + 8}) {
    const int64_t count = bytes / int64_t{sizeof(T)};
    for (const size_t outputs : {1, 2}) {
      std::vector<T> first(count), second(count), other(count), sums(count);
      for (int64_t at = 0; at < count; ++at) sums[at] = (first[at] = random()) + (second[at] = random());
      const auto bytes_of = [](std::vector<T>& values) { return reinterpret_cast<std::byte*>(values.data()); };
      const std::byte* const from[] = {bytes_of(first), bytes_of(second)};
      std::byte* const to[] = {bytes_of(second), bytes_of(other)};
      internal::reduce_on_cpu({from, {to, outputs}, count, internal::dtype_of<T>(), ReduceOp::sum});
      EXPECT(second == sums && other == (outputs == 2 ? sums : std::vector<T>(count)));
    }
  }
}

TEST_CASE("a sum of two integers wraps, in place, in strands and into one output or two") {
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_strands = true;
  internal::memory_traits.gains_from_prefetched_turns = GENERATE(false, true);
  on_each_target([] {
    check_sums_of_two<uint8_t>();
    check_sums_of_two<uint16_t>();
    check_sums_of_two<uint32_t>();
    check_sums_of_two<uint64_t>();
  });
}

TEST_CASE("complex numbers add, average and multiply") {
  using Complex = std::complex<float>;
  const auto bytes = [](Complex value) { return bytes_of(VALUE(Tensor::from_vector<Complex>({value}, {}))); };
  const std::vector<Bytes> inputs = {bytes({1, 2}), bytes({3, -4})};
  EXPECT_EQ(reduce(inputs, DType::complex64, ReduceOp::sum), bytes({4, -2}));
  EXPECT_EQ(reduce(inputs, DType::complex64, ReduceOp::avg), bytes({2, -1}));
  EXPECT_EQ(reduce(inputs, DType::complex64, ReduceOp::product), bytes({11, 2}));
}

TEST_CASE("a cast gives the nearest value, even just beside a tie") {
  on_each_target([] {
    for (const Format& format : small_formats()) {
      std::vector<double> wide;
      for (size_t bits = 1; bits < format.values.size(); bits += 1 + bits / 256) {
        const double tie = (format.values[bits - 1] + format.values[bits]) / 2;
        wide.insert(wide.end(), {tie, -std::nextafter(tie, 0), std::nextafter(tie, INFINITY), -format.values[bits]});
      }
      Bytes narrow(wide.size() * size_of(format.dtype));
      std::vector<double> back(wide.size());
      internal::cast_on_cpu(raw(narrow), format.dtype, reinterpret_cast<std::byte*>(wide.data()), DType::float64,
                            std::ssize(wide));
      internal::cast_on_cpu(reinterpret_cast<std::byte*>(back.data()), DType::float64, raw(narrow), format.dtype,
                            std::ssize(wide));
      for (size_t at = 0; at < wide.size(); ++at) expect_same(back[at], format.round(wide[at]));
    }
  });
}

TEST_CASE("a streamed sum has the bits of an ordinary one") {
  on_each_target([] {
    for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
      const Context context(to_string(dtype));
      constexpr int64_t kBytes = 9 * internal::kStreamedSumBlockBytes;
      Bytes first = random_bytes(kBytes, 6), second = random_bytes(kBytes, 7);
      // A sum of two NaNs may keep the bits of either.
      for (size_t at = 1; at < second.size(); at += 2) second[at] &= 0xbf;
      Bytes expected = reduce({first, second}, dtype, ReduceOp::sum);
      expected.resize(kBytes + 64);
      alignas(64) uint8_t streamed[kBytes + 64] = {};
      internal::streamed_sum_kernel(dtype)(reinterpret_cast<std::byte*>(streamed), raw(first), raw(second), kBytes);
      internal::fence_streams();
      EXPECT(Bytes(std::begin(streamed), std::end(streamed)) == expected);
    }
  });
}

}  // namespace
}  // namespace meshcomm::test
