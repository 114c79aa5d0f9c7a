#include "meshcomm/backends/nccl/nccl_communicator.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "meshcomm/backends/nccl/lowering.h"
#include "meshcomm/core/cuda/backoff.h"
#include "meshcomm/core/settings.h"

namespace meshcomm::internal::nccl {
namespace {

// A rank that sees one GPU cannot tell whether the others see the same one, so NCCL is the first to find that out.
absl::Status with_advice(const absl::Status& error) {
  if (!absl::StrContains(error.message(), "Duplicate GPU")) return error;
  return {
      error.code(),
      absl::StrCat(error.message(),
                   "\nEach rank needs a GPU of its own. List one for each of the host's ranks in CUDA_VISIBLE_DEVICES, "
                   "check WorldOptions::device, start fewer ranks, or set MESHCOMM_DEVICE=cpu to run on the CPU.")};
}

}  // namespace

NcclCommunicator::NcclCommunicator(cuda::Gpu& gpu, const NcclApi& api, GroupRank rank, int size, Supervisor& supervisor)
    : gpu_(gpu),
      api_(api),
      rank_(rank.value()),
      size_(size),
      queue_(LaunchQueue::of(gpu, api)),
      client_{supervisor},
      has_met_(size) {}

NcclCommunicator::~NcclCommunicator() { disconnect(); }

void NcclCommunicator::disconnect() { queue_->leave(client_); }

absl::Status NcclCommunicator::connect(absl::Duration timeout) {
  Supervisor& supervisor = client_.supervisor;
  const cuda::DeviceScope scope(gpu_);
  if (!scope.status().ok()) return supervisor.report_error(scope.status());
  queue_->free_unused_handles();

  ncclUniqueId id{};
  if (const ncclResult_t result = rank_ == 0 ? api_.get_unique_id(&id) : ncclSuccess; result != ncclSuccess) {
    return supervisor.report_error(nccl_error(api_, result, "make an id for the group"));
  }
  MESHCOMM_ASSIGN_OR_RETURN(const std::string shared, supervisor.share({id.internal, sizeof(id.internal)}));
  shared.copy(id.internal, sizeof(id.internal));

  queue_->join(client_);
  LaunchQueue::Turn turn(*queue_, client_, timeout);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.splitShare = 1;
  absl::Status status = turn.await_set_up(api_.comm_init_rank_config(&client_.parent, size_, id, rank_, &config));
  config = NCCL_CONFIG_INITIALIZER;
  config.blocking = read_variable("NCCL_COMM_SPLIT_SHARE_RESOURCES") != "0";  // Which overrides splitShare.
  if (status.ok()) status = turn.await_set_up(api_.comm_split(client_.parent, 0, rank_, &client_.child, &config));
  if (!status.ok()) return turn.give_up(with_advice(status));
  handle_ = client_.child;
  return status;
}

// A launch is in progress only if NCCL's variables have made the child non-blocking.
absl::Status NcclCommunicator::await_launch(ncclComm_t comm, ncclResult_t result) {
  for (cuda::Backoff backoff; result == ncclInProgress;) {
    backoff.pause();
    MESHCOMM_RETURN_IF_ERROR(client_.supervisor.status());
    result = async_state(api_, comm);
  }
  // After an abort NCCL still takes calls, and spins for ever once its proxy's queue is full of them.
  return result == ncclSuccess ? client_.supervisor.status() : nccl_error(api_, result, "queue the call");
}

absl::Status NcclCommunicator::run(absl::Span<const FlatOp> batch, const CallContext& call) {
  const cuda::StreamState& stream = *call.stream;
  // Allocating may run deleters and wait for the device, so it must not be in a Turn, which keeps the watchdog out.
  std::shared_ptr<void> scratch;
  if (const int64_t bytes = scratch_bytes(batch, rank_, size_); bytes > 0) {
    MESHCOMM_ASSIGN_OR_RETURN(scratch, gpu_.allocate(bytes, stream));
  }
  LaunchQueue::Turn turn(*queue_, client_, call.timeout, /*needs_room=*/stream.graph == nullptr);
  MESHCOMM_RETURN_IF_ERROR(client_.supervisor.status());
  absl::Status status = turn.follow_last_launch(stream);
  if (status.ok() && stream.graph != nullptr) status = turn.count_graph(stream.graph);
  auto* const memory = static_cast<std::byte*>(scratch.get());
  if (status.ok()) {
    status = turn.launch([&](ncclComm_t comm) {
      const auto await = [&](ncclResult_t result) { return await_launch(comm, result); };
      return queue_batch({api_, comm, rank_, size_, gpu_, stream, memory, has_met_, await}, batch);
    });
  }
  if (!status.ok()) return turn.give_up(status);
  absl::StatusOr<std::shared_ptr<cuda::Event>> event = turn.submit(stream);
  if (!event.ok()) return turn.give_up(event.status());
  event_ = *std::move(event);
  return absl::OkStatus();
}

// The watchdog keeps each launch's deadline.
absl::Status NcclCommunicator::finish(const CallContext&) {
  for (cuda::Backoff backoff; client_.finished < client_.issued && client_.supervisor.status().ok(); backoff.pause()) {
    queue_->wake_watchdog();
  }
  return client_.supervisor.status();
}

}  // namespace meshcomm::internal::nccl
