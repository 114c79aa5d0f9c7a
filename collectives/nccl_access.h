#pragma once

#include "absl/status/statusor.h"
#include "meshcomm/collectives/process_group.h"

struct ncclComm;

namespace meshcomm {

// The ncclComm_t of a group of two or more in a world on GPUs, whose NCCL ranks are the group ranks. It is for
// registering buffers, and for calls that meshcomm does not offer.
//
// The group owns it, and it is valid until the group fails or is dropped, or its world closes. It is blocking,
// unless NCCL's variables say otherwise. Use it only while none of the group's work is in flight, and finish your own
// before the group's next call. The watchdog does not see your calls.
absl::StatusOr<ncclComm*> nccl_communicator(const ProcessGroup& group);

}  // namespace meshcomm
