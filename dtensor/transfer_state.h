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
  absl::Status finish_last_start(const CallOptions& options);
  absl::StatusOr<Work> start_on_cpu(const CallOptions& options) const;
  absl::StatusOr<Work> start_on_gpu(CallOptions options) const;
  absl::Status run_locally(Program& program, const CallOptions& options) const;
  absl::Status run_rounds(const CallOptions& options) const;

  const ProcessGroup group_;
  const std::shared_ptr<Pipeline> pipeline_;  // Shared with the work that start() queues.
  const Origin origin_;
  const bool overlaps_;             // Whether run() packs one round while another travels.
  std::optional<Work> last_start_;  // It may still be using the scratch.
};

}  // namespace meshcomm::internal
