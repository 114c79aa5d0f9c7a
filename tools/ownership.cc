#include "meshcomm/tools/ownership.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace meshcomm::internal {
namespace {

// The blocks from the first to one past the last that `box` covers along `axis`.
std::pair<size_t, size_t> blocks_of(const Ownership::Axis& axis, const Box& box) {
  if (axis.dim < 0) return {0, 1};
  const auto index_of = [&](int64_t edge) {
    return std::lower_bound(axis.edges.begin(), axis.edges.end(), edge) - axis.edges.begin();
  };
  return {index_of(box.offset[axis.dim]), index_of(box.offset[axis.dim] + box.size[axis.dim])};
}

// Evenly spaced ranks, which is how replicas along one mesh dim lie, are shortened.
std::vector<std::string> stretches_of(const std::vector<int>& ranks) {
  std::vector<std::string> stretches;
  for (size_t first = 0; first < ranks.size();) {
    const int step = first + 1 < ranks.size() ? ranks[first + 1] - ranks[first] : 0;
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] - ranks[last] == step) ++last;
    if (step == 1) {
      stretches.push_back(absl::StrCat(ranks[first], "-", ranks[last]));
    } else if (last - first >= 4) {
      stretches.push_back(absl::StrCat(ranks[first], ",", ranks[first + 1], ",..,", ranks[last]));
    } else {
      last = first;
      stretches.push_back(absl::StrCat(ranks[first]));
    }
    first = last + 1;
  }
  return stretches;
}

}  // namespace

std::optional<Ownership> Ownership::of(const Layout& layout, size_t max_blocks) {
  const Shape& shape = layout.shape();
  if (std::count(shape.begin(), shape.end(), 0) > 0) return std::nullopt;
  std::vector<std::set<int64_t>> edges(shape.size());
  for (const GlobalRank rank : layout.grid().ranks()) {
    for (const Box& box : layout.boxes(rank)) {
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        edges[dim].insert({box.offset[dim], box.offset[dim] + box.size[dim]});
        if (edges[dim].size() > max_blocks + 1) return std::nullopt;
      }
    }
  }

  // The dims that are cut, and then the first of the others.
  std::set<int> drawn;
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    if (edges[dim].size() > 2) drawn.insert(dim);
  }
  if (drawn.size() > 2) return std::nullopt;
  for (int dim = 0; dim < std::ssize(shape) && drawn.size() < 2; ++dim) drawn.insert(dim);
  const auto axis_of = [&](int dim) { return Axis{dim, {edges[dim].begin(), edges[dim].end()}}; };

  Ownership ownership;
  if (!drawn.empty()) ownership.down = axis_of(*drawn.begin());
  if (drawn.size() == 2) ownership.across = axis_of(*drawn.rbegin());
  ownership.holders.resize(ownership.down.blocks() * ownership.across.blocks());
  for (const GlobalRank rank : layout.grid().ranks()) {
    for (const Box& box : layout.boxes(rank)) {
      const auto [top, bottom] = blocks_of(ownership.down, box);
      const auto [left, right] = blocks_of(ownership.across, box);
      for (size_t row = top; row < bottom; ++row) {
        for (size_t column = left; column < right; ++column) {
          ownership.holders[row * ownership.across.blocks() + column].push_back(rank.value());
        }
      }
    }
  }
  for (std::vector<int>& ranks : ownership.holders) std::sort(ranks.begin(), ranks.end());
  return ownership;
}

std::string Ownership::label(size_t row, size_t column) const {
  constexpr size_t kMaxStretches = 4;
  const std::vector<int>& ranks = holders[row * across.blocks() + column];
  const std::vector<std::string> stretches = stretches_of(ranks);
  if (stretches.size() <= kMaxStretches) return absl::StrJoin(stretches, ",");
  return absl::StrCat(stretches[0], ",", stretches[1], ",.. (", ranks.size(), ")");
}

std::string Ownership::axes_text() const {
  if (down.dim < 0) return "one element";
  return absl::StrCat("dim ", down.dim, " down", across.dim < 0 ? "" : absl::StrCat(", dim ", across.dim, " across"));
}

std::string draw(const Ownership& ownership) {
  const auto edge_text = [](const Ownership::Axis& axis, size_t index) {
    return axis.dim < 0 ? "" : absl::StrCat(axis.edges[index]);
  };
  const size_t rows = ownership.down.blocks();
  const size_t columns = ownership.across.blocks();
  const size_t margin = edge_text(ownership.down, rows).size() + 2;
  size_t width = edge_text(ownership.across, columns).size();
  for (size_t block = 0; block < rows * columns; ++block) {
    width = std::max(width, ownership.label(block / columns, block % columns).size());
  }

  std::string text;
  if (ownership.across.dim >= 0) {
    text.append(margin + 1, ' ');
    for (size_t column = 0; column < columns; ++column) {
      absl::StrAppendFormat(&text, "%-*s", width + 3, edge_text(ownership.across, column));
    }
    absl::StrAppend(&text, edge_text(ownership.across, columns), "\n");
  }
  std::string rule = "+";
  for (size_t column = 0; column < columns; ++column) rule += std::string(width + 2, '-') + "+";
  for (size_t row = 0;; ++row) {
    absl::StrAppendFormat(&text, "%*s %s\n", margin, edge_text(ownership.down, row), rule);
    if (row == rows) return text;
    text += std::string(margin + 1, ' ') + "|";
    for (size_t column = 0; column < columns; ++column) {
      absl::StrAppendFormat(&text, " %-*s |", width, ownership.label(row, column));
    }
    text += "\n";
  }
}

}  // namespace meshcomm::internal
