#include "meshcomm/dtensor/box_index.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "meshcomm/core/shape_math.h"

namespace meshcomm::internal {
namespace {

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

}  // namespace

int64_t Extent::numel() const { return std::accumulate(size.begin(), size.end(), int64_t{1}, std::multiplies<>()); }

std::vector<Extent> carve(std::vector<Extent>& blocks, const Extent& taken) {
  std::vector<Extent> left, removed;
  for (Extent& block : blocks) {
    if (!meet(block, taken)) {
      left.push_back(std::move(block));
      continue;
    }
    for (size_t dim = 0; dim < block.size.size(); ++dim) {
      const int64_t begin = std::max(block.offset[dim], taken.offset[dim]);
      const int64_t end = std::min(end_of(block, dim), end_of(taken, dim));
      if (block.offset[dim] < begin) left.push_back(with_range(block, dim, block.offset[dim], begin));
      if (end < end_of(block, dim)) left.push_back(with_range(block, dim, end, end_of(block, dim)));
      block = with_range(block, dim, begin, end);
    }
    removed.push_back(std::move(block));
  }
  blocks = std::move(left);
  return removed;
}

std::vector<Extent> split(const Extent& block, int64_t limit) {
  std::vector<Extent> parts;
  split_from(block, 0, limit, parts);
  return parts;
}

BoxIndex::BoxIndex(std::vector<Extent> cells) : cells_(std::move(cells)), order_(cells_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  if (cells_.empty() || cells_[0].size.empty()) return;
  size_t most_offsets = 0;
  for (size_t dim = 0; dim < cells_[0].size.size(); ++dim) {
    std::set<int64_t> offsets;
    for (const Extent& cell : cells_) offsets.insert(cell.offset[dim]);
    if (offsets.size() > most_offsets) std::tie(most_offsets, dim_) = std::pair(offsets.size(), dim);
  }
  std::sort(order_.begin(), order_.end(),
            [&](int a, int b) { return std::pair(cells_[a].offset[dim_], a) < std::pair(cells_[b].offset[dim_], b); });
  for (const int cell : order_)
    reach_.push_back(std::max(reach_.empty() ? 0 : reach_.back(), end_of(cells_[cell], dim_)));
}

std::vector<int> BoxIndex::cells_in(const Extent& block) const {
  if (reach_.empty()) return order_;
  std::vector<int> found;
  size_t at = std::upper_bound(reach_.begin(), reach_.end(), block.offset[dim_]) - reach_.begin();
  for (; at < order_.size() && cells_[order_[at]].offset[dim_] < end_of(block, dim_); ++at) {
    if (meet(cells_[order_[at]], block)) found.push_back(order_[at]);
  }
  return found;
}

}  // namespace meshcomm::internal
