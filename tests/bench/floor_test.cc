// A floor that skipped some of its work would make every cell look further from the machine's limit than it is.
#include "bench/peers/floor.h"

#include <numeric>

#include "tests/support/catch.h"
#include "tests/support/checks.h"

namespace meshcomm::test {
namespace {

using Floats = std::vector<float>;

Floats joined(Floats first, const Floats& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Tensor tensor_of(const Floats& values) { return VALUE(Tensor::from_vector<float>(values, {std::ssize(values)})); }

TEST_CASE("a floor moves one rank's share of each operation, in every way that is timed") {
  const int count = GENERATE(1, 300, 20'001);
  Floats low(count), high(count), sum(count);
  std::iota(low.begin(), low.end(), 1);
  std::iota(high.begin(), high.end(), 100'000);
  for (int at = 0; at < count; ++at) sum[at] = low[at] + high[at];
  const Floats whole = joined(low, high);

  bench::Floor::Trail trail;
  bench::Floor floor(trail, trail);
  const auto expect = [&](std::string_view operation, const Floats& input, int root, const Floats& expected) {
    const bool in_place = operation == "broadcast" || operation == "all_reduce";
    for (const bench::Floor::Stores stores : bench::Floor::ways_of(operation)) {
      CAPTURE(operation, root, stores);
      const Tensor in = tensor_of(input);
      const Tensor out = in_place ? in : tensor_of(Floats(expected.size()));
      floor.move_share(operation, in, out, root, stores);
      CHECK(VALUE(out.to_vector<float>()) == expected);
    }
  };
  expect("broadcast", whole, 0, joined(low, low));
  expect("broadcast", whole, 1, joined(high, high));
  expect("all_gather", low, 0, joined(low, low));
  expect("all_reduce", whole, 0, joined(sum, sum));
  expect("reduce_scatter", whole, 0, sum);
  expect("all_to_all", whole, 0, whole);
}

}  // namespace
}  // namespace meshcomm::test
