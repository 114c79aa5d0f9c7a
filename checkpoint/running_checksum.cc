// xxHash picks its vectors when it is compiled. So on x86-64 this file is compiled a second time, for AVX2, which makes
// it more than twice as fast. All of xxHash is static here, so the two share no code.
#include "meshcomm/checkpoint/running_checksum.h"

#define XXH_NO_PREFETCH  // It is given what has just been read or written.
#include <xxhash.h>

#include "meshcomm/core/instruction_set.h"

namespace meshcomm::internal {
namespace {

class Xxh3Checksum final : public RunningChecksum {
 public:
  Xxh3Checksum() { XXH3_64bits_reset(&state_); }

  void add(const void* data, int64_t bytes) override { XXH3_64bits_update(&state_, data, bytes); }
  uint64_t take() override {
    const uint64_t checksum = XXH3_64bits_digest(&state_);
    XXH3_64bits_reset(&state_);
    return checksum;
  }

 private:
  XXH3_state_t state_{};
};

}  // namespace

#ifdef MESHCOMM_AVX2_CHECKSUM
RunningChecksum* new_avx2_checksum() { return new Xxh3Checksum; }
#else
RunningChecksum* new_avx2_checksum();

std::unique_ptr<RunningChecksum> RunningChecksum::create() {
#ifdef __x86_64__
  if (instruction_set >= InstructionSet::avx2) return std::unique_ptr<RunningChecksum>(new_avx2_checksum());
#endif
  return std::make_unique<Xxh3Checksum>();
}
#endif

}  // namespace meshcomm::internal
