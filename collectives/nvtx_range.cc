#include "meshcomm/collectives/nvtx_range.h"

#include <nvtx3/nvToolsExt.h>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/settings.h"

namespace meshcomm::internal {
namespace {

nvtxDomainHandle_t domain() {
  static const nvtxDomainHandle_t handle = nvtxDomainCreateA("meshcomm");
  return handle;
}

}  // namespace

// That is how NVTX itself finds a tool.
bool NvtxRange::is_wanted() { return read_variable("NVTX_INJECTION64_PATH").has_value(); }

NvtxRange::NvtxRange(absl::Span<const CallRecord> batch, const Roster& roster) {
  const std::string name =
      absl::StrCat(batch.empty() ? "an empty batch" : describe(batch[0], roster),
                   batch.size() > 1 ? absl::StrCat(" and ", batch.size() - 1, " more") : "", " on ", roster.describe());
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name.c_str();
  nvtxDomainRangePushEx(domain(), &attributes);
}

NvtxRange::~NvtxRange() { nvtxDomainRangePop(domain()); }

}  // namespace meshcomm::internal
