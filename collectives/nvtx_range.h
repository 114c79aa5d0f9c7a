#pragma once

#include "meshcomm/collectives/flight_recorder.h"

namespace meshcomm::internal {

// Marks a call for Nsight, in the NVTX domain "meshcomm", for as long as it lives on this thread.
class NvtxRange {
 public:
  // Whether the process runs under a tool that takes ranges. Naming one allocates, so only then are they made.
  static bool is_wanted();

  NvtxRange(absl::Span<const CallRecord> batch, const Roster& roster);
  NvtxRange(const NvtxRange&) = delete;
  ~NvtxRange();
};

}  // namespace meshcomm::internal
