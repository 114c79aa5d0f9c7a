#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "meshcomm/collectives/process_group.h"
#include "meshcomm/core/tensor.h"
#include "meshcomm/dtensor/dtensor.h"

namespace meshcomm {

// What this rank holds of a tensor that no placement describes: repeated KV heads, interleaved QKV, flat optimizer
// shards.
struct Pieces {
  struct Piece {
    Shape offset;  // In the whole tensor.
    Tensor tensor;
  };
  Shape shape;
  DType dtype;
  std::vector<Piece> pieces;
};

// A plain Tensor here is the same on every rank that names it; per-rank state takes per-rank names.
// Entries that are one handle, or equal views of the same storage, are tied: they travel once and stay tied.
// A meta entry that receives gets storage on the world's device, which every copy of its handle sees.
using AnyTensor = std::variant<Tensor, DTensor, Pieces>;
using StateDict = std::map<std::string, AnyTensor>;

// A Tensor is returned as it is. Pieces have no mesh to gather over, and are an error.
absl::StatusOr<Tensor> full_tensor(const AnyTensor& tensor, const CallOptions& options = {});

// The member that has the tensor passes it, and all get it whole without knowing its owner, shape or dtype. If several
// pass one they are copies, and the first is sent; if none does, all get an error. A DTensor goes through
// full_tensor() first, so every rank of its mesh makes this call, each with its own group. A DTensor with no local part
// counts as not passed. The sender of a plain Tensor gets that tensor back; other results are new.
absl::StatusOr<Tensor> broadcast_from_owner(const ProcessGroup& group, const std::optional<AnyTensor>& mine,
                                            const CallOptions& options = {});

// Collective over the group. Gives every member the root's values. Of a DTensor or Pieces the local part is sent, and
// must be the same part. Tensors may be on any devices, and travel on the world's. A meta tensor at the root, or an
// entry whose name, shape or dtype differs from the root's, fails on every member before anything is changed.
absl::Status broadcast_state(const ProcessGroup& group, StateDict& state, Rank root, const CallOptions& options = {});

}  // namespace meshcomm
