#include "tests/dtensor/reference.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace meshcomm::test {
namespace {

Ints take_part(const Ints& indices, const Shard& shard, int parts, int part) {
  Ints owners;
  for (int owner = 0; owner < std::ssize(shard.sizes); ++owner) owners.insert(owners.end(), shard.sizes[owner], owner);
  if (shard.sizes.empty()) {
    for (const int64_t length : shard.segments.empty() ? Ints{std::ssize(indices)} : shard.segments) {
      int64_t each = 0;
      while (each * parts < length) each += shard.block;
      for (int64_t at = 0; at < length; ++at) owners.push_back(at / each);
    }
  }
  EXPECT_EQ(owners.size(), indices.size());
  Ints taken;
  for (size_t at = 0; at < indices.size(); ++at) {
    if (owners[at] == part) taken.push_back(indices[at]);
  }
  return taken;
}

Ints random_split(Random& random, int64_t total, int count) {
  Ints lengths(count);
  for (int64_t unit = 0; unit < total; ++unit) ++lengths[std::min(pick(random, 0, count), count - 1)];
  std::shuffle(lengths.begin(), lengths.end(), random);
  return lengths;
}

Shard random_shard(Random& random, Dims shape, int parts) {
  const int dim = pick(random, 0, static_cast<int>(shape.size()) - 1);
  Shard shard{.dim = pick(random, 0, 3) == 0 ? dim - static_cast<int>(shape.size()) : dim};
  if (pick(random, 0, 2) == 0) shard.order = pick(random, -1, 1);
  const int64_t length = shape[dim] / pick(random, 1, 2);  // Half may be what another cut leaves.
  const int kind = pick(random, 0, 7);
  if (kind == 0) shard.sizes = random_split(random, length, parts);
  if (kind == 1 || kind == 2) shard.block = pick(random, 2, 4);
  if (kind == 2 || kind == 3) shard.segments = random_split(random, length, pick(random, 1, 4));
  return shard;
}

}  // namespace

int pick(Random& random, int lowest, int highest) {
  return lowest + static_cast<int>(random() % (highest - lowest + 1));
}

Shape random_shape(Random& random) {
  Shape shape(pick(random, 0, 15) == 0 ? 0 : pick(random, 1, 3));
  for (int64_t& length : shape) length = pick(random, 0, 30) == 0 ? 0 : pick(random, 1, shape.size() == 3 ? 6 : 16);
  return shape;
}

RankGrid random_grid(Random& random, int world_size) {
  int left = pick(random, 0, 1) == 0 ? world_size : pick(random, 1, world_size);
  std::vector<GlobalRank> ranks;
  ranks.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) ranks.emplace_back(rank);
  if (pick(random, 0, 2) > 0) std::shuffle(ranks.begin(), ranks.end(), random);
  ranks.erase(ranks.begin() + left, ranks.end());
  std::vector<MeshDim> dims;
  for (int extra = pick(random, 0, 2); extra > 0; --extra) {
    int size = pick(random, 2, 4);
    while (left % size != 0) --size;
    dims.push_back({"d" + std::to_string(extra), size});
    left /= size;
  }
  dims.push_back({"d0", left});
  return VALUE(RankGrid::create(dims, ranks));
}

Layout random_layout(Random& random, const RankGrid& grid, Dims shape, const std::vector<ReduceOp>& ops) {
  while (true) {
    Placements placements;
    for (const MeshDim& dim : grid.dims()) {
      const int kind = pick(random, 0, ops.empty() ? 2 : 4);
      if (kind > 2) {
        placements.emplace_back(Partial{ops[random() % ops.size()]});
      } else if (kind == 0 || shape.empty()) {
        placements.emplace_back(Replicate{});
      } else {
        placements.emplace_back(random_shard(random, shape, dim.size));
      }
    }
    const absl::StatusOr<Layout> layout = Layout::create(grid, placements, shape);
    if (layout.ok()) return *layout;
  }
}

Held held_by(const Layout& layout, GlobalRank rank) {
  const std::optional<std::vector<int>> coordinate = layout.grid().coordinate(rank);
  if (!coordinate) return {};
  Held held{.elements = {0}};
  for (int dim = 0; dim < std::ssize(layout.shape()); ++dim) {
    std::set<std::pair<int, size_t>> cuts;
    for (size_t at = 0; at < coordinate->size(); ++at) {
      const auto* shard = std::get_if<Shard>(&layout.placements()[at]);
      if (shard && shard->dim == dim) cuts.emplace(shard->order, at);
    }
    Ints indices = iota(layout.shape()[dim]);
    for (const auto& [order, at] : cuts) {
      const auto& shard = std::get<Shard>(layout.placements()[at]);
      indices = take_part(indices, shard, layout.grid().dims()[at].size, (*coordinate)[at]);
    }
    Ints deeper;
    for (const int64_t outer : held.elements) {
      for (const int64_t index : indices) deeper.push_back(outer * layout.shape()[dim] + index);
    }
    held.elements = deeper;
    held.shape.push_back(std::ssize(indices));
  }
  return held;
}

int64_t count_lacking(const Layout& from, const Layout& to, GlobalRank rank) {
  const Ints had = held_by(from, rank).elements;
  const Ints wanted = held_by(to, rank).elements;
  return std::count_if(wanted.begin(), wanted.end(),
                       [&](int64_t element) { return !std::binary_search(had.begin(), had.end(), element); });
}

int64_t product(Dims shape) { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>()); }

Placements placed(std::string_view text) { return VALUE(parse_placements(text)); }

Layout layout_of(std::string_view mesh, std::string_view placements, Dims shape, const std::vector<int>& ranks) {
  const RankGrid grid = VALUE(RankGrid::create(VALUE(parse_mesh(mesh)), {ranks.begin(), ranks.end()}));
  return VALUE(Layout::create(grid, placed(placements), shape));
}

}  // namespace meshcomm::test
