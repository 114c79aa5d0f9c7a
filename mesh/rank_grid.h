#pragma once

#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "meshcomm/core/rank.h"

namespace meshcomm {
namespace internal {
class Grid;
}

struct MeshDim {
  std::string name;
  int size;  // One may be -1: whatever is left.

  friend bool operator==(const MeshDim&, const MeshDim&) = default;
  template <typename H>
  friend H AbslHashValue(H state, const MeshDim& dim) {
    return H::combine(std::move(state), dim.name, dim.size);
  }
};

// Reads "dp=2,tp=4", with any spaces. A size may be -1.
absl::StatusOr<std::vector<MeshDim>> parse_mesh(std::string_view text);

// Ranks arranged along named dimensions, row-major. Pure arithmetic: usable with no world. It never changes, and
// copies are cheap.
class RankGrid {
 public:
  RankGrid() = default;  // No dims and no ranks.

  // `ranks` keeps its order. When it is empty the ranks count up from 0, and no size may be -1.
  static absl::StatusOr<RankGrid> create(std::vector<MeshDim> dims, std::vector<GlobalRank> ranks = {});

  absl::Span<const MeshDim> dims() const;
  absl::Span<const GlobalRank> ranks() const;
  std::optional<std::vector<int>> coordinate(GlobalRank rank) const;  // Empty outside the grid.
  // The ranks that differ from `rank` along `dim` only, in coordinate order.
  absl::StatusOr<std::vector<GlobalRank>> line(std::string_view dim, GlobalRank rank) const;

  bool operator==(const RankGrid& other) const;
  template <typename H>
  friend H AbslHashValue(H state, const RankGrid& grid) {
    return H::combine(std::move(state), grid.dims(), grid.ranks());
  }

 private:
  friend class internal::Grid;
  std::shared_ptr<const internal::Grid> grid_;
};

std::string to_string(const MeshDim& dim);    // "tp=4"
std::string to_string(const RankGrid& grid);  // "dp=2,tp=2", or "tp=2 (global ranks 2,3)" unless they count up from 0.
std::ostream& operator<<(std::ostream& out, const MeshDim& dim);
std::ostream& operator<<(std::ostream& out, const RankGrid& grid);

}  // namespace meshcomm

template <>
struct std::hash<meshcomm::MeshDim> : absl::Hash<meshcomm::MeshDim> {};
template <>
struct std::hash<meshcomm::RankGrid> : absl::Hash<meshcomm::RankGrid> {};
