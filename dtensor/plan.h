#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "meshcomm/core/dtype.h"
#include "meshcomm/dtensor/layout.h"

namespace meshcomm {
namespace internal {
struct Route;
}

// One rank's part in turning one layout into another. Pure: every rank derives its own, with no job.
class Plan {
 public:
  Plan() = default;  // Nothing to do.

  // A rank in neither layout has nothing to do. With no job, all ranks count as being on one host.
  static absl::StatusOr<Plan> create(const Layout& from, const Layout& to, DType dtype, GlobalRank rank);

  // Payload to and from other ranks. A collective counts what its best algorithm must move.
  int64_t bytes_sent() const;
  int64_t bytes_received() const;
  std::string explain() const;  // The steps, one on each line.

 private:
  std::shared_ptr<const internal::Route> route_;
};

}  // namespace meshcomm
