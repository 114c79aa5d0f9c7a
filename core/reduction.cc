// The CPU's reductions and casts. Highway compiles this file once for each instruction set.
#include "meshcomm/core/reduction.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <type_traits>

#include "meshcomm/core/bulk_copy.h"
#include "meshcomm/core/dispatch.h"
#include "meshcomm/core/prefetch.h"
#include "meshcomm/core/strands.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshcomm/core/reduction.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "meshcomm/core/bfloat16_sum-inl.h"
#include "meshcomm/core/extremes-inl.h"
#include "meshcomm/core/float_formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshcomm::internal::HWY_NAMESPACE {
namespace {

template <class Format, ReduceOp kOp, class V>
HWY_INLINE V combine(V a, V b) {
  if constexpr (kOp == ReduceOp::product) {
    return hn::Mul(a, b);
  } else if constexpr (kOp == ReduceOp::min) {
    return hn::IfThenElse(hn::Or(hn::Lt(b, a), hn::IsNaN(b)), b, a);
  } else if constexpr (kOp == ReduceOp::max) {
    return hn::IfThenElse(hn::Or(hn::Gt(b, a), hn::IsNaN(b)), b, a);
  } else {
    return add(Format(), a, b);
  }
}

// Integers come to these loops only to be summed, and Highway cannot divide them.
template <class D>
HWY_INLINE hn::Vec<D> divide(D d, hn::Vec<D> total, size_t inputs) {
  if constexpr (std::is_floating_point_v<hn::TFromD<D>>) total = hn::Div(total, hn::Set(d, inputs));
  return total;
}

// The buffers of a Reduction. Held in arrays, their addresses stay in registers.
template <class Inputs, class Outputs>
struct Buffers {
  Inputs inputs;
  Outputs outputs;
  int64_t count;
  bool averages;
  bool prefetches_cold_inputs = false;
};

// Reduces one vector of `d` at a time from element `at` for as long as they fit, and returns where it stopped.
template <class Format, ReduceOp kOp, class D, class Job>
HWY_INLINE int64_t reduce_vectors(D d, const Job job, int64_t at) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  for (; at + lanes <= job.count; at += lanes) {
    const int64_t offset = at * Format::kBytes;
    auto total = Format::load(d, job.inputs[0] + offset);
    for (size_t input = 1; input < job.inputs.size(); ++input) {
      total = combine<Format, kOp>(total, Format::load(d, job.inputs[input] + offset));
    }
    if (job.averages) total = divide(d, total, job.inputs.size());
    const auto stored = narrow_result(Format(), d, total);
    for (std::byte* const output : job.outputs) store_at(d, stored, output + offset);
  }
  return at;
}

// The same from the start, two pairs of vectors at a time.
template <class Format, ReduceOp kOp, class D, class Job>
HWY_INLINE int64_t reduce_pairs(D d, const Job job) {
  const auto pair = static_cast<int64_t>(2 * hn::Lanes(d));
  const int64_t gap = pair * Format::kBytes;
  const int64_t end = job.count - job.count % (2 * pair);
  for (int64_t at = 0; at < end; at += 2 * pair) {
    const int64_t offset = at * Format::kBytes;
    prefetch_ahead(job.inputs, job.count * Format::kBytes, offset, 2 * gap, job.prefetches_cold_inputs);
    hn::Vec<D> a, b, c, e;
    load_pair(Format(), d, job.inputs[0] + offset, a, b);
    load_pair(Format(), d, job.inputs[0] + offset + gap, c, e);
    for (size_t input = 1; input < job.inputs.size(); ++input) {
      hn::Vec<D> first, second;
      load_pair(Format(), d, job.inputs[input] + offset, first, second);
      a = combine<Format, kOp>(a, first);
      b = combine<Format, kOp>(b, second);
      load_pair(Format(), d, job.inputs[input] + offset + gap, first, second);
      c = combine<Format, kOp>(c, first);
      e = combine<Format, kOp>(e, second);
    }
    if (job.averages) {
      a = divide(d, a, job.inputs.size());
      b = divide(d, b, job.inputs.size());
      c = divide(d, c, job.inputs.size());
      e = divide(d, e, job.inputs.size());
    }
    store_pair(Format(), d, a, b, job.outputs, offset);
    store_pair(Format(), d, c, e, job.outputs, offset + gap);
  }
  return end;
}

template <class Format, ReduceOp kOp, class D, class Job>
HWY_INLINE int64_t reduce_turns(D d, const Job job) {
  if constexpr (std::is_same_v<Format, BFloat16> && kOp == ReduceOp::sum &&
                std::is_same_v<decltype(job.inputs), TwoInputs>) {
    return sum_two_bfloat16(d, job);
  } else {
    return reduce_pairs<Format, kOp>(d, job);
  }
}

