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

MESHCOMM_HOST_DEVICE int offset_in(int bytes, const std::byte* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % bytes);
}

// ---- copy ----

struct ChunkPlace {
  std::byte* to;  // These two are its run's.
  const std::byte* from;
  int index;  // Among the run's chunks.
};

// Division is what a GPU is slowest at, and the last axis needs none.
MESHCOMM_HOST_DEVICE ChunkPlace locate_chunk(const CopyBox& box, const CopyAxis* axes, uint32_t chunk) {
  uint32_t rest = box.axis_count == 0 ? 0 : chunk / box.run_chunks;
  ChunkPlace place{box.to, box.from, static_cast<int>(chunk - rest * box.run_chunks)};
  MESHCOMM_UNROLL(1)
  for (int axis = 0; axis < box.axis_count; ++axis) {
    const auto length = static_cast<uint32_t>(axes[axis].length);
    const uint32_t outer = axis + 1 == box.axis_count ? 0 : rest / length;
    const int64_t index = rest - outer * length;
    place.to += index * axes[axis].to_stride;
    place.from += index * axes[axis].from_stride;
    rest = outer;
  }
  return place;
}

// The GPU's memory is written in whole sectors. One that a run fills only in part has to be read too, which is faster
// when it is asked for ahead.
MESHCOMM_HOST_DEVICE void fetch_shared_sector([[maybe_unused]] const std::byte* run, [[maybe_unused]] int bytes,
                                              [[maybe_unused]] int begin, [[maybe_unused]] int end) {
#ifdef __CUDA_ARCH__
  constexpr int kSectorBytes = 32;
  const bool is_first = begin <= 0 && offset_in(kSectorBytes, run) != 0;
  const bool is_last = begin < bytes && end >= bytes && offset_in(kSectorBytes, run + bytes) != 0;
  if (is_first || is_last) asm volatile("prefetch.global.L2 [%0];" ::"l"(is_first ? run : run + bytes - 1));
#endif
}

// All loads come before the first store, so that they are in flight together. Unless the loops are unrolled, the arrays
// are in memory and not in registers.
template <typename Unit, int kUnits>
MESHCOMM_HOST_DEVICE void copy_chunks(const CopyBox& box, const CopyAxis* axes, uint32_t first) {
  using Chunk = Pack<Unit, kUnits>;
  constexpr int kUnitBytes = sizeof(Unit), kChunkBytes = sizeof(Chunk);
  constexpr unsigned kAllUnits = (1U << kUnits) - 1;
  Chunk chunks[kChunksPerThread] = {};
  Chunk* targets[kChunksPerThread] = {};
  unsigned loaded[kChunksPerThread] = {};  // A bit for each unit.
  MESHCOMM_UNROLL(kChunksPerThread)
  for (int step = 0; step < kChunksPerThread; ++step) {
    const uint32_t chunk = first + step * kThreadsPerBlock;
    if (chunk >= box.chunks) continue;
    const ChunkPlace place = locate_chunk(box, axes, chunk);
    const int begin = place.index * kChunkBytes - (kUnits == 1 ? 0 : offset_in(kChunkBytes, place.to));
    if (box.has_gaps) fetch_shared_sector(place.to, box.run_bytes, begin, begin + kChunkBytes);
    targets[step] = reinterpret_cast<Chunk*>(place.to + begin);
    const auto* const source = reinterpret_cast<const Unit*>(place.from + begin);
    if (kUnits == 1 || (begin >= 0 && begin + kChunkBytes <= box.run_bytes)) {
      loaded[step] = kAllUnits;
      MESHCOMM_UNROLL(kUnits)
      for (int unit = 0; unit < kUnits; ++unit) chunks[step].values[unit] = source[unit];
    } else if constexpr (kUnits > 1) {
      MESHCOMM_UNROLL(kUnits)
      for (int unit = 0; unit < kUnits; ++unit) {
        if (static_cast<uint32_t>(begin + unit * kUnitBytes) >= static_cast<uint32_t>(box.run_bytes)) continue;
        loaded[step] |= 1U << unit;
        chunks[step].values[unit] = source[unit];
      }
    }
  }
  MESHCOMM_UNROLL(kChunksPerThread)
  for (int step = 0; step < kChunksPerThread; ++step) {
    if (loaded[step] == kAllUnits) {
      *targets[step] = chunks[step];
      continue;
    }
    MESHCOMM_UNROLL(kUnits)
    for (int unit = 0; unit < kUnits; ++unit) {
      if ((loaded[step] >> unit & 1) != 0) targets[step]->values[unit] = chunks[step].values[unit];
    }
  }
}

