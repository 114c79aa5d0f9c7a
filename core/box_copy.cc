#include "meshcomm/core/box_copy.h"

#include <algorithm>
#include <cstring>

#include "meshcomm/core/memory_traits.h"

namespace meshcomm::internal {
namespace {

using Axis = BoxCopy::Axis;

// Copies the runs along two axes. A run size known at compile time makes each memcpy one move; 0 means any size.
// Tiles keep a transposing copy within the cache lines that it has already fetched on both sides.
template <int64_t kRunBytes>
void copy_plane(std::byte* to, const std::byte* from, int64_t run_bytes, Axis inner, Axis outer) {
  constexpr int64_t kTile = 32;
  const bool transposes = outer.length > 1 && outer.from_stride < inner.from_stride;
  const int64_t tile_width = transposes ? kTile : inner.length;
  for (int64_t top = 0; top < outer.length; top += kTile) {
    const int64_t bottom = std::min(top + kTile, outer.length);
    for (int64_t left = 0; left < inner.length; left += tile_width) {
      const int64_t right = std::min(left + tile_width, inner.length);
      for (int64_t row = top; row < bottom; ++row) {
        for (int64_t column = left; column < right; ++column) {
          std::byte* const target = to + row * outer.to_stride + column * inner.to_stride;
          const std::byte* const source = from + row * outer.from_stride + column * inner.from_stride;
          if constexpr (kRunBytes > 0) {
            std::memcpy(target, source, kRunBytes);
          } else {
            copy_bytes(target, source, run_bytes);
          }
        }
      }
    }
  }
}

auto* plane_copier(int64_t run_bytes) {
  switch (run_bytes) {
    case 1:
      return copy_plane<1>;
    case 2:
      return copy_plane<2>;
    case 4:
      return copy_plane<4>;
    case 8:
      return copy_plane<8>;
    case 16:
      return copy_plane<16>;
    default:
      return copy_plane<0>;
  }
}

void copy_axes(std::byte* to, const std::byte* from, int64_t run_bytes, absl::Span<const Axis> axes) {
  const bool has_short_rows = run_bytes >= kShortestRowBytes && run_bytes <= kLongestShortRowBytes;
  if (has_short_rows && axes.size() == 1) return copy_short_rows(to, from, run_bytes, axes[0]);
  if (!has_short_rows && axes.size() <= 2) {
    plane_copier(run_bytes)(to, from, run_bytes, axes[0], axes.size() == 2 ? axes[1] : Axis{1, 0, 0});
    return;
  }
  const Axis outer = axes.back();
  for (int64_t index = 0; index < outer.length; ++index) {
    copy_axes(to + index * outer.to_stride, from + index * outer.from_stride, run_bytes, axes.first(axes.size() - 1));
  }
}

// Streamed by itself, a shorter run than the second has too few whole lines.
constexpr int64_t kShortestStreamedRun = 1 << 10, kShortestStreamedRow = 256;

// Only whole cache lines stream well, so this first puts short runs together in the nearest cache.
void stream_packed(std::byte* to, const std::byte* from, int64_t run_bytes, Axis rows) {
  std::byte together[16 << 10];
  const int64_t rows_at_once = std::ssize(together) / run_bytes;
  for (int64_t row = 0; row < rows.length; row += rows_at_once) {
    const Axis some{std::min(rows_at_once, rows.length - row), run_bytes, rows.from_stride};
    copy_short_rows(together, from + row * rows.from_stride, run_bytes, some, rows.length - row - some.length);
    stream_unfenced(to + row * run_bytes, together, some.length * run_bytes);
  }
}

bool streams_well(const BoxCopy& copy) {
  if (copy.run_bytes >= kShortestStreamedRun) return true;
  if (copy.axes.empty() || copy.axes[0].length * copy.run_bytes < kShortestStreamedRun) return false;
  return copy.run_bytes >= (copy.axes[0].to_stride == copy.run_bytes ? kShortestRowBytes : kShortestStreamedRow);
}

void stream_axes(std::byte* to, const std::byte* from, int64_t run_bytes, absl::Span<const Axis> axes) {
  if (axes.empty()) return stream_unfenced(to, from, run_bytes);
  if (axes.size() == 1 && run_bytes < kShortestStreamedRun) {
    const bool goes_straight = memory_traits.gains_from_straight_rows && run_bytes >= kShortestStreamedRow;
    const bool packs = axes[0].to_stride == run_bytes && !goes_straight;
    return packs ? stream_packed(to, from, run_bytes, axes[0]) : stream_short_rows(to, from, run_bytes, axes[0]);
  }
  const Axis outer = axes.back();
  for (int64_t index = 0; index < outer.length; ++index) {
    stream_axes(to + index * outer.to_stride, from + index * outer.from_stride, run_bytes, axes.first(axes.size() - 1));
  }
}

}  // namespace

int64_t BoxCopy::bytes() const {
  int64_t total = run_bytes;
  for (const Axis& axis : axes) total *= axis.length;
  return total;
}

BoxCopy plan_copy(void* to, Dims to_strides, const void* from, Dims from_strides, Dims shape, int64_t element_bytes) {
  BoxCopy copy{static_cast<std::byte*>(to), static_cast<const std::byte*>(from)};
  absl::InlinedVector<Axis, 6> axes;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 0) return copy;
    if (shape[dim] > 1)
      axes.push_back({shape[dim], to_strides[dim] * element_bytes, from_strides[dim] * element_bytes});
  }
  std::sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) { return a.to_stride < b.to_stride; });

  copy.run_bytes = element_bytes;
  for (const Axis& axis : axes) {
    const Axis last = copy.axes.empty() ? Axis{copy.run_bytes, 1, 1} : copy.axes.back();
    if (axis.to_stride == last.length * last.to_stride && axis.from_stride == last.length * last.from_stride) {
      (copy.axes.empty() ? copy.run_bytes : copy.axes.back().length) *= axis.length;
    } else {
      copy.axes.push_back(axis);
    }
  }
  return copy;
}

