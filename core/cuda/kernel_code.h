// What our kernels do, as code for the host and the device alike. A kernel is block_count(args) blocks of
// kThreadsPerBlock threads, each of which calls run_thread(args, block, thread) and depends on no other.
// run_on_host(args) is the same kernel on host memory. It needs nothing from the library.
#pragma once

#include "meshcomm/core/cuda/elements.h"
#include "meshcomm/core/cuda/kernel_args.h"

#ifdef __CUDA_ARCH__
#define MESHCOMM_PRAGMA(text) _Pragma(#text)
#define MESHCOMM_UNROLL(times) MESHCOMM_PRAGMA(unroll times)
#else
#define MESHCOMM_UNROLL(times)
#endif

namespace meshcomm::internal::cuda {

template <typename T, int kCount>
struct [[gnu::may_alias]] alignas(kCount == 1 ? alignof(T) : kCount * sizeof(T)) Pack {
  T values[kCount];
};

MESHCOMM_HOST_DEVICE int64_t blocks_for(int64_t items, int64_t per_block) { return (items - 1) / per_block + 1; }

// ---- copy ----

struct UnitOffsets {
  int64_t to, from;
};

// Division is what a GPU is slowest at, so Index is 32 bits wherever it can be, and the last axis needs none.
template <typename Index>
MESHCOMM_HOST_DEVICE UnitOffsets locate_unit(const CopyBox& box, const CopyAxis* axes, Index unit) {
  Index rest = box.axis_count == 0 ? 0 : unit / static_cast<Index>(box.run_units);
  const int64_t within_run = static_cast<int64_t>(unit - rest * static_cast<Index>(box.run_units)) * box.unit_bytes;
  UnitOffsets offsets{within_run, within_run};
  MESHCOMM_UNROLL(1)
  for (int axis = 0; axis < box.axis_count; ++axis) {
    const auto length = static_cast<Index>(axes[axis].length);
    const Index outer = axis + 1 == box.axis_count ? 0 : rest / length;
    const auto index = static_cast<int64_t>(rest - outer * length);
    offsets.to += index * axes[axis].to_stride;
    offsets.from += index * axes[axis].from_stride;
    rest = outer;
  }
  return offsets;
}

// All loads come before the first store, so that they are in flight together. Unless the first loop is
// unrolled, the arrays are in memory and not in registers.
template <typename Unit>
MESHCOMM_HOST_DEVICE void copy_units(const CopyBox& box, const CopyAxis* axes, int64_t first) {
  Unit units[kUnitsPerThread] = {};
  int64_t targets[kUnitsPerThread] = {};
  MESHCOMM_UNROLL(kUnitsPerThread)
  for (int step = 0; step < kUnitsPerThread; ++step) {
    const int64_t unit = first + step * kThreadsPerBlock;
    if (unit >= box.units) continue;
    const UnitOffsets offsets = box.units <= UINT32_MAX ? locate_unit(box, axes, static_cast<uint32_t>(unit))
                                                        : locate_unit(box, axes, static_cast<uint64_t>(unit));
    units[step] = *reinterpret_cast<const Unit*>(box.from + offsets.from);
    targets[step] = offsets.to;
  }
  for (int step = 0; step < kUnitsPerThread; ++step) {
    if (first + step * kThreadsPerBlock < box.units) *reinterpret_cast<Unit*>(box.to + targets[step]) = units[step];
  }
}

template <int kBoxes, int kAxes>
MESHCOMM_HOST_DEVICE int64_t block_count(const CopyArgsFor<kBoxes, kAxes>& args) {
  return args.tiles;
}

template <int kBoxes, int kAxes>
MESHCOMM_HOST_DEVICE void run_thread(const CopyArgsFor<kBoxes, kAxes>& args, int64_t tile, int thread) {
  int low = 0;
  for (int high = args.box_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (args.boxes[middle].first_tile <= tile ? low : high) = middle;
  }
  const CopyBox& box = args.boxes[low];
  const CopyAxis* const axes = args.axes + box.first_axis;
  const int64_t first = (tile - box.first_tile) * kUnitsPerTile + thread;
  if (first >= box.units) return;
  if (box.unit_bytes == 16) return copy_units<Pack<uint32_t, 4>>(box, axes, first);
  if (box.unit_bytes == 8) return copy_units<Pack<uint32_t, 2>>(box, axes, first);
  if (box.unit_bytes == 4) return copy_units<Pack<uint32_t, 1>>(box, axes, first);
  if (box.unit_bytes == 2) return copy_units<Pack<uint16_t, 1>>(box, axes, first);
  copy_units<uint8_t>(box, axes, first);
}

// ---- reduce ----

template <class Element, int kCount>
MESHCOMM_HOST_DEVICE void reduce_pack(const ReduceArgs& args, int64_t first) {
  using Stored = Pack<typename Element::Stored, kCount>;
  const int64_t offset = first * static_cast<int64_t>(sizeof(typename Element::Stored));
  typename Element::Wide totals[kCount];
  Stored pack = *reinterpret_cast<const Stored*>(args.inputs[0] + offset);
  for (int lane = 0; lane < kCount; ++lane) totals[lane] = Element::widen(pack.values[lane]);
  for (int input = 1; input < args.input_count; ++input) {
    const std::byte* const from = args.input_stride ? args.inputs[0] + input * args.input_stride : args.inputs[input];
    pack = *reinterpret_cast<const Stored*>(from + offset);
    for (int lane = 0; lane < kCount; ++lane) {
      totals[lane] = Element::combine(args.op, totals[lane], Element::widen(pack.values[lane]));
    }
  }
  for (int lane = 0; lane < kCount; ++lane) {
    if (args.op == ReduceOp::avg) totals[lane] = Element::divide(totals[lane], args.divisor);
    pack.values[lane] = Element::narrow(totals[lane]);
  }
  for (int output = 0; output < args.output_count; ++output) {
    *reinterpret_cast<Stored*>(args.outputs[output] + offset) = pack;
  }
}

// Elements for one thread. More than four would cost every dtype the registers of the widest.
template <class Element>
inline constexpr int kLanes = sizeof(typename Element::Stored) >= 4 ? kWidestAccess / sizeof(typename Element::Stored)
                                                                    : 4;

MESHCOMM_HOST_DEVICE int64_t block_count(const ReduceArgs& args) {
  const int lanes = with_element(args.dtype, [](auto element) { return kLanes<decltype(element)>; });
  return blocks_for(args.count, lanes * kThreadsPerBlock);
}

MESHCOMM_HOST_DEVICE void run_thread(const ReduceArgs& args, int64_t block, int thread) {
  with_element(args.dtype, [&](auto element) {
    using Element = decltype(element);
    constexpr int kCount = kLanes<Element>;
    const int64_t begin = block * kThreadsPerBlock * kCount;
    const int64_t end = begin + kThreadsPerBlock * kCount;
    if (args.is_aligned && end <= args.count) return reduce_pack<Element, kCount>(args, begin + thread * kCount);
    for (int64_t at = begin + thread; at < end && at < args.count; at += kThreadsPerBlock) {
      reduce_pack<Element, 1>(args, at);
    }
  });
}

// ---- fill ----
// A thread takes one aligned stretch of kWidestAccess bytes. Only the first and the last can be partial.

MESHCOMM_HOST_DEVICE int64_t misalignment(const FillArgs& args) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(args.to) % kWidestAccess);
}

