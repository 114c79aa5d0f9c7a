#include "meshcomm/mesh/grid.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "meshcomm/core/hash.h"

namespace meshcomm::internal {

Grid::Grid(std::vector<MeshDim> dims, std::vector<GlobalRank> ranks)
    : dims_(std::move(dims)), ranks_(std::move(ranks)), strides_(dims_.size()) {
  int stride = 1;
  for (int dim = dim_count(); dim-- > 0;) {
    strides_[dim] = stride;
    stride *= size(dim);
    fingerprint_ = mix(mix(fingerprint_, hash_text(dims_[dim].name)), size(dim));
  }
  if (ranks_.empty()) return;
  const auto [lowest, highest] = std::minmax_element(ranks_.begin(), ranks_.end());
  lowest_rank_ = lowest->value();
  positions_.assign(highest->value() - lowest_rank_ + 1, -1);
  for (int position = 0; const GlobalRank rank : ranks_) {
    positions_[rank.value() - lowest_rank_] = position++;
    fingerprint_ = mix(fingerprint_, rank.value());
  }
}

RankGrid Grid::make(std::vector<MeshDim> dims, std::vector<GlobalRank> ranks) {
  RankGrid grid;
  grid.grid_ = std::make_shared<const Grid>(std::move(dims), std::move(ranks));
  return grid;
}

const Grid& Grid::of(const RankGrid& grid) {
  static const Grid* const blank = new Grid({}, {});
  return grid.grid_ ? *grid.grid_ : *blank;
}

std::optional<int> Grid::position(GlobalRank rank) const {
  if (rank.value() < lowest_rank_ || rank.value() - lowest_rank_ >= std::ssize(positions_)) return std::nullopt;
  const int position = positions_[rank.value() - lowest_rank_];
  return position < 0 ? std::nullopt : std::optional(position);
}

absl::StatusOr<int> Grid::find_dim(std::string_view name) const {
  std::vector<std::string> names;
  for (int dim = 0; dim < dim_count(); ++dim) {
    if (dims_[dim].name == name) return dim;
    names.push_back(absl::StrCat("\"", dims_[dim].name, "\""));
  }
  return absl::InvalidArgumentError(absl::StrCat("the mesh has no dim \"", std::string(name), "\". It has ",
                                                 names.empty() ? "none" : absl::StrJoin(names, ", "), "."));
}

absl::StatusOr<MeshDims> Grid::find_dims(const std::vector<std::string>& names) const {
  if (names.empty()) return absl::InvalidArgumentError("name at least one dim.");
  MeshDims found;
  for (const std::string& name : names) {
    const absl::StatusOr<int> dim = find_dim(name);
    if (!dim.ok()) return dim.status();
    if (contains(found, *dim)) {
      return absl::InvalidArgumentError(absl::StrCat("dim \"", name, "\" is named twice."));
    }
    found.push_back(*dim);
  }
  return found;
}

MeshDims Grid::wide_dims() const {
  MeshDims wide;
  for (int dim = 0; dim < dim_count(); ++dim) {
    if (size(dim) > 1) wide.push_back(dim);
  }
  return wide;
}

int Grid::count(const MeshDims& dims) const {
  int product = 1;
  for (const int dim : dims) product *= size(dim);
  return product;
}

int Grid::index(int position, const MeshDims& dims) const {
  int index = 0;
  for (const int dim : dims) index = index * size(dim) + coordinate(position, dim);
  return index;
}

int Grid::offset(int index, const MeshDims& dims) const {
  int offset = 0;
  for (size_t at = dims.size(); at-- > 0;) {
    offset += index % size(dims[at]) * stride(dims[at]);
    index /= size(dims[at]);
  }
  return offset;
}

std::vector<GlobalRank> Grid::ranks_along(const MeshDims& dims, int position) const {
  const int start = first(position, dims);
  const int total = count(dims);
  std::vector<GlobalRank> found;
  found.reserve(total);
  for (int at = 0; at < total; ++at) found.push_back(ranks_[start + offset(at, dims)]);
  return found;
}

}  // namespace meshcomm::internal
