#ifdef __AVX2__
#define MESHCOMM_AVX2_CHECKSUM
#include "running_checksum.cc"  // NOLINT(bugprone-suspicious-include)
#endif
