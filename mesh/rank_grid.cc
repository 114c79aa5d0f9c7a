#include "meshcomm/mesh/rank_grid.h"

#include <algorithm>
#include <ostream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/mesh/grid.h"

namespace meshcomm {
namespace {

using internal::Grid;

constexpr int kMaxRanks = 1 << 24;
constexpr size_t kMaxMeshDims = 64;

std::string list_dims(absl::Span<const MeshDim> dims) {
  return absl::StrJoin(dims, ",", [](std::string* out, const MeshDim& dim) { *out += to_string(dim); });
}

absl::Status check_dims(const std::vector<MeshDim>& dims) {
  if (dims.empty()) return absl::InvalidArgumentError("a mesh needs at least one dim.");
  if (dims.size() > kMaxMeshDims) {
    return absl::ResourceExhaustedError(absl::StrCat("a mesh may have at most ", kMaxMeshDims, " dims."));
  }
  for (auto dim = dims.begin(); dim != dims.end(); ++dim) {
    if (dim->name.empty()) return absl::InvalidArgumentError("every dim needs a name.");
    if (dim->size < 1 && dim->size != -1) {
      return absl::InvalidArgumentError(absl::StrCat("dim \"", dim->name, "\" has size ", dim->size,
                                                     ". A size is 1 or more, or -1 for whatever is left."));
    }
    for (auto earlier = dims.begin(); earlier != dim; ++earlier) {
      if (earlier->name == dim->name) {
        return absl::InvalidArgumentError(absl::StrCat("dim \"", dim->name, "\" is named twice."));
      }
      if (earlier->size == -1 && dim->size == -1) return absl::InvalidArgumentError("only one size may be -1.");
    }
  }
  return absl::OkStatus();
}

// Fills in whichever was left open: a size of -1, or the ranks.
absl::Status complete(std::vector<MeshDim>& dims, std::vector<GlobalRank>& ranks) {
  int64_t product = 1;
  for (const MeshDim& dim : dims) {
    product *= std::abs(dim.size);
    if (product > kMaxRanks) return absl::ResourceExhaustedError("a mesh may have at most 2^24 ranks.");
  }
  const auto open = std::find_if(dims.begin(), dims.end(), [](const MeshDim& dim) { return dim.size == -1; });
  const int64_t count = std::ssize(ranks);
  if (open != dims.end()) {
    if (count == 0) return absl::InvalidArgumentError("a size of -1 needs a list of ranks to count.");
    if (count % product != 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the other sizes multiply to ", product, ", which does not divide ", count, " ranks."));
    }
    open->size = static_cast<int>(count / product);
  } else if (count == 0) {
    ranks.reserve(product);
    for (int rank = 0; rank < product; ++rank) ranks.emplace_back(rank);
  } else if (count != product) {
    return absl::InvalidArgumentError(absl::StrCat("it needs ", product, product == 1 ? " rank" : " ranks",
                                                   ", but there ", count == 1 ? "is " : "are ", count, "."));
  }
  return absl::OkStatus();
}

absl::StatusOr<RankGrid> checked_grid(std::vector<MeshDim> dims, std::vector<GlobalRank> ranks) {
  MESHCOMM_RETURN_IF_ERROR(check_dims(dims));
  MESHCOMM_RETURN_IF_ERROR(complete(dims, ranks));
  for (const GlobalRank rank : ranks) {
    if (rank.value() < 0 || rank.value() >= kMaxRanks) {
      return absl::InvalidArgumentError(absl::StrCat(to_string(rank), " is out of range."));
    }
  }
  RankGrid result = Grid::make(std::move(dims), std::move(ranks));
  const Grid& grid = Grid::of(result);
  for (int position = 0; const GlobalRank rank : grid.ranks()) {
    if (grid.position(rank) != position++) {
      return absl::InvalidArgumentError(absl::StrCat(to_string(rank), " is listed twice."));
    }
  }
  return result;
}

}  // namespace

absl::StatusOr<std::vector<MeshDim>> parse_mesh(std::string_view text) {
  const std::string whole(text);
  const std::string context = absl::StrCat("mesh \"", whole, "\"");
  std::vector<MeshDim> dims;
  for (const absl::string_view entry : absl::StrSplit(whole, ',', absl::SkipWhitespace())) {
    const std::vector<absl::string_view> halves = absl::StrSplit(entry, '=');
    int size = 0;
    if (halves.size() != 2 || !absl::SimpleAtoi(halves[1], &size)) {
      return absl::InvalidArgumentError(absl::StrCat(context, ": \"", absl::StripAsciiWhitespace(entry),
                                                     "\" is not NAME=SIZE. Write a mesh as dp=2,tp=4."));
    }
    dims.push_back({std::string(absl::StripAsciiWhitespace(halves[0])), size});
  }
  MESHCOMM_RETURN_IF_ERROR(internal::with_context(check_dims(dims), context));
  return dims;
}

absl::StatusOr<RankGrid> RankGrid::create(std::vector<MeshDim> dims, std::vector<GlobalRank> ranks) {
  const std::string context = absl::StrCat("mesh \"", list_dims(dims), "\"");
  absl::StatusOr<RankGrid> grid = checked_grid(std::move(dims), std::move(ranks));
  return grid.ok() ? grid : internal::with_context(grid.status(), context);
}

absl::Span<const MeshDim> RankGrid::dims() const { return Grid::of(*this).dims(); }
absl::Span<const GlobalRank> RankGrid::ranks() const { return Grid::of(*this).ranks(); }

std::optional<std::vector<int>> RankGrid::coordinate(GlobalRank rank) const {
  const Grid& grid = Grid::of(*this);
  const std::optional<int> position = grid.position(rank);
  if (!position) return std::nullopt;
  std::vector<int> coordinate(grid.dim_count());
  for (int dim = 0; dim < grid.dim_count(); ++dim) coordinate[dim] = grid.coordinate(*position, dim);
  return coordinate;
}

absl::StatusOr<std::vector<GlobalRank>> RankGrid::line(std::string_view dim, GlobalRank rank) const {
  const Grid& grid = Grid::of(*this);
  MESHCOMM_ASSIGN_OR_RETURN(const int index, grid.find_dim(dim));
  const std::optional<int> position = grid.position(rank);
  if (!position) {
    return absl::InvalidArgumentError(absl::StrCat(to_string(rank), " is not in the mesh ", to_string(*this), "."));
  }
  return grid.ranks_along({index}, *position);
}

bool RankGrid::operator==(const RankGrid& other) const {
  if (grid_ == other.grid_) return true;
  return Grid::of(*this).fingerprint() == Grid::of(other).fingerprint() && dims() == other.dims() &&
         ranks() == other.ranks();
}

std::string to_string(const MeshDim& dim) { return absl::StrCat(dim.name, "=", dim.size); }

std::string to_string(const RankGrid& grid) {
  const absl::Span<const GlobalRank> ranks = grid.ranks();
  if (ranks.empty()) return "no ranks";
  if (grid.dims().empty()) return absl::StrCat("global rank ", ranks[0].value());
  const bool counts_up = std::is_sorted(ranks.begin(), ranks.end()) && ranks.back().value() == std::ssize(ranks) - 1;
  if (counts_up) return list_dims(grid.dims());
  return absl::StrCat(list_dims(grid.dims()), " (global ranks ", internal::list_ranks(ranks), ")");
}

std::ostream& operator<<(std::ostream& out, const MeshDim& dim) { return out << to_string(dim); }
std::ostream& operator<<(std::ostream& out, const RankGrid& grid) { return out << to_string(grid); }

}  // namespace meshcomm
