// How each float format is loaded into a vector of float32 or float64, and rounded back to its own bits.
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(MESHCOMM_CORE_FLOAT_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHCOMM_CORE_FLOAT_FORMATS_INL_H
#undef MESHCOMM_CORE_FLOAT_FORMATS_INL_H
#else
#define MESHCOMM_CORE_FLOAT_FORMATS_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace meshcomm::internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T, class D>
HWY_INLINE auto load_as(D, const std::byte* from) {
  return hn::LoadU(hn::Rebind<T, D>(), reinterpret_cast<const T*>(from));
}

template <class D, class V>
HWY_INLINE void store_at(D, V lanes, std::byte* to) {
  hn::StoreU(lanes, hn::Rebind<hn::TFromV<V>, D>(), reinterpret_cast<hn::TFromV<V>*>(to));
}

template <typename T>
struct Native {
  using Wide = T;
  static constexpr int64_t kBytes = sizeof(T);

  template <class D>
  static HWY_INLINE auto load(D d, const std::byte* from) {
    return load_as<T>(d, from);
  }
  template <class D>
  static HWY_INLINE auto narrow(D, hn::Vec<D> value) {
    return value;
  }
};

// Drops the low kDropped bits of each lane, to the nearest and to even on a tie.
template <int kDropped, class D>
HWY_INLINE auto round_off(D d, hn::Vec<D> bits) {
  const auto last_kept = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(d, 1));
  return hn::ShiftRight<kDropped>(hn::Add(hn::Add(bits, last_kept), hn::Set(d, (1 << (kDropped - 1)) - 1)));
}

// Highway's own conversion truncates in some versions.
struct BFloat16 {
  using Wide = float;
  static constexpr int64_t kBytes = 2;
  static constexpr int32_t kLargestNumber = 0x7f80;  // The last bits before the NaNs.

  template <class D>
  static HWY_INLINE auto load(D d, const std::byte* from) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), load_as<uint16_t>(d, from))));
  }
  template <class D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> value) {
    return narrow_tame(
        d, hn::IfThenElse(hn::IsNaN(value), hn::BitCast(d, hn::Set(hn::RebindToUnsigned<D>(), 0x7fc00000)), value));
  }
  // For a value that, if it is NaN, has zeros in its low half, so that rounding leaves it one.
  template <class D>
  static HWY_INLINE auto narrow_tame(D, hn::Vec<D> value) {
    const hn::RebindToUnsigned<D> du;
    return hn::DemoteTo(hn::Rebind<uint16_t, D>(),
                        hn::BitCast(hn::RebindToSigned<D>(), round_off<16>(du, hn::BitCast(du, value))));
  }
};

// A sign, an exponent and kMantissa bits. Without kHasInfinity, only all ones is NaN, and what is too large becomes it.
template <typename Bits, int kMantissa, bool kHasInfinity>
struct SmallFloat {
  using Wide = float;
  static constexpr int64_t kBytes = sizeof(Bits);
  static constexpr int kSignPlace = 8 * sizeof(Bits) - 1;
  static constexpr int kBias = (1 << (kSignPlace - kMantissa - 1)) - 1;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr int32_t kNaN = (1 << kSignPlace) - 1;
  static constexpr int32_t kTooLarge = kHasInfinity ? (kNaN >> kMantissa) << kMantissa : kNaN;
  static constexpr int32_t kLargestNumber = kHasInfinity ? kTooLarge : kNaN - 1;
  static constexpr int32_t kRebias = (127 - kBias) << 23;
  // A float32 whose last place is worth this format's smallest subnormal.
  static constexpr int32_t kSubnormalScale = (127 + 24 - kBias - kMantissa) << 23;

  template <class D>
  static HWY_INLINE auto load(D d, const std::byte* from) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::PromoteTo(di, load_as<Bits>(d, from));
    const auto magnitude = hn::And(bits, hn::Set(di, kNaN));
    const auto shifted = hn::ShiftLeft<kDropped>(magnitude);
    const auto scale = hn::Set(di, kSubnormalScale);
    const auto subnormal = hn::BitCast(di, hn::Sub(hn::BitCast(d, hn::Or(scale, magnitude)), hn::BitCast(d, scale)));
    const auto finite = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 1 << kMantissa)), subnormal,
                                       hn::Add(shifted, hn::Set(di, kRebias)));
    const auto wide =
        hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kTooLarge)), finite, hn::Or(shifted, hn::Set(di, 0x7f800000)));
    return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<31>(hn::ShiftRight<kSignPlace>(bits))));
  }

  template <class D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> value) {
    const hn::RebindToSigned<D> di;
    const auto magnitude = hn::BitCast(di, hn::Abs(value));
    const auto scale = hn::Set(di, kSubnormalScale);
    const auto subnormal = hn::Sub(hn::BitCast(di, hn::Add(hn::Abs(value), hn::BitCast(d, scale))), scale);
    const auto normal = round_off<kDropped>(di, hn::Sub(magnitude, hn::Set(di, kRebias)));
    const auto finite = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kRebias + (1 << 23))), subnormal,
                                       hn::Min(normal, hn::Set(di, kTooLarge)));
    const auto bits = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, 0x7f800000)), hn::Set(di, kNaN), finite);
    const auto sign = hn::And(hn::BroadcastSignBit(hn::BitCast(di, value)), hn::Set(di, 1 << kSignPlace));
    return hn::DemoteTo(hn::Rebind<Bits, D>(), hn::Or(bits, sign));
  }
};

