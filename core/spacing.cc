#include "meshcomm/core/spacing.h"

#include <algorithm>

#include "meshcomm/core/box_copy.h"
#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal {
namespace {

constexpr int64_t kShortestSpacedRow = 1 << 10;

template <class Byte>
class Cursor {
 public:
  Cursor(SpacedBytes<Byte> place, int64_t bytes) : spacing_(place.spacing) {
    const bool is_gapless = !spacing_.has_gaps();
    const int64_t column = is_gapless ? place.at : place.at % spacing_.row_bytes;
    next_ = place.start + column + (is_gapless ? 0 : place.at / spacing_.row_bytes * spacing_.stride);
    left_in_row_ = is_gapless ? bytes : spacing_.row_bytes - column;
  }

  // How many bytes follow each other from here. To be asked before each take().
  int64_t gapless() {
    if (left_in_row_ == 0) {
      next_ += spacing_.stride - spacing_.row_bytes;
      left_in_row_ = spacing_.row_bytes;
    }
    return left_in_row_;
  }

  Byte* take(int64_t bytes) {
    left_in_row_ -= bytes;
    return std::exchange(next_, next_ + bytes);
  }

 private:
  const Spacing spacing_;
  Byte* next_;
  int64_t left_in_row_;
};

}  // namespace

std::optional<Spacing> spacing_of(Dims shape, Dims strides, int64_t element_bytes) {
  const BoxCopy packing = plan_copy(nullptr, row_major_strides(shape), nullptr, strides, shape, element_bytes);
  if (packing.axes.size() != 1 || packing.run_bytes < kShortestSpacedRow) return std::nullopt;
  return Spacing{packing.run_bytes, packing.axes[0].from_stride};
}

void copy_spaced(SpacedBytes<std::byte> to, SpacedBytes<const std::byte> from, int64_t bytes, bool streaming) {
  Cursor writer(to, bytes);
  Cursor reader(from, bytes);
  while (bytes > 0) {
    const int64_t length = std::min({bytes, writer.gapless(), reader.gapless()});
    if (streaming) {
      stream_unfenced(writer.take(length), reader.take(length), length);
    } else {
      copy_bytes(writer.take(length), reader.take(length), length);
    }
    bytes -= length;
  }
  if (streaming) fence_streams();
}

}  // namespace meshcomm::internal
