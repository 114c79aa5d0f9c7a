// What the tests of the CPU's kernels share.
#pragma once

#include <functional>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "meshcomm/core/instruction_set.h"
#include "meshcomm/core/memory_traits.h"
#include "tests/support/catch.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {

inline void on_each_target(const std::function<void()>& check) {
  const internal::InstructionSet widest = internal::instruction_set;
  const absl::Cleanup restore = [&] { internal::instruction_set = widest; };
  for (int set = 0; set <= static_cast<int>(widest); ++set) {
    const Context context("instruction set " + std::to_string(set));
    internal::instruction_set = static_cast<internal::InstructionSet>(set);
    check();
  }
}

inline void with_and_without_strands(const std::function<void()>& check) {
  const internal::MemoryTraits found = internal::memory_traits;
  const absl::Cleanup restore = [&] { internal::memory_traits = found; };
  for (const bool strands : {false, true}) {
    const Context context(strands ? "in strands" : "in one run");
    internal::memory_traits.gains_from_strands = strands;
    check();
  }
}

// With the loops of Zen 4, Zen 5, Zen 3 and Sapphire Rapids.
inline void in_each_way(const std::function<void()>& check) {
  with_and_without_strands([&] {
    internal::MemoryTraits& traits = internal::memory_traits;
    for (const bool prefetches : {false, true}) {
      const Context context(prefetches ? "prefetching" : "not prefetching");
      traits.gains_from_cold_prefetches = prefetches && !traits.gains_from_strands;
      traits.gains_from_prefetched_turns = prefetches && traits.gains_from_strands;
      traits.gains_from_narrow_float16 = !prefetches && !traits.gains_from_strands;
      on_each_target(check);
    }
  });
}

inline std::byte* raw(Bytes& bytes) { return reinterpret_cast<std::byte*>(bytes.data()); }

}  // namespace meshcomm::test