BoxCopy plan_copy(const Tensor& to, const Tensor& from) {
  return plan_copy(to.data(), to.strides(), from.data(), from.strides(), to.shape(), size_of(to.dtype()));
}

void for_each_part(const BoxCopy& copy, int64_t most_bytes, absl::FunctionRef<void(const BoxCopy&)> visit) {
  const int64_t bytes = copy.bytes();
  if (bytes == 0) return;
  if (bytes <= most_bytes) return visit(copy);

  const BoxCopy::Axis outermost = copy.axes.empty() ? BoxCopy::Axis{copy.run_bytes, 1, 1} : copy.axes.back();
  const int64_t step = std::max<int64_t>(1, most_bytes / (bytes / outermost.length));
  for (int64_t at = 0; at < outermost.length; at += step) {
    BoxCopy part = copy;
    part.to += at * outermost.to_stride;
    part.from += at * outermost.from_stride;
    const int64_t length = std::min(step, outermost.length - at);
    (part.axes.empty() ? part.run_bytes : part.axes.back().length) = length;
    if (length == 1 && !part.axes.empty()) part.axes.pop_back();
    for_each_part(part, most_bytes, visit);
  }
}

void copy_on_cpu(const BoxCopy& copy) {
  if (copy.run_bytes == 0) return;
  if (copy.axes.empty()) {
    copy_bytes(copy.to, copy.from, copy.run_bytes);
  } else {
    copy_axes(copy.to, copy.from, copy.run_bytes, copy.axes);
  }
}

void copy_all_on_cpu(absl::Span<const BoxCopy> copies) {
  int64_t total = 0;
  for (const BoxCopy& copy : copies) total += copy.bytes();
  for (const BoxCopy& copy : copies) {
    if (outgrows_cache(2 * total) && streams_well(copy)) {
      stream_axes(copy.to, copy.from, copy.run_bytes, copy.axes);
    } else {
      copy_on_cpu(copy);
    }
  }
  if (outgrows_cache(2 * total)) fence_streams();
}

}  // namespace meshcomm::internal
