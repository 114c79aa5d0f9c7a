#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "meshcomm/core/dtype.h"

namespace meshcomm::internal {

// Combines flat buffers element by element, in the order given, and stores the result in every output. An output
// may be one of the inputs. 16-bit and 8-bit floats accumulate in float32 and are rounded once; avg is a sum and
// one division; NaN wins in min and max. An element's result depends on its inputs alone, but for
// which of several NaNs it keeps: that varies with its position, the number of outputs, strands and the processor.
struct Reduction {
  absl::Span<const std::byte* const> inputs;
  absl::Span<std::byte* const> outputs;
  int64_t count = 0;
  DType dtype = DType::float32;
  ReduceOp op = ReduceOp::sum;
  bool prefetches_cold_inputs = false;  // See kColdLeadBytes.
};

// Kernels have code of their own for a pair.
using TwoInputs = std::array<const std::byte*, 2>;

// Whether `op` has a meaning for `inputs` values of `dtype`.
absl::Status check_reducible(DType dtype, ReduceOp op, int inputs);

// Whether its kernel widens floats to float32 and rounds them back.
constexpr bool converts_elements(DType dtype, ReduceOp op) {
  return is_floating(dtype) && size_of(dtype) <= 2 && op != ReduceOp::min && op != ReduceOp::max;
}

// Whether its kernel takes longer than fetching the inputs does, even from a far core.
constexpr bool reduces_slowly(DType dtype, ReduceOp op) {
  if (is_floating(dtype)) return size_of(dtype) == 1 && converts_elements(dtype, op);
  return op == (is_complex(dtype) ? ReduceOp::product : ReduceOp::avg);
}

void reduce_on_cpu(const Reduction& reduction);

// What that calls for two or more inputs. A caller with many short reductions, or time to spare first, looks it up
// once.
using ReduceKernel = void(const Reduction&);
ReduceKernel* reduce_kernel(DType dtype, ReduceOp op);

// A sum of two inputs, with unfenced non-temporal stores. `to` starts a cache line, and `bytes` is a number of blocks.
inline constexpr int64_t kStreamedSumBlockBytes = 256;
using StreamedSum = void(std::byte* to, const std::byte* first, const std::byte* second, int64_t bytes);
StreamedSum* streamed_sum_kernel(DType dtype);  // Null, but for floats of 16 or 32 bits.

// Converts between floating-point dtypes, to the nearest value and to even on a tie.
void cast_on_cpu(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype, int64_t count);

}  // namespace meshcomm::internal
