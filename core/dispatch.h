// Comes before Highway in a file that it compiles once for each InstructionSet.
//
// Highway's own dispatch is in libhwy.so, and Debian's calibrates a timer for 7 ms in each process that loads it.
#pragma once

#include "meshcomm/core/instruction_set.h"

#define HWY_IS_DEBUG_BUILD 0  // Its assertions are in libhwy.so too.
#ifdef __x86_64__
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | (HWY_AVX3 - 1))  // Wider targets have lower bits.
#else
#define HWY_COMPILE_ONLY_STATIC
#endif

#define MESHCOMM_DISPATCH(kernel)             \
  choose_kernel(&HWY_STATIC_DISPATCH(kernel), \
                {HWY_CHOOSE_SSE4(kernel), HWY_CHOOSE_AVX2(kernel), HWY_CHOOSE_AVX3(kernel)})
