// NVTX comes with the CUDA Toolkit, so a build without that marks nothing.
#include "meshcomm/collectives/nvtx_range.h"

namespace meshcomm::internal {

bool NvtxRange::is_wanted() { return false; }
NvtxRange::NvtxRange(absl::Span<const CallRecord>, const Roster&) {}
NvtxRange::~NvtxRange() {}  // NOLINT(performance-trivially-destructible): it is not with NVTX.

}  // namespace meshcomm::internal
