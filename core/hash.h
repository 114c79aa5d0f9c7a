// Hashes that every process computes alike, which absl::Hash does not promise.
#pragma once

#include <cstdint>
#include <string_view>

#include "meshcomm/core/shape.h"

namespace meshcomm::internal {

// Folds `value` into `state`. It is one-to-one in each argument, so two chains that differ once stay different
// for as long as they are fed the same values.
constexpr uint64_t mix(uint64_t state, uint64_t value) {
  const uint64_t product = ((state ^ (state >> 29)) * 0x9e3779b97f4a7c15 + value + 1) * 0xbf58476d1ce4e5b9;
  return product ^ (product >> 32);
}

inline uint64_t hash_dims(Dims values) {
  uint64_t state = values.size();
  for (const int64_t value : values) state = mix(state, value);
  return state;
}

uint64_t hash_text(std::string_view text);

}  // namespace meshcomm::internal
