#include "meshcomm/dtensor/box_index.h"

#include <algorithm>
#include <numeric>

#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal {
namespace {

constexpr size_t kLeafCells = 8;

int64_t end_of(const Extent& block, size_t dim) { return block.offset[dim] + block.size[dim]; }

bool meet(const Extent& a, const Extent& b) {
  for (size_t dim = 0; dim < a.size.size(); ++dim) {
    if (end_of(a, dim) <= b.offset[dim] || end_of(b, dim) <= a.offset[dim]) return false;
  }
  return true;
}

Extent with_range(Extent block, size_t dim, int64_t begin, int64_t end) {
  block.offset[dim] = begin;
  block.size[dim] = end - begin;
  return block;
}

void split_from(const Extent& block, size_t dim, int64_t limit, std::vector<Extent>& parts) {
  if (block.numel() <= limit) return parts.push_back(block);
  const int64_t most_rows = std::max<int64_t>(limit / (block.numel() / block.size[dim]), 1);
  const int64_t rows = ceil_div(block.size[dim], ceil_div(block.size[dim], most_rows));
  for (int64_t begin = block.offset[dim]; begin < end_of(block, dim); begin += rows) {
    split_from(with_range(block, dim, begin, std::min(begin + rows, end_of(block, dim))), dim + 1, limit, parts);
  }
}

void add_elements(const Extent& block, size_t dim, int64_t begin, int64_t end, std::vector<Extent>& parts) {
  if (end - begin == block.numel()) return parts.push_back(block);
  const int64_t row_numel = block.numel() / block.size[dim];
  while (begin < end) {
    const int64_t row = begin / row_numel;
    const int64_t rows = begin % row_numel == 0 ? std::max<int64_t>((end - begin) / row_numel, 1) : 1;
    const int64_t stop = std::min(end, (row + rows) * row_numel);
    add_elements(with_range(block, dim, block.offset[dim] + row, block.offset[dim] + row + rows), dim + 1,
                 begin - row * row_numel, stop - row * row_numel, parts);
    begin = stop;
  }
}

struct Boundary {
  size_t dim;
  int64_t at;
};

// Where to cut `block`, at an edge of one of the `candidates`, so that the fewest of them reach into the fuller side.
Boundary best_cut(const Extent& block, absl::Span<const Extent> cells, const std::vector<int>& candidates) {
  Boundary best{};
  size_t fewest = SIZE_MAX;
  for (size_t dim = 0; dim < block.size.size(); ++dim) {
    std::vector<int64_t> edges;
    for (const int cell : candidates) {
      if (cells[cell].offset[dim] > block.offset[dim]) edges.push_back(cells[cell].offset[dim]);
      if (end_of(cells[cell], dim) < end_of(block, dim)) edges.push_back(end_of(cells[cell], dim));
    }
    if (edges.empty()) continue;
    const auto median = edges.begin() + std::ssize(edges) / 2;
    std::nth_element(edges.begin(), median, edges.end());
    size_t below = 0, above = 0;
    for (const int cell : candidates) {
      below += cells[cell].offset[dim] < *median ? 1 : 0;
      above += end_of(cells[cell], dim) > *median ? 1 : 0;
    }
    if (std::max(below, above) >= fewest) continue;
    fewest = std::max(below, above);
    best = {dim, *median};
  }
  return best;
}

void cover_from(const Extent& block, absl::Span<const Extent> cells, const std::vector<int>& offered, Cover& result) {
  std::vector<int> candidates;
  for (const int cell : offered) {
    if (!meet(cells[cell], block)) continue;
    const bool holds_all = common(cells[cell], block) == block;
    if (holds_all && candidates.empty()) return result.portions.push_back({cell, block});
    candidates.push_back(cell);
    if (holds_all) break;
  }
  if (candidates.empty()) return result.gaps.push_back(block);
  const auto [dim, at] = best_cut(block, cells, candidates);
  cover_from(with_range(block, dim, block.offset[dim], at), cells, candidates, result);
  cover_from(with_range(block, dim, at, end_of(block, dim)), cells, candidates, result);
}

}  // namespace

