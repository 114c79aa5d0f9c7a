#pragma once

#include "absl/strings/str_cat.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/dtensor/verdict.h"

namespace meshcomm::internal {

// Every member's `mine`, unless one of them is an error. Members that are in another `call` are told so.
inline absl::StatusOr<std::vector<std::string>> share_outcome(const char* call, const ProcessGroup& group,
                                                              const absl::StatusOr<std::string>& mine,
                                                              CallOptions options) {
  options.label = absl::StrCat(call, options.label.empty() ? "" : " ", options.label);
  return gather_or_fail(group, mine, options);
}

}  // namespace meshcomm::internal