template <class Format, ReduceOp kOp, class D, class Job>
HWY_INLINE void reduce_widened(D d, const Job job) {
  const int64_t in_turns = reduce_turns<Format, kOp>(d, job);
  if (in_turns == job.count) return;
  const int64_t done = reduce_vectors<Format, kOp>(d, job, in_turns);
  reduce_vectors<Format, kOp>(hn::CappedTag<typename Format::Wide, 1>(), job, done);
}

template <class Format, ReduceOp kOp, class Inputs, class Outputs>
HWY_INLINE void reduce_buffers(Inputs inputs, Outputs outputs, int64_t count, bool averages,
                               bool prefetches_cold_inputs = false) {
  const Buffers<Inputs, Outputs> job{inputs, outputs, count, averages, prefetches_cold_inputs};
  if constexpr (Format::kBytes <= 2 && (kOp == ReduceOp::min || kOp == ReduceOp::max)) {
    pick_extremes<Format, kOp>(job);
  } else {
    if constexpr (std::is_same_v<Format, Float16> && HWY_ARCH_X86 && HWY_MAX_BYTES > 32) {
      if (memory_traits.gains_from_narrow_float16) return reduce_widened<Format, kOp>(hn::CappedTag<float, 8>(), job);
    }
    reduce_widened<Format, kOp>(hn::ScalableTag<typename Format::Wide>(), job);
  }
}

template <class Format, ReduceOp kOp>
HWY_NOINLINE void reduce_many(const Reduction& job) {
  reduce_buffers<Format, kOp>(job.inputs, job.outputs, job.count, kOp == ReduceOp::sum && job.op == ReduceOp::avg);
}

constexpr ReduceOp combining(ReduceOp op) { return op == ReduceOp::avg ? ReduceOp::sum : op; }

// With two inputs, a loop over the buffers would take as long as the arithmetic. More inputs are strands enough.
template <class Format, ReduceOp kOp, size_t kOutputs>
HWY_INLINE void reduce_two(const Reduction& job) {
  const std::byte* const first = job.inputs[0];
  const std::byte* const second = job.inputs[1];
  std::array<std::byte*, kOutputs> starts;
  std::copy_n(job.outputs.begin(), kOutputs, starts.begin());
  const int64_t bytes = job.count * Format::kBytes;
  const bool prefetches = job.prefetches_cold_inputs;
  const auto prefetch = [=](int64_t at, int64_t length) HWY_ATTR {
    for (const std::byte* const input : {first, second}) prefetch_lines(input + at, length);
    for (std::byte* const output : starts) take_lines_back(output + at, length);
  };
  const bool prefetches_in_turns = bytes >= kPrefetchedBelowBytes && prefetches_turns(bytes);
  in_prefetched_strands(bytes, bytes, prefetches_in_turns, prefetch, [=](int64_t at, int64_t length) HWY_ATTR {
    auto outputs = starts;
    for (std::byte*& output : outputs) output += at;
    reduce_buffers<Format, combining(kOp)>(TwoInputs{first + at, second + at}, outputs, length / Format::kBytes,
                                           kOp == ReduceOp::avg, prefetches);
  });
}

template <class Format, ReduceOp kOp>
HWY_FLATTEN void reduce_in_vectors(const Reduction& job) {
  // The code of 8-bit floats is long and gains little this way, so only their sum has it.
  if constexpr (Format::kBytes > 1 || kOp == ReduceOp::sum) {
    if (job.inputs.size() == 2 && job.outputs.size() == 1) return reduce_two<Format, kOp, 1>(job);
    if (job.inputs.size() == 2 && job.outputs.size() == 2) return reduce_two<Format, kOp, 2>(job);
  }
  reduce_many<Format, combining(kOp)>(job);
}

template <class Format>
void stream_sum(std::byte* to, const std::byte* first, const std::byte* second, int64_t bytes) {
  const hn::CappedTag<uint32_t, 16> d;  // So a block is whole turns.
  alignas(64) uint32_t block[kStreamedSumBlockBytes / sizeof(uint32_t)];
  const bool prefetches = prefetches_if_cold(bytes);
  for (int64_t at = 0; at < bytes; at += kStreamedSumBlockBytes) {
    if (prefetches) prefetch_ahead(TwoInputs{first, second}, bytes, at, kStreamedSumBlockBytes, true);
    const Buffers<TwoInputs, std::array<std::byte*, 1>> job{{first + at, second + at},
                                                            {reinterpret_cast<std::byte*>(block)},
                                                            kStreamedSumBlockBytes / Format::kBytes,
                                                            false};
    reduce_turns<Format, ReduceOp::sum>(hn::RebindToFloat<decltype(d)>(), job);
    for (size_t lane = 0; lane < std::size(block); lane += hn::Lanes(d)) {
      hn::Stream(hn::Load(d, block + lane), d, reinterpret_cast<uint32_t*>(to + at) + lane);
    }
  }
}