MESHCOMM_HOST_DEVICE int64_t block_count(const FillArgs& args) {
  return blocks_for(misalignment(args) + args.bytes, kWidestAccess * kThreadsPerBlock);
}

MESHCOMM_HOST_DEVICE void run_thread(const FillArgs& args, int64_t block, int thread) {
  using Unit = Pack<uint32_t, 4>;
  const int64_t begin = (block * kThreadsPerBlock + thread) * kWidestAccess - misalignment(args);
  if (begin >= 0 && begin + kWidestAccess <= args.bytes) {
    *reinterpret_cast<Unit*>(args.to + begin) = *reinterpret_cast<const Unit*>(args.pattern);
    return;
  }
  for (int64_t at = begin < 0 ? 0 : begin; at < begin + kWidestAccess && at < args.bytes; ++at) {
    args.to[at] = args.pattern[at - begin];
  }
}

// ---- cast ----

// Rounding twice to nearest can miss by one place. Rounding to an odd last bit first cannot.
MESHCOMM_HOST_DEVICE float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const auto bits = same_bits<uint32_t>(nearest);
  const bool is_inexact = nearest < value || nearest > value;
  if (!is_inexact || (bits & 1) != 0) return nearest;
  return same_bits<float>((nearest > value) == (value > 0) ? bits - 1 : bits + 1);
}

MESHCOMM_HOST_DEVICE int64_t block_count(const CastArgs& args) { return blocks_for(args.count, kUnitsPerTile); }

MESHCOMM_HOST_DEVICE void run_thread(const CastArgs& args, int64_t block, int thread) {
  const int64_t end = (block + 1) * kUnitsPerTile;
  for (int64_t at = block * kUnitsPerTile + thread; at < end && at < args.count; at += kThreadsPerBlock) {
    const float value = with_float(args.from_dtype, [&](auto element) -> float {
      using Stored = typename decltype(element)::Stored;
      const auto wide = element.widen(reinterpret_cast<const Pack<Stored, 1>*>(args.from)[at].values[0]);
      return sizeof(Stored) == 8 && args.to_dtype != DType::float32 ? round_to_odd(wide) : static_cast<float>(wide);
    });
    with_float(args.to_dtype, [&](auto element) {
      reinterpret_cast<Pack<typename decltype(element)::Stored, 1>*>(args.to)[at].values[0] = element.narrow(value);
    });
  }
}

template <class Args>
void run_on_host(const Args& args) {
  for (int64_t block = 0, blocks = block_count(args); block < blocks; ++block) {
    for (int thread = 0; thread < kThreadsPerBlock; ++thread) run_thread(args, block, thread);
  }
}

}  // namespace meshcomm::internal::cuda
