#pragma once

#include <complex>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/statusor.h"

namespace meshcomm {

// clang-format off
enum class DType {
  boolean, int8, uint8, int16, uint16, int32, uint32, int64, uint64,
  float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64, complex64, complex128,
};
// clang-format on
enum class ReduceOp { sum, product, min, max, avg };

namespace internal {
inline constexpr uint8_t kElementBytes[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 1, 1, 2, 2, 4, 8, 8, 16};
}

// Bytes in one element; 0 for a value that is no DType.
constexpr int64_t size_of(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return index < sizeof(internal::kElementBytes) ? internal::kElementBytes[index] : 0;
}

std::string to_string(DType dtype);
std::string to_string(ReduceOp reduce);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, ReduceOp reduce);

// Reads the names that to_string gives and the usual short ones ("bf16", "half", "torch.float32"), in any case.
absl::StatusOr<DType> parse_dtype(std::string_view text);

namespace internal {

template <typename T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) {
    constexpr DType kSigned[] = {DType::int8, DType::int16, DType::int32, DType::int64};
    constexpr DType kUnsigned[] = {DType::uint8, DType::uint16, DType::uint32, DType::uint64};
    return (std::is_signed_v<T> ? kSigned : kUnsigned)[sizeof(T) == 8 ? 3 : sizeof(T) / 2];
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::complex64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>, "This type has no DType: use Tensor::view.");
    return DType::complex128;
  }
}

constexpr bool is_floating(DType dtype) { return dtype >= DType::float8_e4m3fn && dtype <= DType::float64; }
constexpr bool is_complex(DType dtype) { return dtype == DType::complex64 || dtype == DType::complex128; }

}  // namespace internal
}  // namespace meshcomm
