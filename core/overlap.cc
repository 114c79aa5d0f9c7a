#include "meshcomm/core/overlap.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"

namespace meshcomm::internal {
namespace {

struct Axis {
  int64_t length, stride;
};
using Axes = absl::InlinedVector<Axis, 6>;

Axes finest_first(Dims shape, Dims strides) {
  Axes axes;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1) axes.push_back({shape[dim], strides[dim]});
  }
  std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  return axes;
}

// Walks the gapless runs of a view in address order. Axes that overlap join the run, gaps and all.
class Runs {
 public:
  explicit Runs(const TensorState& tensor) : begin_(tensor.data), bytes_(size_of(tensor.dtype)) {
    int64_t covered = bytes_;
    for (Axis axis : finest_first(tensor.shape, tensor.strides)) {
      axis.stride *= size_of(tensor.dtype);
      const bool joins = axis.stride < covered || (outer_.empty() && axis.stride == covered);
      covered += (axis.length - 1) * axis.stride;
      if (joins) {
        bytes_ = covered;
        outer_.clear();
      } else {
        outer_.push_back(axis);
      }
    }
    index_.resize(outer_.size());
  }

  const std::byte* begin() const { return begin_; }
  const std::byte* end() const { return begin_ + bytes_; }

  // All runs begin a multiple of this apart. It is 0 if there is only one.
  int64_t pitch() const {
    int64_t pitch = 0;
    for (const Axis axis : outer_) pitch = std::gcd(pitch, axis.stride);
    return pitch;
  }

  bool advance() {
    for (size_t axis = 0; axis < outer_.size(); ++axis) {
      if (++index_[axis] < outer_[axis].length) {
        begin_ += outer_[axis].stride;
        return true;
      }
      begin_ -= (outer_[axis].length - 1) * outer_[axis].stride;
      index_[axis] = 0;
    }
    return false;
  }

 private:
  const std::byte* begin_;
  int64_t bytes_;
  Axes outer_;
  Shape index_;
};

}  // namespace

bool overlaps_itself(Dims shape, Dims strides) {
  int64_t covered = 1;
  for (const Axis axis : finest_first(shape, strides)) {
    if (axis.stride < covered) return true;
    covered += (axis.length - 1) * axis.stride;
  }
  return false;
}

absl::Status self_overlap_error(const TensorState& output) {
  return absl::InvalidArgumentError(absl::StrCat("the output, of shape ", to_string(output.shape), " with strides ",
                                                 to_string(output.strides),
                                                 ", overlaps itself. Give each element memory of its own."));
}

bool same_view(const TensorState& a, const TensorState& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (size_t dim = 0; dim < a.shape.size(); ++dim) {
    if (a.shape[dim] > 1 && a.strides[dim] != b.strides[dim]) return false;
  }
  return true;
}

bool interleaved_views_overlap(const TensorState& a, const TensorState& b) {
  Runs first(a);
  Runs second(b);
  // Two column ranges of a matrix are told apart without going through its rows.
  if (const int64_t pitch = std::gcd(first.pitch(), second.pitch()); pitch > 0) {
    const int64_t shift = ((second.begin() - first.begin()) % pitch + pitch) % pitch;
    if (first.end() - first.begin() <= shift && second.end() - second.begin() <= pitch - shift) return false;
  }
  while (true) {
    if (first.end() <= second.begin()) {
      if (!first.advance()) return false;
    } else if (second.end() <= first.begin()) {
      if (!second.advance()) return false;
    } else {
      return true;
    }
  }
}

std::optional<std::pair<size_t, size_t>> find_conflict(absl::Span<const MemoryUse> uses,
                                                       absl::FunctionRef<bool(size_t, size_t)> may_share) {
  std::vector<size_t> order(uses.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return std::less()(uses[a].tensor->data, uses[b].tensor->data); });
  // Those that began earlier and may reach this far. Two readers are never compared.
  std::vector<size_t> readers, writers;
  for (const size_t next : order) {
    const TensorState& tensor = *uses[next].tensor;
    for (std::vector<size_t>* const open : {&writers, &readers}) {
      if (open == &readers && !uses[next].writes) continue;
      std::erase_if(*open,
                    [&](size_t use) { return uses[use].tensor->data + uses[use].tensor->span_bytes <= tensor.data; });
      for (const size_t earlier : *open) {
        const std::pair<size_t, size_t> pair = std::minmax(earlier, next);
        if (!may_share(pair.first, pair.second) && overlap(*uses[earlier].tensor, tensor)) return pair;
      }
    }
    (uses[next].writes ? writers : readers).push_back(next);
  }
  return std::nullopt;
}

}  // namespace meshcomm::internal
