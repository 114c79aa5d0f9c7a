#include "meshcomm/core/instruction_set.h"

namespace meshcomm::internal {
namespace {

InstructionSet widest_supported() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!(__builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul") && __builtin_cpu_supports("aes"))) {
    return InstructionSet::assumed;
  }
  // Every processor with these has F16C too, which clang 14 cannot ask for.
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma"))) {
    return InstructionSet::sse4;
  }
  const bool has_avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd");
  return has_avx512 ? InstructionSet::avx512 : InstructionSet::avx2;
#else
  return InstructionSet::assumed;
#endif
}

}  // namespace

InstructionSet instruction_set = widest_supported();

}  // namespace meshcomm::internal
