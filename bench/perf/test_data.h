#pragma once

#include <cstdint>
#include <vector>

#include "bench/perf/collectives.h"

namespace meshcomm::bench {

using Bytes = std::vector<uint8_t>;

// One member's input, and the output that it should get: none if it receives nothing.
struct TestData {
  Bytes input, expected;
};

// It differs with `check` and between groups, so that data from the wrong call or group shows.
TestData make_test_data(const Collective& collective, const Call& call, uint64_t check);

}  // namespace meshcomm::bench
