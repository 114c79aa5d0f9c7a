// The backend for CUDA tensors.
#pragma once

#include "meshcomm/backends/communicator.h"
#include "meshcomm/backends/nccl/launch_queue.h"

namespace meshcomm::internal::nccl {

// Its calls return once their work is queued. Errors come from the Supervisor, which must outlive it.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(cuda::Gpu& gpu, const NcclApi& api, GroupRank rank, int size, Supervisor& supervisor);
  ~NcclCommunicator() override;

  // Collective over the group. It ends early if the group fails.
  absl::Status connect(absl::Duration timeout);

  absl::Status run(absl::Span<const FlatOp> batch, const CallContext& call) override;
  // After a run() that succeeded: the event that follows its work.
  std::shared_ptr<cuda::Event> take_event() { return std::move(event_); }
  void abort() override { queue_->wake_watchdog(); }

  // These concern this member's own work. NCCL carries no fingerprints, so its peers are asked above the backend.
  void retire() override {}
  bool is_settled() override { return !client_.is_busy(); }
  absl::Status finish(const CallContext& call) override;

  // Gives up NCCL's communicator, once it is settled or the group has failed. No call may follow.
  void disconnect();

  // Any thread may ask these.
  uint64_t launches_issued() const { return client_.issued; }
  uint64_t launches_finished() const { return client_.finished; }
  bool has_live_graphs() const { return *client_.graphs > 0; }
  ncclComm_t handle() const { return handle_; }  // Valid until the group fails or this disconnects.

  void free_unused_handles() { queue_->free_unused_handles(); }

 private:
  absl::Status await_launch(ncclComm_t comm, ncclResult_t result);

  cuda::Gpu& gpu_;
  const NcclApi& api_;
  const int rank_, size_;
  const std::shared_ptr<LaunchQueue> queue_;
  LaunchQueue::Client client_;
  ncclComm_t handle_ = nullptr;
  std::shared_ptr<cuda::Event> event_;
  std::vector<bool> has_met_;
};

}  // namespace meshcomm::internal::nccl
