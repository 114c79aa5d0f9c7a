// The arithmetic of one element of each dtype, for the host and the device alike.
//
// An element type has `Stored`, its bits in memory; `Wide`, in which it accumulates; and widen, combine, divide and
// narrow. Small floats are converted with integer operations, so that every GPU and the host give the same bits.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "meshcomm/core/dtype.h"

#ifdef __CUDACC__
#define MESHCOMM_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define MESHCOMM_HOST_DEVICE inline
#endif

namespace meshcomm::internal::cuda {

template <typename To, typename From>
MESHCOMM_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <typename T>
struct NativeFloat {
  using Stored = T;
  using Wide = T;

  static MESHCOMM_HOST_DEVICE T widen(T value) { return value; }
  static MESHCOMM_HOST_DEVICE T narrow(T value) { return value; }
  static MESHCOMM_HOST_DEVICE T divide(T total, int divisor) { return total / static_cast<T>(divisor); }
  static MESHCOMM_HOST_DEVICE T combine(ReduceOp op, T a, T b) {
    const bool is_nan = b != b;  // NOLINT(misc-redundant-expression)
    if (op == ReduceOp::min) return b < a || is_nan ? b : a;
    if (op == ReduceOp::max) return b > a || is_nan ? b : a;
    return op == ReduceOp::product ? a * b : a + b;
  }
};

// Drops the low kDropped bits, to the nearest and to even on a tie.
template <int kDropped>
MESHCOMM_HOST_DEVICE uint32_t round_off(uint32_t bits) {
  return (bits + ((bits >> kDropped) & 1) + (1U << (kDropped - 1)) - 1) >> kDropped;
}

struct BFloat16 : NativeFloat<float> {
  using Stored = uint16_t;

  static MESHCOMM_HOST_DEVICE float widen(uint16_t bits) { return same_bits<float>(uint32_t{bits} << 16); }
  static MESHCOMM_HOST_DEVICE uint16_t narrow(float value) {
    const auto bits = same_bits<uint32_t>(value);
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : round_off<16>(bits);
  }
};

// A sign, an exponent and kMantissa bits. Without kHasInfinity, only all ones is NaN, and what is too large becomes it.
template <typename Bits, int kMantissa, bool kHasInfinity>
struct SmallFloat : NativeFloat<float> {
  using Stored = Bits;
  static constexpr int kSignPlace = 8 * sizeof(Bits) - 1;
  static constexpr int kBias = (1 << (kSignPlace - kMantissa - 1)) - 1;
  static constexpr uint32_t kNaN = (1U << kSignPlace) - 1;
  static constexpr uint32_t kTooLarge = kHasInfinity ? (kNaN >> kMantissa) << kMantissa : kNaN;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  // A float32 whose last place is worth this format's smallest subnormal.
  static constexpr uint32_t kScale = (127 + 24 - kBias - kMantissa) << 23;

  static MESHCOMM_HOST_DEVICE float widen(Bits bits) {
    const uint32_t magnitude = bits & kNaN;
    uint32_t wide = magnitude << (23 - kMantissa);
    if (magnitude < (1U << kMantissa)) {
      wide = same_bits<uint32_t>(same_bits<float>(kScale | magnitude) - same_bits<float>(kScale));
    } else {
      wide = magnitude < kTooLarge ? wide + kRebias : wide | 0x7f800000;
    }
    return same_bits<float>(wide | (uint32_t{bits} >> kSignPlace << 31));
  }

  static MESHCOMM_HOST_DEVICE Bits narrow(float value) {
    const uint32_t magnitude = same_bits<uint32_t>(value) & 0x7fffffff;
    uint32_t bits = kNaN;
    if (magnitude < kRebias + (1U << 23)) {
      bits = same_bits<uint32_t>(same_bits<float>(magnitude) + same_bits<float>(kScale)) - kScale;
    } else if (magnitude <= 0x7f800000) {
      bits = round_off<23 - kMantissa>(magnitude - kRebias);
      if (bits > kTooLarge) bits = kTooLarge;
    }
    return static_cast<Bits>(bits | (same_bits<uint32_t>(value) >> 31 << kSignPlace));
  }
};

// A sum is exact in Wide, for avg. Otherwise sums and products wrap.
template <typename T>
struct Integer {
  using Stored = T;
  using Wide = std::conditional_t<sizeof(T) == 8, __int128_t, int64_t>;

