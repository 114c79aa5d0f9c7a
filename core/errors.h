#pragma once

#include <cerrno>
#include <string>
#include <system_error>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace meshcomm::internal {

// The same failure, with "`context`: " before its message.
[[gnu::cold]] inline absl::Status with_context(const absl::Status& status, const std::string& context) {
  return status.ok() ? status : absl::Status(status.code(), absl::StrCat(context, ": ", status.message()));
}

// "could not `action`: REASON." for a system call that failed for want of memory, descriptors or the like.
inline absl::Status resource_error(const std::string& action, int error = errno) {
  return absl::ResourceExhaustedError(
      absl::StrCat("could not ", action, ": ", std::generic_category().message(error), "."));
}

// What using a default-constructed handle gives.
[[gnu::cold, gnu::noinline]] inline absl::Status empty_handle_error(const char* type) {
  return absl::InvalidArgumentError(absl::StrCat("this ", type, " is default-constructed and refers to nothing."));
}

}  // namespace meshcomm::internal
