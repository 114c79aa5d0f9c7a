// One NCCL operation as a value, and what NCCL's documentation and source say of its buffers and arithmetic.
#pragma once

#include <nccl.h>

#include <string>
#include <vector>

#include "tests/simulator/memory.h"

namespace meshcomm::simulator {

enum class Verb { broadcast, all_reduce, reduce, all_gather, reduce_scatter, all_to_all, gather, scatter, send, recv };

// What ranks must agree on. It is plain data, so that they can read each other's.
struct Signature {
  Verb verb;
  size_t count;
  ncclDataType_t dtype;
  ncclRedOp_t op = ncclSum;
  int root = 0;  // Or the peer.
  // Among the collectives that its group has on this communicator.
  int place_in_group = 0, group_size = 1;
  bool is_replay = false;

  bool operator==(const Signature&) const = default;

  const char* name() const;
  std::string describe() const;
  bool is_point_to_point() const { return verb == Verb::send || verb == Verb::recv; }
  bool reduces() const { return verb == Verb::all_reduce || verb == Verb::reduce || verb == Verb::reduce_scatter; }
  int64_t block_bytes() const;
  // 0 for a buffer that this rank does not use.
  int64_t in_bytes(int rank, int size) const;
  int64_t out_bytes(int rank, int size) const;
};

struct NcclCall {
  Signature signature;
  const void* in;
  void* out;
  cudaStream_t stream;

  // The input and the output. A violation if they overlap other than as NCCL's in-place form does.
  std::vector<Access> accesses(int rank, int size) const;
};

// Folds one more rank's input into `total`, rounding to the dtype at each hop. `hop` counts from 0 to `size` - 1.
void accumulate(std::byte* total, const std::byte* input, int64_t bytes, const Signature& signature, int hop, int size);

}  // namespace meshcomm::simulator
