#include "meshcomm/dtensor/transfer_state.h"

#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <thread>

#include "meshcomm/core/cuda/device_ops.h"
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

// What can be done while round `at` travels: unpacking the one before it, and then packing the one after.
std::vector<Program*> work_beside(Pipeline& pipeline, size_t at) {
  std::vector<Program*> programs;
  if (at > 0) programs.push_back(&pipeline.rounds[at - 1].unpack);
  if (at + 1 < pipeline.rounds.size()) programs.push_back(&pipeline.rounds[at + 1].pack);
  std::erase_if(programs, std::mem_fn(&Program::empty));
  return programs;
}

absl::Status run_all(const Pipeline& pipeline, absl::Span<Program* const> programs, const CallOptions& options) {
  for (Program* const program : programs) MESHCOMM_RETURN_IF_ERROR(program->run(pipeline.buffers, options));
  return absl::OkStatus();
}

}  // namespace

TransferState::TransferState(ProcessGroup group, Pipeline pipeline, uint64_t fingerprint)
    : group_(std::move(group)),
      pipeline_(std::make_shared<Pipeline>(std::move(pipeline))),
      origin_{"Transfer", fingerprint} {
  const bool overlaps = can_overlap(GroupAccess::world_of(group_), pipeline_->device);
  for (size_t at = 0; at < pipeline_->rounds.size(); ++at) {
    Pipeline::Round& round = pipeline_->rounds[at];
    if (!round.pack.empty() && (at == 0 || !overlaps)) turns_.push_back({nullptr, {&round.pack}});
    turns_.push_back({&round.batch, overlaps ? work_beside(*pipeline_, at) : std::vector<Program*>()});
    const bool is_last = at + 1 == pipeline_->rounds.size();
    if (!round.unpack.empty() && (is_last || !overlaps)) turns_.push_back({nullptr, {&round.unpack}});
  }
}

absl::Status TransferState::run(const CallOptions& options) {
  MESHCOMM_RETURN_IF_ERROR(finish_last_start(options));
  // The first packing must see what the group's started calls write.
  MESHCOMM_RETURN_IF_ERROR(GroupAccess::run(group_, marker(group_, pipeline_->device), options, origin_));
  for (const Turn& turn : turns_) {
    MESHCOMM_RETURN_IF_ERROR(turn.programs.empty() ? GroupAccess::run(group_, *turn.batch, options, origin_)
                                                   : take_turn(turn, options).status());
  }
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

absl::StatusOr<std::optional<Work>> TransferState::take_turn(const Turn& turn, const CallOptions& options) const {
  std::optional<Work> work;
  if (turn.batch != nullptr && !turn.batch->empty()) {
    MESHCOMM_ASSIGN_OR_RETURN(work, GroupAccess::start(group_, *turn.batch, options, origin_));
  }
  absl::Status status = run_all(*pipeline_, turn.programs, options);
  // The other members count on this one's next batch.
  if (!status.ok()) status = GroupAccess::fail(group_, status);
  if (work) status.Update(work->wait_on(options.stream));
  MESHCOMM_RETURN_IF_ERROR(status);
  return work;
}

// Everything is queued now, so that the group's later calls come after it on every member.
absl::StatusOr<Work> TransferState::start_on_cpu(const CallOptions& options) const {
  Work last;
  for (const Turn& turn : turns_) {
    const auto work_locally = [pipeline = pipeline_, programs = turn.programs] {
      return run_all(*pipeline, programs, {});
    };
    if (turn.batch == nullptr) {
      MESHCOMM_ASSIGN_OR_RETURN(last, GroupAccess::start_task(group_, work_locally));
    } else if (turn.programs.empty()) {
      MESHCOMM_ASSIGN_OR_RETURN(last, GroupAccess::start(group_, *turn.batch, options, origin_));
    } else {
      // If the group fails the second task is dropped, and that too waits for the helper before the Work ends.
      auto helper = std::make_shared<std::future<absl::Status>>();
      MESHCOMM_RETURN_IF_ERROR(GroupAccess::start_task(group_, [helper, work_locally] {
                                 *helper = std::async(std::launch::async, work_locally);
                                 return absl::OkStatus();
                               }).status());
      MESHCOMM_RETURN_IF_ERROR(GroupAccess::start(group_, *turn.batch, options, origin_).status());
      MESHCOMM_ASSIGN_OR_RETURN(
          last, GroupAccess::start_task(group_, [helper = std::move(helper)] { return helper->get(); }));
    }
  }
  return last;
}

// It is run() on a stream of its own, between two markers: one puts that stream after the caller's and after the
// group's earlier calls, and the other puts the group's later calls after it.
absl::StatusOr<Work> TransferState::start_on_gpu(CallOptions options) {
  if (!packing_stream_) {
    MESHCOMM_ASSIGN_OR_RETURN(packing_stream_, cuda::make_stream(pipeline_->device));
  }
  const std::array<Op, 2> mark = marker(group_, pipeline_->device);
  MESHCOMM_ASSIGN_OR_RETURN(const Work ready, GroupAccess::start(group_, mark, options, origin_));
  options.stream = packing_stream_.get();
  MESHCOMM_RETURN_IF_ERROR(ready.wait_on(options.stream));
  std::vector<Work> works;
  for (const Turn& turn : turns_) {
    MESHCOMM_ASSIGN_OR_RETURN(const std::optional<Work> work, take_turn(turn, options));
    if (work) works.push_back(*work);
  }
  MESHCOMM_RETURN_IF_ERROR(keep_until_done(pipeline_->tensors, options.stream));
  MESHCOMM_ASSIGN_OR_RETURN(works.emplace_back(), GroupAccess::start(group_, mark, options, origin_));
  return Work(std::make_shared<Sequence>(std::move(works)));
}

}  // namespace meshcomm::internal
