#pragma once

#include <memory>
#include <optional>

#include "meshcomm/dtensor/pipeline.h"
#include "meshcomm/dtensor/transfer.h"

namespace meshcomm::internal {

// What a Transfer refers to: a Pipeline, and the running of it on a group.
class TransferState {
 public:
  TransferState(ProcessGroup group, Pipeline pipeline, uint64_t fingerprint);
  static const TransferState* of(const Transfer& transfer) { return transfer.state_.get(); }

  const Pipeline& pipeline() const { return *pipeline_; }
  absl::Status run(const CallOptions& options);
  absl::StatusOr<Work> start(const CallOptions& options);

 private:
  // A batch, local work, or the two side by side. Each turn begins when the one before it has ended.
  struct Turn {
    const std::vector<Op>* batch;
    std::vector<Program*> programs;
  };

  absl::Status finish_last_start(const CallOptions& options);
  // Does the local work on the caller's thread or stream. Gives the batch's Work, which that has waited for.
  absl::StatusOr<std::optional<Work>> take_turn(const Turn& turn, const CallOptions& options) const;
  absl::StatusOr<Work> start_on_cpu(const CallOptions& options) const;
  absl::StatusOr<Work> start_on_gpu(CallOptions options);

  const ProcessGroup group_;
  const std::shared_ptr<Pipeline> pipeline_;  // Shared with the work that start() queues.
  const Origin origin_;
  std::vector<Turn> turns_;
  std::shared_ptr<CUstream_st> packing_stream_;  // For start() on a GPU; made by the first.
  std::optional<Work> last_start_;               // It may still be using the scratch.
};

}  // namespace meshcomm::internal
