// What our four kernels are given. Each struct is plain data and travels as the kernel's parameter, so a launch needs
// no table in device memory and a graph can replay it.
//
// for_each_buffer(args, visit) calls visit(pointer, bytes, is_written) for each device pointer in `args`, with the
// distance from it to the end of the last byte that the kernel touches. `pointer` is a reference to the field, either
// a std::byte*& or a const std::byte*&, so a simulator can check it and point it at its own mapping.
#pragma once

#include <cstddef>
#include <cstdint>

#include "meshcomm/core/dtype.h"

namespace meshcomm::internal::cuda {

inline constexpr int kThreadsPerBlock = 256;
inline constexpr int kWidestAccess = 16;  // Bytes.

// ---- copy ----
// A box is a set of gapless runs. Each run is cut into chunks where its target is aligned to one, so that a chunk is
// one store however narrow the units are in which it must be loaded. Only a run's first and last can be partial.
// A block copies one tile of consecutive chunks of one box, and neighbouring threads take neighbouring chunks.
inline constexpr int kChunksPerThread = 2;
inline constexpr int kChunksPerTile = kChunksPerThread * kThreadsPerBlock;
inline constexpr int64_t kMostBoxBytes = 1 << 30;  // Counting in 32 bits saves a quarter of the registers.

// For runs of more than one unit. A thread has a register for each unit, so narrow ones get shorter chunks.
constexpr int chunk_bytes(int unit_bytes) { return unit_bytes < 4 ? 8 : kWidestAccess; }

struct CopyAxis {
  int64_t length, to_stride, from_stride;  // Strides are in bytes.
};

struct CopyBox {
  std::byte* to;
  const std::byte* from;
  int64_t first_tile;  // Among the tiles of all boxes.
  int32_t run_bytes;
  uint32_t chunks, run_chunks;  // As if each run had as many as the one that has most.
  int16_t first_axis, axis_count;
  int32_t unit_bytes;
  bool has_gaps;  // Between the runs of its target.
};

template <int kBoxes, int kAxes>
struct CopyArgsFor {
  static constexpr int kMaxBoxes = kBoxes, kMaxAxes = kAxes;

  int box_count = 0, axis_count = 0;
  int64_t tiles = 0;
  CopyBox boxes[kBoxes];
  CopyAxis axes[kAxes];
};
using CopyArgs = CopyArgsFor<320, 704>;  // All that fits the 32,764 bytes of a kernel's parameters.

template <class Visit>
void for_each_buffer(CopyArgs& args, Visit visit) {
  for (int index = 0; index < args.box_count; ++index) {
    CopyBox& box = args.boxes[index];
    int64_t to_bytes = box.run_bytes;
    int64_t from_bytes = to_bytes;
    for (int axis = box.first_axis; axis < box.first_axis + box.axis_count; ++axis) {
      to_bytes += (args.axes[axis].length - 1) * args.axes[axis].to_stride;
      from_bytes += (args.axes[axis].length - 1) * args.axes[axis].from_stride;
    }
    visit(box.from, from_bytes, false);
    visit(box.to, to_bytes, true);
  }
}

// ---- reduce ----
// The arithmetic of core/reduction.h, bit for bit, except for the payload of a NaN.
struct ReduceArgs {
  static constexpr int kMaxInputs = 448, kMaxOutputs = 16;

  int64_t count = 0;
  DType dtype = DType::float32;
  ReduceOp op = ReduceOp::sum;
  int divisor = 1;  // For avg.
  int input_count = 0, output_count = 0;
  bool is_aligned = false;  // Whether every buffer starts at a multiple of kWidestAccess.
  // When not 0, only inputs[0] is set, and each further input starts this many bytes after the one before it.
  int64_t input_stride = 0;
  const std::byte* inputs[kMaxInputs];
  std::byte* outputs[kMaxOutputs];
};

template <class Visit>
void for_each_buffer(ReduceArgs& args, Visit visit) {
  const int64_t bytes = args.count * size_of(args.dtype);
  if (args.input_stride != 0) {
    visit(args.inputs[0], (args.input_count - 1) * args.input_stride + bytes, false);
  } else {
    for (int input = 0; input < args.input_count; ++input) visit(args.inputs[input], bytes, false);
  }
  for (int output = 0; output < args.output_count; ++output) visit(args.outputs[output], bytes, true);
}

// ---- fill ----
struct FillArgs {
  std::byte* to;
  int64_t bytes;
  alignas(kWidestAccess) std::byte pattern[kWidestAccess];  // The byte at address a becomes pattern[a % 16].
};

template <class Visit>
void for_each_buffer(FillArgs& args, Visit visit) {
  visit(args.to, args.bytes, true);
}

// ---- cast ----
// Between two different floating-point dtypes, as cast_on_cpu does it. Both buffers are aligned to their elements.
struct CastArgs {
  std::byte* to;
  const std::byte* from;
  int64_t count;
  DType to_dtype, from_dtype;
};

template <class Visit>
void for_each_buffer(CastArgs& args, Visit visit) {
  visit(args.from, args.count * size_of(args.from_dtype), false);
  visit(args.to, args.count * size_of(args.to_dtype), true);
}

}  // namespace meshcomm::internal::cuda