using Float8E4M3FN = SmallFloat<uint8_t, 3, false>;
using Float8E5M2 = SmallFloat<uint8_t, 2, true>;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
// Where Highway emulates these two conversions, it neither rounds nor keeps NaN, so only the real ones are used.
struct Float16 {
  using Wide = float;
  static constexpr int64_t kBytes = 2;
  static constexpr int32_t kLargestNumber = 0x7c00;

  template <class D>
  static HWY_INLINE auto load(D d, const std::byte* from) {
    return hn::PromoteTo(d, load_as<hwy::float16_t>(d, from));
  }
  template <class D>
  static HWY_INLINE auto narrow(D, hn::Vec<D> value) {
    return hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), value);
  }
};
#else
using Float16 = SmallFloat<uint16_t, 10, true>;
#endif

template <class Format, class V>
HWY_INLINE V add(Format, V a, V b) {
  return hn::Add(a, b);
}

// Rounds what was worked out from loaded values alone.
template <class Format, class D>
HWY_INLINE auto narrow_result(Format, D d, hn::Vec<D> value) {
  return Format::narrow(d, value);
}

// A NaN is then one of those values or the processor's own.
template <class D>
HWY_INLINE auto narrow_result(BFloat16, D d, hn::Vec<D> value) {
  return BFloat16::narrow_tame(d, value);
}

// Two vectors' worth of elements, in whichever order is quickest: store_pair() undoes it.
template <class Format, class D>
HWY_INLINE void load_pair(Format, D d, const std::byte* from, hn::Vec<D>& first, hn::Vec<D>& second) {
  first = Format::load(d, from);
  second = Format::load(d, from + hn::Lanes(d) * Format::kBytes);
}

template <class Format, class D, class Outputs>
HWY_INLINE void store_pair(Format, D d, hn::Vec<D> first, hn::Vec<D> second, const Outputs& outputs, int64_t offset) {
  const auto first_stored = Format::narrow(d, first);
  const auto second_stored = Format::narrow(d, second);
  for (std::byte* const output : outputs) {
    store_at(d, first_stored, output + offset);
    store_at(d, second_stored, output + offset + hn::Lanes(d) * Format::kBytes);
  }
}

// Taking the low and the high half of each 32 bits moves nothing between lanes.
template <class D>
HWY_INLINE void load_pair(BFloat16, D d, const std::byte* from, hn::Vec<D>& low, hn::Vec<D>& high) {
  const auto both = load_as<uint32_t>(d, from);
  low = hn::BitCast(d, hn::ShiftLeft<16>(both));
  high = hn::BitCast(d, hn::And(both, hn::Set(hn::RebindToUnsigned<D>(), 0xffff0000)));
}

template <class D, class Outputs>
HWY_INLINE void store_pair(BFloat16, D d, hn::Vec<D> low, hn::Vec<D> high, const Outputs& outputs, int64_t offset) {
  const hn::RebindToUnsigned<D> du;
#if HWY_TARGET == HWY_SCALAR
  const auto both =
      hn::Or(round_off<16>(du, hn::BitCast(du, low)), hn::ShiftLeft<16>(round_off<16>(du, hn::BitCast(du, high))));
#else
  // In 16-bit lanes, one rounding serves both vectors.
  const hn::Repartition<uint16_t, D> d16;
  const auto kept = hn::OddEven(hn::BitCast(d16, high), hn::BitCast(d16, hn::ShiftRight<16>(hn::BitCast(du, low))));
  const auto dropped = hn::OddEven(hn::BitCast(d16, hn::ShiftLeft<16>(hn::BitCast(du, high))), hn::BitCast(d16, low));
  // Its top bit says to round up. One less turns a tie down where what is kept is even.
  const auto untied = hn::SaturatedSub(dropped, hn::AndNot(kept, hn::Set(d16, 1)));
  const auto both = hn::BitCast(du, hn::Add(kept, hn::ShiftRight<15>(untied)));
#endif
  for (std::byte* const output : outputs) store_at(d, both, output + offset);
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
// The same bits as an addition, which on Zen would queue for the units that convert.
template <class V>
HWY_INLINE V add(Float16, V a, V b) {
  return hn::MulAdd(a, hn::Set(hn::DFromV<V>(), 1.0F), b);
}

// One store of both halves.
template <class D, class Outputs>
HWY_INLINE void store_pair(Float16, D d, hn::Vec<D> first, hn::Vec<D> second, const Outputs& outputs, int64_t offset) {
  const hn::Rebind<uint16_t, D> half;
  const hn::Repartition<uint16_t, D> whole;
  const auto both =
      hn::Combine(whole, hn::BitCast(half, Float16::narrow(d, second)), hn::BitCast(half, Float16::narrow(d, first)));
  for (std::byte* const output : outputs) store_at(whole, both, output + offset);
}
#endif

}  // namespace meshcomm::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
