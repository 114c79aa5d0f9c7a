#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// Returns from the enclosing function if the absl::Status is not OK.
#define MESHCOMM_RETURN_IF_ERROR(...)                                                       \
  do {                                                                                      \
    if (::absl::Status meshcomm_status = (__VA_ARGS__); !meshcomm_status.ok()) [[unlikely]] \
      return meshcomm_status;                                                               \
  } while (false)

// Declares or assigns `target` from an absl::StatusOr, or returns its error.
#define MESHCOMM_ASSIGN_OR_RETURN(target, ...) \
  MESHCOMM_INTERNAL_ASSIGN(MESHCOMM_INTERNAL_NAME(__COUNTER__), target, __VA_ARGS__)

#define MESHCOMM_INTERNAL_PASTE(number) meshcomm_result_##number
#define MESHCOMM_INTERNAL_NAME(number) MESHCOMM_INTERNAL_PASTE(number)
#define MESHCOMM_INTERNAL_ASSIGN(result, target, ...) \
  auto result = (__VA_ARGS__);                        \
  if (!result.ok()) [[unlikely]]                      \
    return ::std::move(result).status();              \
  target = *::std::move(result)
