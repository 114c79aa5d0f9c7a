// Prints a digest of each float reduction after a cast to float64, and of each integer sum, for comparing processors.
// It uses the kernels alone, so it builds for another processor without that one's libraries.
#include <bit>
#include <cmath>
#include <iostream>
#include <random>
#include <vector>

#include "meshcomm/core/memory_traits.h"
#include "meshcomm/core/reduction.h"

namespace meshcomm::internal {
namespace {

uint64_t digest_of(DType dtype, ReduceOp op, size_t inputs, size_t outputs, int64_t count) {
  std::mt19937 random(count);
  std::vector<std::vector<std::byte>> buffers(4, std::vector<std::byte>(count * size_of(dtype)));
  for (std::vector<std::byte>& buffer : buffers) {
    for (std::byte& byte : buffer) byte = static_cast<std::byte>(random());
  }
  // With exponents alike, ties are common.
  for (size_t at = 1; at < buffers[0].size() / 2; at += 2) buffers[1][at] = buffers[0][at];
  const std::byte* const from[] = {buffers[0].data(), buffers[1].data(), buffers[2].data()};
  std::byte* const to[] = {buffers[1].data(), buffers[3].data()};
  reduce_on_cpu({{from, inputs}, {to, outputs}, count, dtype, op});

  uint64_t digest = 0;
  std::vector<double> values(count);
  for (size_t output = 0; output < outputs; ++output) {
    if (!is_floating(dtype)) {
      for (const std::byte byte : buffers[2 * output + 1]) digest = digest * 1000003 + static_cast<uint8_t>(byte);
      continue;
    }
    cast_on_cpu(reinterpret_cast<std::byte*>(values.data()), DType::float64, to[output], dtype, count);
    // Processors make different NaNs.
    for (const double value : values)
      digest = std::rotl(digest, 7) * 1000003 + (std::isnan(value) ? 1 : std::bit_cast<uint64_t>(value));
  }
  return digest;
}

void print_digests(DType dtype, ReduceOp op) {
  for (const size_t inputs : {2, 3}) {
    for (const size_t outputs : {1, 2}) {
      for (const int64_t count : {1, 7, 129, 4099, 60001}) {
        std::cout << "dtype " << static_cast<int>(dtype) << ", op " << static_cast<int>(op) << ", " << inputs << " to "
                  << outputs << " of " << count << ": " << digest_of(dtype, op, inputs, outputs, count) << '\n';
      }
    }
  }
}

}  // namespace
}  // namespace meshcomm::internal

int main() {
  using enum meshcomm::DType;
  using enum meshcomm::ReduceOp;
  for (const bool strands : {false, true}) {
    meshcomm::internal::memory_traits.gains_from_strands = strands;
    for (const auto dtype : {float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64}) {
      for (const auto op : {sum, product, min, max, avg}) meshcomm::internal::print_digests(dtype, op);
    }
    for (const auto dtype : {int8, int16, int32, int64}) meshcomm::internal::print_digests(dtype, sum);
  }
}
