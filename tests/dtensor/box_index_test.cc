#include "meshcomm/dtensor/box_index.h"

#include "tests/dtensor/reference.h"
#include "tests/support/catch.h"

namespace meshcomm::test {
namespace {

using internal::Extent;

Extent random_block(Random& random, int dims) {
  Extent block;
  for (int dim = 0; dim < dims; ++dim) {
    block.offset.push_back(pick(random, 0, 7));
    block.size.push_back(pick(random, 1, 8 - static_cast<int>(block.offset.back())));
  }
  return block;
}

TEST_CASE("the index and the cover of random boxes agree with a scan") {
  Random random(1);
  for (int round = 0; round < 300; ++round) {
    const int dims = pick(random, 0, 3);
    std::vector<Extent> cells(pick(random, 0, 40));
    for (Extent& cell : cells) cell = random_block(random, dims);
    const Extent wanted = random_block(random, dims);
    const auto scan = [&](const Extent& block) {
      std::vector<int> found;
      for (int cell = 0; cell < std::ssize(cells); ++cell) {
        if (common(cells[cell], block).numel() > 0) found.push_back(cell);
      }
      return found;
    };
    EXPECT_EQ(internal::BoxIndex(cells).cells_in(wanted), scan(wanted));

    const internal::Cover cover = internal::cover(wanted, cells);
    std::vector<Extent> elements;
    for (const auto& [cell, block] : cover.portions) {
      EXPECT(scan(block).at(0) == cell && common(cells[cell], block) == block);
      for (const Extent& element : split(block, 1)) elements.push_back(element);
    }
    for (const Extent& gap : cover.gaps) {
      EXPECT(scan(gap).empty());
      for (const Extent& element : split(gap, 1)) elements.push_back(element);
    }
    std::sort(elements.begin(), elements.end());
    EXPECT(elements == split(wanted, 1));
  }
}

TEST_CASE("many interleaved rows cover a box without being cut") {
  constexpr int64_t kRows = 50'000;
  std::vector<Extent> cells;
  for (int64_t row = 0; row < kRows; row += 2) cells.push_back({{row, 0}, {1, 4}});
  cells.push_back({{0, 0}, {kRows, 4}});
  const internal::Cover cover = internal::cover(cells.back(), cells);
  EXPECT_EQ(std::ssize(cover.portions), kRows);
  EXPECT(cover.gaps.empty());
}

}  // namespace
}  // namespace meshcomm::test