  static MESHCOMM_HOST_DEVICE Wide widen(T value) { return value; }
  static MESHCOMM_HOST_DEVICE T narrow(Wide value) { return static_cast<T>(value); }
  static MESHCOMM_HOST_DEVICE Wide divide(Wide total, int divisor) { return total / divisor; }
  static MESHCOMM_HOST_DEVICE Wide combine(ReduceOp op, Wide a, Wide b) {
    if (op == ReduceOp::min) return b < a ? b : a;
    if (op == ReduceOp::max) return b > a ? b : a;
    if (op != ReduceOp::product) return a + b;
    return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  }
};

struct Boolean {
  using Stored = uint8_t;
  using Wide = bool;

  static MESHCOMM_HOST_DEVICE bool widen(uint8_t value) { return value != 0; }
  static MESHCOMM_HOST_DEVICE uint8_t narrow(bool value) { return value; }
  static MESHCOMM_HOST_DEVICE bool divide(bool total, int) { return total; }
  static MESHCOMM_HOST_DEVICE bool combine(ReduceOp op, bool a, bool b) {
    return op == ReduceOp::product || op == ReduceOp::min ? a && b : a || b;
  }
};

template <typename Real>
struct Complex {
  struct Stored {
    Real re, im;
  };
  using Wide = Stored;

  static MESHCOMM_HOST_DEVICE Wide widen(Stored value) { return value; }
  static MESHCOMM_HOST_DEVICE Stored narrow(Wide value) { return value; }
  static MESHCOMM_HOST_DEVICE Wide divide(Wide total, int divisor) { return {total.re / divisor, total.im / divisor}; }
  static MESHCOMM_HOST_DEVICE Wide combine(ReduceOp op, Wide a, Wide b) {
    if (op == ReduceOp::product) return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    return {a.re + b.re, a.im + b.im};
  }
};

// Calls `visit` with the element type of a floating-point dtype.
template <class Visit>
MESHCOMM_HOST_DEVICE auto with_float(DType dtype, Visit visit) {
  if (dtype == DType::float32) return visit(NativeFloat<float>());
  if (dtype == DType::bfloat16) return visit(BFloat16());
  if (dtype == DType::float16) return visit(SmallFloat<uint16_t, 10, true>());
  if (dtype == DType::float8_e5m2) return visit(SmallFloat<uint8_t, 2, true>());
  if (dtype == DType::float8_e4m3fn) return visit(SmallFloat<uint8_t, 3, false>());
  return visit(NativeFloat<double>());
}

template <class Visit>
MESHCOMM_HOST_DEVICE auto with_element(DType dtype, Visit visit) {
  if (dtype == DType::boolean) return visit(Boolean());
  if (dtype == DType::int8) return visit(Integer<int8_t>());
  if (dtype == DType::uint8) return visit(Integer<uint8_t>());
  if (dtype == DType::int16) return visit(Integer<int16_t>());
  if (dtype == DType::uint16) return visit(Integer<uint16_t>());
  if (dtype == DType::int32) return visit(Integer<int32_t>());
  if (dtype == DType::uint32) return visit(Integer<uint32_t>());
  if (dtype == DType::int64) return visit(Integer<int64_t>());
  if (dtype == DType::uint64) return visit(Integer<uint64_t>());
  if (dtype == DType::complex64) return visit(Complex<float>());
  if (dtype == DType::complex128) return visit(Complex<double>());
  return with_float(dtype, visit);
}

}  // namespace meshcomm::internal::cuda
