// Tensors for tests. They are made on the world's device, so that one test serves every backend.
#pragma once

#include <cstdint>
#include <vector>

#include "meshcomm/collectives/world.h"
#include "tests/support/checks.h"

namespace meshcomm::test {

using Ints = std::vector<int64_t>;
using Bytes = std::vector<uint8_t>;

inline constexpr DType kAllDTypes[] = {
    DType::boolean,  DType::int8,    DType::uint8,   DType::int16,         DType::uint16,      DType::int32,
    DType::uint32,   DType::int64,   DType::uint64,  DType::float8_e4m3fn, DType::float8_e5m2, DType::float16,
    DType::bfloat16, DType::float32, DType::float64, DType::complex64,     DType::complex128};

Ints iota(int64_t count, int64_t first = 0);
Bytes random_bytes(int64_t count, uint64_t seed);

template <typename T = int64_t>
Tensor tensor_of(const World& world, std::vector<T> values, Dims shape) {
  return VALUE(VALUE(Tensor::from_vector<T>(std::move(values), shape)).to(world.device()));
}

template <typename T = int64_t>
std::vector<T> values_of(const Tensor& tensor) {
  return VALUE(tensor.to_vector<T>());
}

// The elements' bytes, row-major, for any dtype, strides and device.
Bytes bytes_of(const Tensor& tensor);
void set_bytes(const Tensor& tensor, const Bytes& bytes);

}  // namespace meshcomm::test
