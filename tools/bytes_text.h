#pragma once

#include <iterator>
#include <string>

#include "absl/strings/str_format.h"

namespace meshcomm::internal {

// "1.5 MiB"
inline std::string bytes_text(double bytes) {
  constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < std::size(kUnits); ++unit) bytes /= 1024;
  return absl::StrFormat("%.4g %s", bytes, kUnits[unit]);
}

}  // namespace meshcomm::internal
