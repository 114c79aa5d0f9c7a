// What `meshcomm plan` says about a change of layout.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "meshcomm/core/dtype.h"
#include "meshcomm/dtensor/layout.h"

namespace meshcomm::internal {

struct PlanQuestion {
  Layout from, to;
  DType dtype;
  GlobalRank rank;  // Whose steps to list.
};

struct PlanReport {
  std::string text;
  absl::StatusOr<std::string> svg;  // Or why there can be no picture.
};

absl::StatusOr<PlanReport> report_plan(const PlanQuestion& question);

}  // namespace meshcomm::internal
