#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "meshcomm/core/shape.h"

namespace meshcomm::internal {

// How a run of bytes lies in memory: in gapless rows that start `stride` apart or, by default, with no gaps at all.
struct Spacing {
  bool has_gaps() const { return row_bytes != 0; }

  int64_t row_bytes = 0, stride = 0;
  int64_t piece_stride = 0;  // Between runs, in a buffer with gaps that has one for each member.
};

// That of a strided view in row-major order, if its rows are evenly spaced and so long that packing gains nothing.
std::optional<Spacing> spacing_of(Dims shape, Dims strides, int64_t element_bytes);

// Byte number `at` of a run that starts at `start`.
template <class Byte>
struct SpacedBytes {
  Byte* start;
  Spacing spacing = {};
  int64_t at = 0;
};

// Like copy_bytes(). The rows of the two sides need not be equally long.
void copy_spaced(SpacedBytes<std::byte> to, SpacedBytes<const std::byte> from, int64_t bytes, bool streaming);

}  // namespace meshcomm::internal
