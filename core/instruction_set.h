#pragma once

#include <array>
#include <type_traits>

namespace meshcomm::internal {

// Each has all that those before it have. Only x86-64 goes past the one that the compiler may assume.
enum class InstructionSet { assumed, sse4, avx2, avx512 };

// The widest that the processor has. Only tests lower it.
extern InstructionSet instruction_set;

// `wider` is for sse4 and up, and null where that was not compiled.
template <class Kernel>
Kernel* choose_kernel(Kernel* assumed, std::type_identity_t<std::array<Kernel*, 3>> wider) {
  for (auto set = static_cast<int>(instruction_set); set > 0; --set) {
    if (wider[set - 1] != nullptr) return wider[set - 1];
  }
  return assumed;
}

}  // namespace meshcomm::internal