template <typename Unit>
inline constexpr int kUnitsPerChunk = chunk_bytes(sizeof(Unit)) / sizeof(Unit);

template <typename Unit>
MESHCOMM_HOST_DEVICE void copy_in_units(const CopyBox& box, const CopyAxis* axes, uint32_t first) {
  if (kUnitsPerChunk<Unit> == 1 || box.run_bytes == box.unit_bytes) return copy_chunks<Unit, 1>(box, axes, first);
  copy_chunks<Unit, kUnitsPerChunk<Unit>>(box, axes, first);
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
  const auto first = static_cast<uint32_t>((tile - box.first_tile) * kChunksPerTile + thread);
  if (first >= box.chunks) return;
  if (box.unit_bytes == 16) return copy_in_units<Pack<uint32_t, 4>>(box, axes, first);
  if (box.unit_bytes == 8) return copy_in_units<Pack<uint32_t, 2>>(box, axes, first);
  if (box.unit_bytes == 4) return copy_in_units<Pack<uint32_t, 1>>(box, axes, first);
  if (box.unit_bytes == 2) return copy_in_units<Pack<uint16_t, 1>>(box, axes, first);
  copy_in_units<uint8_t>(box, axes, first);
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

MESHCOMM_HOST_DEVICE int64_t block_count(const FillArgs& args) {
  return blocks_for(offset_in(kWidestAccess, args.to) + args.bytes, kWidestAccess * kThreadsPerBlock);
}

MESHCOMM_HOST_DEVICE void run_thread(const FillArgs& args, int64_t block, int thread) {
  using Unit = Pack<uint32_t, 4>;
  const int64_t begin = (block * kThreadsPerBlock + thread) * kWidestAccess - offset_in(kWidestAccess, args.to);
  if (begin >= 0 && begin + kWidestAccess <= args.bytes) {
    *reinterpret_cast<Unit*>(args.to + begin) = *reinterpret_cast<const Unit*>(args.pattern);
    return;
  }
  for (int64_t at = begin < 0 ? 0 : begin; at < begin + kWidestAccess && at < args.bytes; ++at) {
    args.to[at] = args.pattern[at - begin];
  }
}

// ---- cast ----

inline constexpr int kCastsPerBlock = 4 * kThreadsPerBlock;

// Rounding twice to nearest can miss by one place. Rounding to an odd last bit first cannot.
MESHCOMM_HOST_DEVICE float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const auto bits = same_bits<uint32_t>(nearest);
  const bool is_inexact = nearest < value || nearest > value;
  if (!is_inexact || (bits & 1) != 0) return nearest;
  return same_bits<float>((nearest > value) == (value > 0) ? bits - 1 : bits + 1);
}

MESHCOMM_HOST_DEVICE int64_t block_count(const CastArgs& args) { return blocks_for(args.count, kCastsPerBlock); }

MESHCOMM_HOST_DEVICE void run_thread(const CastArgs& args, int64_t block, int thread) {
  const int64_t end = (block + 1) * kCastsPerBlock;
  for (int64_t at = block * kCastsPerBlock + thread; at < end && at < args.count; at += kThreadsPerBlock) {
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
