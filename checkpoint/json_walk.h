// JSON from a file that nobody vouches for. No tree is built, so memory follows only what the caller keeps.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"

namespace meshcomm::internal {

// A scalar, or the start of an object or array.
struct JsonValue {
  enum class Kind { object, array, text, count, null, other };  // A count is an integer from 0 to 2^63 - 1.
  Kind kind;
  std::string_view text = {};
  int64_t count = 0;
};

// The keys that lead to a value from the root. An array's elements have an empty key.
using JsonPath = absl::Span<const std::string>;
// What is wrong with a file, as a clause for InputFile::damaged; nothing if all is well.
using Fault = std::optional<std::string>;

// Shows `visit` each value in order, and stops at the first fault. `subject` names the text in a syntax error.
Fault walk_json(std::string_view text, const char* subject, absl::FunctionRef<Fault(JsonPath, const JsonValue&)> visit);

}  // namespace meshcomm::internal
