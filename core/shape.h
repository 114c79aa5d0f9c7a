#pragma once

#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace meshcomm {

using Shape = absl::InlinedVector<int64_t, 6>;
using Dims = absl::Span<const int64_t>;  // A shape as an argument: {2, 3}, a Shape or a vector.

std::string to_string(Dims shape);  // "[2,3]"

}  // namespace meshcomm