int64_t Extent::numel() const { return std::accumulate(size.begin(), size.end(), int64_t{1}, std::multiplies<>()); }

Extent common(const Extent& a, const Extent& b) {
  Extent both = a;
  for (size_t dim = 0; dim < a.size.size(); ++dim) {
    both.offset[dim] = std::max(a.offset[dim], b.offset[dim]);
    both.size[dim] = std::max<int64_t>(std::min(end_of(a, dim), end_of(b, dim)) - both.offset[dim], 0);
  }
  return both;
}

bool lies_within(const Extent& block, Dims shape) {
  bool fits = block.offset.size() == shape.size() && block.size.size() == shape.size();
  for (size_t dim = 0; fits && dim < shape.size(); ++dim) {
    fits = block.offset[dim] >= 0 && block.offset[dim] <= shape[dim] - block.size[dim];
  }
  return fits;
}

Cover cover(const Extent& block, absl::Span<const Extent> cells) {
  std::vector<int> all(cells.size());
  std::iota(all.begin(), all.end(), 0);
  Cover result;
  if (block.numel() > 0) cover_from(block, cells, all, result);
  return result;
}

std::vector<Extent> split(const Extent& block, int64_t limit) {
  std::vector<Extent> parts;
  split_from(block, 0, limit, parts);
  return parts;
}

std::vector<Extent> elements_of(const Extent& block, int64_t begin, int64_t end) {
  std::vector<Extent> parts;
  if (begin < end) add_elements(block, 0, begin, end, parts);
  return parts;
}

BoxIndex::BoxIndex(std::vector<Extent> cells) : cells_(std::move(cells)), order_(cells_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  build(0, absl::MakeSpan(order_));
}

void BoxIndex::build(size_t node, absl::Span<int> range) {
  if (range.size() <= kLeafCells) return;
  Extent bound = cells_[range[0]];
  size_t widest = 0;  // The dim along which the most cells would fit side by side.
  double most = 0;
  for (size_t dim = 0; dim < bound.size.size(); ++dim) {
    int64_t begin = INT64_MAX, end = 0;
    double lengths = 1;
    for (const int cell : range) {
      begin = std::min(begin, cells_[cell].offset[dim]);
      end = std::max(end, end_of(cells_[cell], dim));
      lengths += static_cast<double>(cells_[cell].size[dim]);
    }
    bound = with_range(bound, dim, begin, end);
    if (const double fit = static_cast<double>(end - begin) / lengths; fit > most) {
      most = fit;
      widest = dim;
    }
  }
  const size_t half = range.size() / 2;
  if (!bound.size.empty()) {
    std::nth_element(range.begin(), range.begin() + half, range.end(),
                     [&](int a, int b) { return cells_[a].offset[widest] < cells_[b].offset[widest]; });
  }
  if (bounds_.size() <= node) bounds_.resize(node + 1);
  bounds_[node] = std::move(bound);
  build(2 * node + 1, range.first(half));
  build(2 * node + 2, range.subspan(half));
}

void BoxIndex::search(size_t node, absl::Span<const int> range, const Extent& block, std::vector<int>& found) const {
  if (range.size() <= kLeafCells) {
    std::copy_if(range.begin(), range.end(), std::back_inserter(found),
                 [&](int cell) { return meet(cells_[cell], block); });
  } else if (meet(bounds_[node], block)) {
    search(2 * node + 1, range.first(range.size() / 2), block, found);
    search(2 * node + 2, range.subspan(range.size() / 2), block, found);
  }
}

std::vector<int> BoxIndex::cells_in(const Extent& block) const {
  std::vector<int> found;
  search(0, order_, block, found);
  std::sort(found.begin(), found.end());
  return found;
}

}  // namespace meshcomm::internal