template <class Format>
ReduceKernel* float_kernel(ReduceOp op) {
  if (op == ReduceOp::sum) return reduce_in_vectors<Format, ReduceOp::sum>;
  if (op == ReduceOp::product) return reduce_in_vectors<Format, ReduceOp::product>;
  if (op == ReduceOp::min) return reduce_in_vectors<Format, ReduceOp::min>;
  if (op == ReduceOp::max) return reduce_in_vectors<Format, ReduceOp::max>;
  return reduce_in_vectors<Format, ReduceOp::avg>;
}

// Highway lacks some integer operations, so these are plain loops over a block, which the compiler vectorises.
template <typename T, typename Accumulator = T, class Combine, class Finish = std::identity>
HWY_NOINLINE void reduce_blocks(const Reduction& job, Combine combine, Finish finish = {}) {
  constexpr int64_t kBlock = 1024 / sizeof(T);
  Accumulator totals[kBlock];
  T results[kBlock];
  // These loops have no strands whose turns could be prefetched instead.
  const bool prefetches = job.prefetches_cold_inputs || memory_traits.gains_from_prefetched_turns;
  for (int64_t begin = 0; begin < job.count; begin += kBlock) {
    const int64_t length = std::min(kBlock, job.count - begin);
    if (job.inputs.size() == 2) {
      prefetch_ahead(TwoInputs{job.inputs[0], job.inputs[1]}, job.count * sizeof(T), begin * sizeof(T), sizeof(results),
                     prefetches);
    }
    for (size_t input = 0; input < job.inputs.size(); ++input) {
      const std::byte* const values = job.inputs[input] + begin * sizeof(T);
      for (int64_t at = 0; at < length; ++at) {
        T value;
        std::memcpy(&value, values + at * sizeof(T), sizeof(T));
        totals[at] = input == 0 ? Accumulator(value) : Accumulator(combine(totals[at], value));
      }
    }
    for (int64_t at = 0; at < length; ++at) results[at] = static_cast<T>(finish(totals[at]));
    for (std::byte* const output : job.outputs) std::memcpy(output + begin * sizeof(T), results, length * sizeof(T));
  }
}

// Two's complement sums and products wrap alike with and without a sign.
template <typename Unsigned>
void reduce_wrapping(const Reduction& job) {
  if (job.op == ReduceOp::sum) return reduce_in_vectors<Native<Unsigned>, ReduceOp::sum>(job);
  reduce_blocks<Unsigned>(job, std::multiplies<std::common_type_t<Unsigned, unsigned>>());
}

template <typename T>
void reduce_integers(const Reduction& job) {
  if (job.op == ReduceOp::min) return reduce_blocks<T>(job, [](T a, T b) { return std::min(a, b); });
  if (job.op == ReduceOp::max) return reduce_blocks<T>(job, [](T a, T b) { return std::max(a, b); });
  if (job.op != ReduceOp::avg) return reduce_wrapping<std::make_unsigned_t<T>>(job);
  using Wide = std::conditional_t<sizeof(T) == 8, __int128_t, int64_t>;
  const auto divisor = static_cast<Wide>(job.inputs.size());
  reduce_blocks<T, Wide>(job, std::plus<Wide>(), [divisor](Wide total) { return total / divisor; });
}

void reduce_booleans(const Reduction& job) {
  if (job.op == ReduceOp::product || job.op == ReduceOp::min) {
    return reduce_blocks<uint8_t>(job, [](uint8_t a, uint8_t b) { return (a != 0) & (b != 0); });
  }
  reduce_blocks<uint8_t>(job, [](uint8_t a, uint8_t b) { return (a | b) != 0; });
}

template <typename Real>
void reduce_complex(const Reduction& job) {
  struct Complex {
    Real re, im;
  };
  if (job.op == ReduceOp::product) {
    return reduce_blocks<Complex>(job, [](Complex a, Complex b) {
      // GCC 12's vectoriser would fuse these into the sums, even with -ffp-contract=off.
      const volatile Real products[] = {a.re * b.re, a.im * b.im, a.re * b.im, a.im * b.re};
      return Complex{products[0] - products[1], products[2] + products[3]};
    });
  }
  Reduction of_parts = job;
  of_parts.count *= 2;
  float_kernel<Native<Real>>(job.op)(of_parts);
}

// Calls `visit` with the format of a float that widens to float32.
template <class Visit>
HWY_INLINE auto with_narrow_format(DType dtype, Visit visit) {
  if (dtype == DType::float32) return visit(Native<float>());
  if (dtype == DType::bfloat16) return visit(BFloat16());
  if (dtype == DType::float16) return visit(Float16());
  if (dtype == DType::float8_e5m2) return visit(Float8E5M2());
  return visit(Float8E4M3FN());
}

