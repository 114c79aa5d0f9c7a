// Tensors to and from any framework that speaks DLPack, with no copy. meshcomm.h leaves this header out, and it is
// installed only if DLPack was found when the library was built.
#pragma once

#include "absl/status/statusor.h"
#include "meshcomm/core/tensor.h"

// All versions of dlpack.h share one include guard, so including ours would hide the program's.
struct DLManagedTensor;

namespace meshcomm {

// A view of `managed`, which this call takes over even if it fails. Its deleter runs once, on whichever thread drops
// the last view or ends the last call on one.
absl::StatusOr<Tensor> from_dlpack(DLManagedTensor* managed);

// Keeps `tensor` alive until the receiver calls the deleter. Neither function orders work on CUDA streams.
absl::StatusOr<DLManagedTensor*> to_dlpack(const Tensor& tensor);

}  // namespace meshcomm
