// The min and max of 16-bit and 8-bit floats. These only pick one of the inputs, so the floats are compared as integers
// of their own width. Highway includes this once for each instruction set, so the guard toggles.
#if defined(MESHCOMM_CORE_EXTREMES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHCOMM_CORE_EXTREMES_INL_H
#undef MESHCOMM_CORE_EXTREMES_INL_H
#else
#define MESHCOMM_CORE_EXTREMES_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

#include "meshcomm/core/dtype.h"
#include "meshcomm/core/float_formats-inl.h"
#include "meshcomm/core/prefetch.h"

HWY_BEFORE_NAMESPACE();
namespace meshcomm::internal::HWY_NAMESPACE {

// The value with the highest key wins, and both zeros have the same. The worst number gets the lowest integer, so that
// the NaNs beyond it wrap around and join the others at the top.
template <class Format, ReduceOp kOp, class D>
HWY_INLINE auto winning_key(D d, hn::Vec<D> bits) {
  const hn::RebindToUnsigned<D> du;  // On Arm, GCC assumes that signed lanes do not wrap.
  const auto sign = hn::Set(du, hwy::SignMask<hn::TFromD<D>>());
  const auto above_zero = hn::BitCast(du, hn::Max(bits, hn::Zero(d)));
  const auto below_zero = hn::Max(hn::BitCast(du, bits), sign);  // With the sign bit.
  const auto lead = kOp == ReduceOp::max ? hn::Sub(above_zero, below_zero) : hn::Sub(below_zero, above_zero);
  return hn::BitCast(d, hn::Add(lead, hn::Set(du, Format::kLargestNumber)));
}

// Takes two vectors at a time from byte `at` for as long as they fit, or else one. Returns where it stopped.
template <class Format, ReduceOp kOp, bool kInPairs, class D, class Job>
HWY_INLINE int64_t pick_vectors(D d, const Job job, int64_t at) {
  using Bits = hn::TFromD<D>;
  const int64_t bytes = job.count * Format::kBytes;
  const int64_t vector = static_cast<int64_t>(hn::Lanes(d)) * Format::kBytes;
  const int64_t gap = kInPairs ? vector : 0;
  const int64_t turn = gap + vector;
  const auto challenge = [&](hn::Vec<D>& best, hn::Vec<D>& best_key, const std::byte* from) HWY_ATTR {
    const auto bits = load_as<Bits>(d, from);
    const auto key = winning_key<Format, kOp>(d, bits);
    best = hn::IfThenElse(hn::Gt(key, best_key), bits, best);
    best_key = hn::Max(key, best_key);
  };
  for (; at + turn <= bytes; at += turn) {
    if (kInPairs) prefetch_ahead(job.inputs, bytes, at, turn, job.prefetches_cold_inputs);
    auto a = load_as<Bits>(d, job.inputs[0] + at), b = load_as<Bits>(d, job.inputs[0] + at + gap);
    auto a_key = winning_key<Format, kOp>(d, a), b_key = winning_key<Format, kOp>(d, b);
    for (size_t input = 1; input < job.inputs.size(); ++input) {
      challenge(a, a_key, job.inputs[input] + at);
      if (kInPairs) challenge(b, b_key, job.inputs[input] + at + gap);
    }
    for (std::byte* const output : job.outputs) {
      store_at(d, a, output + at);
      if (kInPairs) store_at(d, b, output + at + gap);
    }
  }
  return at;
}

template <class Format, ReduceOp kOp, class Job>
HWY_INLINE void pick_extremes(const Job job) {
  using Bits = hwy::SignedFromSize<Format::kBytes>;
  const int64_t in_pairs = pick_vectors<Format, kOp, true>(hn::ScalableTag<Bits>(), job, 0);
  if (in_pairs == job.count * Format::kBytes) return;
  const int64_t done = pick_vectors<Format, kOp, false>(hn::CappedTag<Bits, 8>(), job, in_pairs);
  pick_vectors<Format, kOp, false>(hn::CappedTag<Bits, 1>(), job, done);
}

}  // namespace meshcomm::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