template <class Format>
void widen(Format, float* to, const std::byte* from, int64_t count) {
  const hn::ScalableTag<float> d;
  const hn::CappedTag<float, 1> one;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t at = 0;
  for (; at + lanes <= count; at += lanes) hn::StoreU(Format::load(d, from + at * Format::kBytes), d, to + at);
  for (; at < count; ++at) hn::StoreU(Format::load(one, from + at * Format::kBytes), one, to + at);
}

template <class Format>
void narrow(Format, std::byte* to, const float* from, int64_t count) {
  const hn::ScalableTag<float> d;
  const hn::CappedTag<float, 1> one;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t at = 0;
  for (; at + lanes <= count; at += lanes) {
    store_at(d, Format::narrow(d, hn::LoadU(d, from + at)), to + at * Format::kBytes);
  }
  for (; at < count; ++at) store_at(one, Format::narrow(one, hn::LoadU(one, from + at)), to + at * Format::kBytes);
}

// Rounding twice to nearest can miss by one place. Rounding to an odd last bit first cannot.
float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const auto bits = std::bit_cast<uint32_t>(nearest);
  if (nearest == value || std::isnan(value) || (bits & 1) != 0) return nearest;
  return std::bit_cast<float>(std::abs(nearest) > std::abs(value) ? bits - 1 : bits + 1);
}

}  // namespace

ReduceKernel* kernel_for(DType dtype, ReduceOp op) {
  switch (dtype) {
    case DType::boolean:
      return reduce_booleans;
    case DType::int8:
      return reduce_integers<int8_t>;
    case DType::uint8:
      return reduce_integers<uint8_t>;
    case DType::int16:
      return reduce_integers<int16_t>;
    case DType::uint16:
      return reduce_integers<uint16_t>;
    case DType::int32:
      return reduce_integers<int32_t>;
    case DType::uint32:
      return reduce_integers<uint32_t>;
    case DType::int64:
      return reduce_integers<int64_t>;
    case DType::uint64:
      return reduce_integers<uint64_t>;
    case DType::float64:
      return float_kernel<Native<double>>(op);
    case DType::complex64:
      return reduce_complex<float>;
    case DType::complex128:
      return reduce_complex<double>;
    default:
      return with_narrow_format(dtype, [&]<class Format>(Format) { return float_kernel<Format>(op); });
  }
}

StreamedSum* streamed_sum_for(DType dtype) {
  if (dtype == DType::float32) return stream_sum<Native<float>>;
  if (dtype == DType::bfloat16) return stream_sum<BFloat16>;
  return dtype == DType::float16 ? stream_sum<Float16> : nullptr;
}

void cast(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype, int64_t count) {
  constexpr int64_t kBlock = 1024;
  float floats[kBlock];
  double doubles[kBlock];
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int64_t length = std::min(kBlock, count - begin);
    const std::byte* const source = from + begin * size_of(from_dtype);
    std::byte* const target = to + begin * size_of(to_dtype);
    if (from_dtype == DType::float64) {
      copy_bytes(reinterpret_cast<std::byte*>(doubles), source, length * size_of(from_dtype));
      for (int64_t at = 0; at < length; ++at) {
        floats[at] = to_dtype == DType::float32 ? static_cast<float>(doubles[at]) : round_to_odd(doubles[at]);
      }
    } else {
      with_narrow_format(from_dtype, [&](auto format) { widen(format, floats, source, length); });
    }
    if (to_dtype == DType::float64) {
      std::copy_n(floats, length, doubles);
      copy_bytes(target, reinterpret_cast<const std::byte*>(doubles), length * size_of(to_dtype));
    } else {
      with_narrow_format(to_dtype, [&](auto format) { narrow(format, target, floats, length); });
    }
  }
}

}  // namespace meshcomm::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshcomm::internal {

ReduceKernel* reduce_kernel(DType dtype, ReduceOp op) { return MESHCOMM_DISPATCH(kernel_for)(dtype, op); }

StreamedSum* streamed_sum_kernel(DType dtype) { return MESHCOMM_DISPATCH(streamed_sum_for)(dtype); }

void reduce_on_cpu(const Reduction& reduction) {
  if (reduction.count == 0) return;
  if (reduction.inputs.size() > 1) return reduce_kernel(reduction.dtype, reduction.op)(reduction);
  for (std::byte* const output : reduction.outputs) {
    copy_bytes(output, reduction.inputs[0], reduction.count * size_of(reduction.dtype));
  }
}

void cast_on_cpu(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype, int64_t count) {
  if (to_dtype != from_dtype) return MESHCOMM_DISPATCH(cast)(to, to_dtype, from, from_dtype, count);
  copy_bytes(to, from, count * size_of(to_dtype));
}

}  // namespace meshcomm::internal
#endif
