#include "meshcomm/dtensor/transfer_state.h"

#include <algorithm>
#include <array>
#include <functional>
#include <thread>

#include "meshcomm/core/local_ops.h"
#include "meshcomm/core/work_state.h"

namespace meshcomm::internal {
namespace {

// Works on one stream. Each vouches only for the peers of its own batch.
class Sequence final : public WorkState {
 public:
  explicit Sequence(std::vector<Work> works) : works_(std::move(works)) {}

  bool done() override { return std::all_of(works_.begin(), works_.end(), std::mem_fn(&Work::done)); }
  absl::Status wait() override {
    absl::Status status;
    for (const Work& work : works_) status.Update(work.wait());
    return status;
  }
  absl::Status wait_on(Stream stream) override { return works_.back().wait_on(stream); }

 private:
  const std::vector<Work> works_;
};

// A batch that moves nothing, and only takes its place in the group's order.
std::array<Op, 2> marker(const ProcessGroup& group, Device device) {
  const Tensor nothing = *Tensor::view(nullptr, {0}, DType::uint8, device);
  return {op::Send{nothing, group.rank()}, op::Recv{nothing, group.rank()}};
}

// On the CPU a batch is itself a copy, so packing beside it takes a second core.
bool can_overlap(const World& world, Device device) {
  return device.is_cuda() || 2 * world.local_size() <= static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

TransferState::TransferState(ProcessGroup group, Pipeline pipeline, uint64_t fingerprint)
    : group_(std::move(group)),
      pipeline_(std::make_shared<Pipeline>(std::move(pipeline))),
      origin_{"Transfer", fingerprint},
      overlaps_(can_overlap(GroupAccess::world_of(group_), pipeline_->device)) {}

absl::Status TransferState::run(const CallOptions& options) {
  MESHCOMM_RETURN_IF_ERROR(finish_last_start(options));
  // The first packing must see what the group's started calls write.
  MESHCOMM_RETURN_IF_ERROR(GroupAccess::run(group_, marker(group_, pipeline_->device), options, origin_));
  MESHCOMM_RETURN_IF_ERROR(run_rounds(options));
  return keep_until_done(pipeline_->tensors, options.stream);
}

absl::StatusOr<Work> TransferState::start(const CallOptions& options) {
  MESHCOMM_ASSIGN_OR_RETURN(last_start_, pipeline_->device.is_cpu() ? start_on_cpu(options) : start_on_gpu(options));
  return *last_start_;
}

absl::Status TransferState::finish_last_start(const CallOptions& options) {
  const std::optional<Work> work = std::exchange(last_start_, std::nullopt);
  return work ? work->wait_on(options.stream) : absl::OkStatus();
}

// Everything is queued now, so that the group's later calls come after it on every member.
absl::StatusOr<Work> TransferState::start_on_cpu(const CallOptions& options) const {
  Work last;
  const auto queue = [&](Program& program) {
    return GroupAccess::start_task(group_,
                                   [pipeline = pipeline_, &program] { return program.run(pipeline->buffers, {}); });
  };
  for (Pipeline::Round& round : pipeline_->rounds) {
    if (!round.pack.empty()) MESHCOMM_RETURN_IF_ERROR(queue(round.pack).status());
    MESHCOMM_ASSIGN_OR_RETURN(last, GroupAccess::start(group_, round.batch, options, origin_));
    if (round.unpack.empty()) continue;
    MESHCOMM_ASSIGN_OR_RETURN(last, queue(round.unpack));
  }
  return last;
}

// The group's own stream orders the packing with the batches.
absl::StatusOr<Work> TransferState::start_on_gpu(CallOptions options) const {
  MESHCOMM_ASSIGN_OR_RETURN(options.stream, GroupAccess::own_stream_after(group_, options.stream));
  std::vector<Work> works;
  for (Pipeline::Round& round : pipeline_->rounds) {
    MESHCOMM_RETURN_IF_ERROR(run_locally(round.pack, options));
    if (!round.batch.empty()) {
      MESHCOMM_ASSIGN_OR_RETURN(works.emplace_back(), GroupAccess::start(group_, round.batch, options, origin_));
    }
    MESHCOMM_RETURN_IF_ERROR(run_locally(round.unpack, options));
  }
  MESHCOMM_RETURN_IF_ERROR(keep_until_done(pipeline_->tensors, options.stream));
  // It marks the end of the last unpacking.
  MESHCOMM_ASSIGN_OR_RETURN(works.emplace_back(),
                            GroupAccess::start(group_, marker(group_, pipeline_->device), options, origin_));
  return Work(std::make_shared<Sequence>(std::move(works)));
}

// The other members count on this one's next batch.
absl::Status TransferState::run_locally(Program& program, const CallOptions& options) const {
  const absl::Status status = program.run(pipeline_->buffers, options);
  return status.ok() ? status : GroupAccess::fail(group_, status);
}

absl::Status TransferState::run_rounds(const CallOptions& options) const {
  std::vector<Pipeline::Round>& rounds = pipeline_->rounds;
  MESHCOMM_RETURN_IF_ERROR(run_locally(rounds[0].pack, options));
  for (size_t at = 0; at < rounds.size(); ++at) {
    Program* const before = at > 0 ? &rounds[at - 1].unpack : nullptr;
    Program* const after = at + 1 < rounds.size() ? &rounds[at + 1].pack : nullptr;
    const bool has_other_work = (before && !before->empty()) || (after && !after->empty());
    if (!has_other_work || !overlaps_) {
      if (before) MESHCOMM_RETURN_IF_ERROR(run_locally(*before, options));
      MESHCOMM_RETURN_IF_ERROR(GroupAccess::run(group_, rounds[at].batch, options, origin_));
      if (after) MESHCOMM_RETURN_IF_ERROR(run_locally(*after, options));
      continue;
    }
    MESHCOMM_ASSIGN_OR_RETURN(const Work work, GroupAccess::start(group_, rounds[at].batch, options, origin_));
    absl::Status status = before ? run_locally(*before, options) : absl::OkStatus();
    if (after && status.ok()) status = run_locally(*after, options);
    status.Update(work.wait_on(options.stream));
    MESHCOMM_RETURN_IF_ERROR(status);
  }
  return run_locally(rounds.back().unpack, options);
}

}  // namespace meshcomm::internal
