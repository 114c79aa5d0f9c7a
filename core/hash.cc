#include "meshcomm/core/hash.h"

#include <xxhash.h>

namespace meshcomm::internal {

uint64_t hash_text(std::string_view text) { return XXH3_64bits(text.data(), text.size()); }

}  // namespace meshcomm::internal
