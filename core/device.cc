#include "meshcomm/core/device.h"

#include <ostream>

#include "absl/strings/str_cat.h"

namespace meshcomm {

std::string to_string(Device device) {
  if (device.is_cuda()) return absl::StrCat("cuda:", device.index());
  return device.is_cpu() ? "cpu" : "meta";
}

std::ostream& operator<<(std::ostream& out, Device device) { return out << to_string(device); }

}  // namespace meshcomm
