#pragma once

#include <memory>
#include <string>

#include "meshcomm/collectives/batch.h"
#include "meshcomm/collectives/nccl_access.h"

namespace meshcomm::internal {

class Channel;

// The part of a Channel that runs calls on CUDA tensors. Every channel of a world on GPUs has one, made with the group:
// a send involves only its peer, so a first call could not count on the other members to help make a communicator.
class CudaPath {
 public:
  virtual ~CudaPath() = default;

  // Collective over the group.
  virtual absl::Status connect() = 0;

  // For the thread whose turn it is, with a batch that has been admitted. An error has failed the group.
  // With `started`, it goes on the group's own stream and that is set to its Work; otherwise on the caller's.
  virtual absl::Status queue(Batch& batch, const CallOptions& options, Work* started) = 0;

  // Any thread may call these, and none of them waits.
  virtual std::string answer(GroupRank asker, const std::string& question) = 0;
  virtual std::string activity() = 0;  // The call that the GPU has not finished; empty if there is none.
  virtual ncclComm* handle() = 0;
  virtual void abort() = 0;
  virtual void retire() = 0;
  virtual bool is_settled() = 0;

  // The ends of closing, after retire(). A failure stays in the group's health. All groups finish before any
  // disconnects, and all disconnect before any frees, because freeing waits for the whole device.
  virtual void finish(absl::Duration timeout) = 0;
  virtual void disconnect() = 0;
  virtual void free_resources() = 0;
};

// For a channel whose world is on a GPU.
absl::StatusOr<std::unique_ptr<CudaPath>> make_cuda_path(Channel& channel);

// Why a batch of CUDA tensors cannot run in a world on `device`, if it cannot.
absl::Status check_cuda_batch(const Batch& batch, absl::Span<const OpView> ops, Device device);

}  // namespace meshcomm::internal
