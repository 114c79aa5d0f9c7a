// Each macro adds one line that must not compile.
#include "meshcomm/dtensor/state_dict.h"

namespace meshcomm::test {

static_assert(!std::is_convertible_v<DTensor, Tensor> && !std::is_convertible_v<int, Rank>);

absl::Status send_to_other_stages(const ProcessGroup& pipeline, const DTensor& weight) {
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor whole, weight.full_tensor());
#ifdef INT_ROOT
  MESHCOMM_RETURN_IF_ERROR(pipeline.broadcast(whole, 0));
#endif
#ifdef DTENSOR_IN_COLLECTIVE
  MESHCOMM_RETURN_IF_ERROR(pipeline.broadcast(weight, GroupRank(0)));
#endif
  MESHCOMM_RETURN_IF_ERROR(pipeline.broadcast(whole, GroupRank(0)));
  return broadcast_from_owner(pipeline, weight).status();
}

}  // namespace meshcomm::test
