// The sum or average of two bfloat16 buffers. The number of vector instructions bounds its speed, so it is kept low.
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(MESHCOMM_CORE_BFLOAT16_SUM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHCOMM_CORE_BFLOAT16_SUM_INL_H
#undef MESHCOMM_CORE_BFLOAT16_SUM_INL_H
#else
#define MESHCOMM_CORE_BFLOAT16_SUM_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

#include "meshcomm/core/float_formats-inl.h"
#include "meshcomm/core/prefetch.h"

HWY_BEFORE_NAMESPACE();
namespace meshcomm::internal::HWY_NAMESPACE {

// Leaves the rounded high half of each sum in its low half. Read as an integer, divided by 2^16 and added to a float
// whose last place is worth 1, the bits are rounded by the multiply-add unit, which on Zen has nothing else to do. The
// conversion first rounds off up to 7 bits. That is harmless only because a sum of two bfloat16, or half of one, is on
// a tie or at least 2^7 of float32's last places from it.
template <class D>
HWY_INLINE auto round_sum_of_two(D d, hn::Vec<D> sum, bool averages) {
  if (averages) sum = hn::Mul(sum, hn::Set(d, 0.5F));
  const auto bits = hn::ConvertTo(d, hn::BitCast(hn::RebindToSigned<D>(), sum));
  return hn::BitCast(hn::RebindToUnsigned<D>(), hn::MulAdd(bits, hn::Set(d, 0x1p-16F), hn::Set(d, 0x1.8p23F)));
}

// The low halves of the two, lane by lane.
template <class D>
HWY_INLINE auto join_low_halves([[maybe_unused]] D du, hn::Vec<D> low, hn::Vec<D> high) {
#if HWY_TARGET == HWY_SCALAR
  return hn::Or(hn::ShiftLeft<16>(high), hn::And(low, hn::Set(du, 0xffff)));
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  const __m512i from_low_half = _mm512_set4_epi32(0x0d0c0000, 0x09080000, 0x05040000, 0x01000000);
  return hn::Vec<D>{_mm512_mask_shuffle_epi8(low.raw, 0xcccc'cccc'cccc'cccc, high.raw, from_low_half)};
#else
  const hn::Repartition<uint16_t, D> d16;
  return hn::BitCast(du, hn::OddEven(hn::BitCast(d16, hn::ShiftLeft<16>(high)), hn::BitCast(d16, low)));
#endif
}

// Sums one vector's bytes. With kLooksBack it also reads the element before them, and uses nothing of it: x86 can mask
// a vector as it loads it, but not shift it.
template <bool kLooksBack, class D>
HWY_INLINE auto sum_bfloat16_vector(D d, const std::byte* first, const std::byte* second, bool averages) {
  const hn::RebindToUnsigned<D> du;
  const auto odd = [&](const std::byte* from) HWY_ATTR {
    return hn::BitCast(d, hn::And(load_as<uint32_t>(d, from), hn::Set(du, 0xffff0000)));
  };
  const auto even = [&](const std::byte* from) HWY_ATTR {
    return kLooksBack ? odd(from - BFloat16::kBytes) : hn::BitCast(d, hn::ShiftLeft<16>(load_as<uint32_t>(d, from)));
  };
  return join_low_halves(du, round_sum_of_two(d, hn::Add(even(first), even(second)), averages),
                         round_sum_of_two(d, hn::Add(odd(first), odd(second)), averages));
}

// Sums four vectors at a time from the start for as long as they fit, and returns the element where it stopped. A turn
// stores last and looks no further back than its own start, where a load would wait for the last turn's store.
template <class D, class Job>
HWY_INLINE int64_t sum_two_bfloat16(D d, const Job job) {
  constexpr bool kLooksBack = HWY_MAX_BYTES != kLine;  // Or every such load would straddle two lines.
  const auto vector = static_cast<int64_t>(hn::Lanes(d) * sizeof(float));
  const int64_t turn = 4 * vector / BFloat16::kBytes;
  const int64_t end = job.count - job.count % turn;
  for (int64_t at = 0; at < end; at += turn) {
    const int64_t offset = at * BFloat16::kBytes;
    prefetch_ahead(job.inputs, job.count * BFloat16::kBytes, offset, 4 * vector, job.prefetches_cold_inputs);
    const std::byte* const first = job.inputs[0] + offset;
    const std::byte* const second = job.inputs[1] + offset;
    const auto a = sum_bfloat16_vector<false>(d, first, second, job.averages);
    const auto b = sum_bfloat16_vector<kLooksBack>(d, first + vector, second + vector, job.averages);
    const auto c = sum_bfloat16_vector<kLooksBack>(d, first + 2 * vector, second + 2 * vector, job.averages);
    const auto e = sum_bfloat16_vector<kLooksBack>(d, first + 3 * vector, second + 3 * vector, job.averages);
    for (std::byte* const output : job.outputs) {
      store_at(d, a, output + offset);
      store_at(d, b, output + offset + vector);
      store_at(d, c, output + offset + 2 * vector);
      store_at(d, e, output + offset + 3 * vector);
    }
  }
  return end;
}

}  // namespace meshcomm::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
