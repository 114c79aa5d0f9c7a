#pragma once

#include <array>
#include <string>
#include <vector>

#include "meshcomm/tools/ownership.h"

namespace meshcomm::internal {

// Two layouts side by side, over a bar for each way of getting from the one to the other. Its texts may be anything.
struct PlanPicture {
  struct Panel {
    std::string heading;
    Ownership ownership;
  };
  struct Bar {
    std::string name;
    double bytes;
    std::string bytes_text;
  };
  std::string title;
  std::array<Panel, 2> panels;
  std::vector<Bar> bars;
};

std::string to_svg(const PlanPicture& picture);

}  // namespace meshcomm::internal
