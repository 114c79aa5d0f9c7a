// Turns flat operations into NCCL's calls, and fills in what NCCL lacks.
//
// - Data that is only moved travels as bytes, so every dtype can.
// - An uneven all_gather is a group of broadcasts, and an uneven reduce_scatter a group of reduces. The other uneven
//   forms are sends and recvs, as are all_to_all, gather and scatter before NCCL 2.28.3.
// - avg is NCCL's sum and then one division, since ncclAvg rounds 1/n to the dtype and scales each input by it.
// - A reduction that NCCL does not have is done by our kernel: each member receives its piece of every input, and
//   reduces them in rank order, with the CPU's arithmetic.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "meshcomm/backends/flat_op.h"
#include "meshcomm/backends/nccl/nccl_api.h"
#include "meshcomm/core/cuda/gpu.h"

namespace meshcomm::internal::nccl {

struct LaunchSite {
  const NcclApi& api;
  ncclComm_t comm;
  int rank, size;
  cuda::Gpu& gpu;  // The current device.
  cuda::StreamState stream;
  std::byte* scratch;          // Of scratch_bytes(), valid in the order of the stream.
  std::vector<bool>& has_met;  // For each member, whether both directions are connected.
  // Takes the result of a call, or of a group of them, and returns once its kernel is on the stream.
  absl::FunctionRef<absl::Status(ncclResult_t)> await_launch;
};

// The device memory that the batch needs on this member.
int64_t scratch_bytes(absl::Span<const FlatOp> batch, int rank, int size);

// Each collective is a launch of its own, because NCCL needs all ranks to group collectives alike and batches need not
// be alike. The sends and recvs follow as one group. A barrier queues nothing.
absl::Status queue_batch(const LaunchSite& site, absl::Span<const FlatOp> batch);

}  // namespace meshcomm::internal::nccl
