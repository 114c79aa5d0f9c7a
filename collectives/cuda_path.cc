#include "meshcomm/collectives/cuda_path.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/backends/nccl/nccl_communicator.h"
#include "meshcomm/collectives/chain_audit.h"
#include "meshcomm/collectives/set_up.h"
#include "meshcomm/collectives/world_state.h"
#include "meshcomm/core/cuda/backoff.h"
#include "meshcomm/core/cuda/launches.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/work_state.h"

namespace meshcomm::internal {
namespace {

using Goal = ChainAudit::Goal;

// CUDA tells of a graph's end some time after it is destroyed.
constexpr absl::Duration kGraphReleaseTime = absl::Seconds(2);
// How far the news of a death may lag behind NCCL's error about it.
constexpr absl::Duration kNewsTime = absl::Milliseconds(500);

// A batch that is on a stream.
struct Queued {
  std::shared_ptr<cuda::Event> event;  // After all of it.
  ChainAudit::Marks marks;
  absl::Duration timeout;
  bool is_captured = false;
};

class NcclPath final : public CudaPath, private nccl::Supervisor {
 public:
  NcclPath(Channel& channel, cuda::Gpu& gpu, const nccl::NcclApi& api)
      : channel_(channel), health_(channel.health()), gpu_(gpu), audit_(channel, [this] {
          return ChainAudit::Progress{nccl_->launches_finished(), is_capturing_ || nccl_->has_live_graphs()};
        }) {
    const Roster& roster = channel.roster();
    if (roster.size() > 1) nccl_.emplace(gpu, api, roster.rank(), roster.size(), static_cast<Supervisor&>(*this));
  }

  ~NcclPath() override { disconnect(); }

  // Nobody goes on, and perhaps closes, while another member's NCCL is still connecting.
  absl::Status connect() override {
    if (!nccl_) return absl::OkStatus();
    const WorldContext& world = channel_.world();
    MESHCOMM_RETURN_IF_ERROR(nccl_->connect(world.timeout));
    if (channel_.roster().rank() != kFirst) {
      world.control->send(channel_.roster().member(kFirst), topic(), {});
    } else {
      const absl::Time began = absl::Now();
      for (const GroupRank peer : peers()) {
        MESHCOMM_RETURN_IF_ERROR(receive_from(channel_, peer, topic(), began, world.timeout).status());
      }
    }
    return share("").status();
  }

  absl::Status queue(Batch& batch, const CallOptions& options, Work* started) override;

  std::string answer(GroupRank asker, const std::string& question) override { return audit_.answer(asker, question); }

  std::string activity() override {
    if (!nccl_ || health_.failed()) return "";
    std::string call = audit_.activity();
    return call.empty() && waiting_threads_ > 0 ? health_.current_call() : call;
  }

  ncclComm* handle() override { return nccl_ ? nccl_->handle() : nullptr; }

  void abort() override {
    if (nccl_) nccl_->abort();
  }

  void retire() override { audit_.retire(); }

  bool is_settled() override {
    if (health_.failed()) return true;
    return order_.is_drained() &&
           (!nccl_ || (nccl_->is_settled() && audit_.is_confirmed(audit_.latest(), Goal::finished)));
  }

  void finish(absl::Duration timeout) override {
    if (nccl_ && !nccl_->finish({timeout}).ok()) return;
    for (cuda::Backoff backoff; !health_.failed() && !order_.is_drained(); backoff.pause()) {
      if (backoff.waited() > timeout) report_stuck_stream(timeout);
    }
    if (!nccl_) return;
    for (cuda::Backoff backoff; nccl_->has_live_graphs() && !health_.failed(); backoff.pause()) {
      if (backoff.waited() < kGraphReleaseTime) continue;
      report_error(absl::FailedPreconditionError(
                       "the world was closed while a CUDA graph still holds calls of this group. Let the graph's "
                       "launches end, destroy it and its instances, and then close."))
          .IgnoreError();
    }
    audit_.confirm(audit_.latest(), Goal::finished, timeout).IgnoreError();
  }

  void disconnect() override {
    if (nccl_) nccl_->disconnect();
  }

  void free_resources() override {
    stream_.reset();
    const cuda::DeviceScope scope(gpu_);
    gpu_.release_finished(true);
    if (nccl_) nccl_->free_unused_handles();
  }

 private:
  friend class CudaWork;

  static constexpr GroupRank kFirst{0};

  std::string topic() const { return absl::StrCat("nccl ", channel_.id()); }

  // Puts the group's stream after what is now on the caller's. Under capture, that draws it into the graph.
  absl::Status branch_from(Stream stream) {
    if (stream_ == nullptr) {
      MESHCOMM_ASSIGN_OR_RETURN(stream_, cuda::make_stream(gpu_.device()));
    }
    MESHCOMM_ASSIGN_OR_RETURN(const std::shared_ptr<cuda::Event> ready, gpu_.record(stream));
    return ready->make_wait(stream_.get());
  }

  absl::Status queue_on(Stream handle, Batch& batch, Queued& queued) {
    MESHCOMM_ASSIGN_OR_RETURN(const cuda::StreamState stream, gpu_.inspect(handle));
    queued.is_captured = stream.graph != nullptr;
    if (queued.is_captured) is_capturing_ = true;
    const absl::Cleanup end_capturing = [this] { is_capturing_.store(false, std::memory_order_release); };
    std::shared_ptr<void> scratch;
    if (batch.scratch_bytes() > 0) {
      MESHCOMM_ASSIGN_OR_RETURN(scratch, gpu_.allocate(batch.scratch_bytes(), stream));
    }
    batch.flatten(static_cast<std::byte*>(scratch.get()));
    if (!batch.flat().empty()) {
      audit_.note(batch, nccl_->launches_issued() + (queued.is_captured ? 0 : 1), queued.marks);
      if (channel_.world().settings.strict_checks) {
        MESHCOMM_RETURN_IF_ERROR(audit_.confirm(queued.marks, Goal::agreed, queued.timeout));
      }
    }
    MESHCOMM_RETURN_IF_ERROR(order_.follow(stream));

    // Even a call that fails may have left work on the stream.
    absl::Status status = launch(batch, stream, queued);
    if (!queued.event) {
      MESHCOMM_ASSIGN_OR_RETURN(queued.event, gpu_.record(handle));
    }
    order_.note(stream, queued.event);
    cuda::Owners owners;
    for (const CheckedOp& op : batch.checked()) {
      for (const TensorState* const tensor : {op.in, op.out == op.in ? nullptr : op.out}) {
        const bool has_owner = tensor != nullptr && tensor->owner.use_count() > 0;
        if (has_owner && !cuda::Gpu::is_ordered_by(tensor->owner, stream)) owners.push_back(tensor->owner);
      }
    }
    MESHCOMM_RETURN_IF_ERROR(gpu_.keep(std::move(owners), stream, queued.event));
    return status;
  }

  // Sets the event if the backend's own comes last.
  absl::Status launch(const Batch& batch, const cuda::StreamState& stream, Queued& queued) {
    MESHCOMM_RETURN_IF_ERROR(cuda::launch_copies(gpu_, batch.packs(), stream.stream));
    if (batch.flat().empty()) return absl::OkStatus();
    MESHCOMM_RETURN_IF_ERROR(nccl_->run(batch.flat(), {queued.timeout, &stream}));
    if (batch.unpacks().empty()) queued.event = nccl_->take_event();
    return cuda::launch_copies(gpu_, batch.unpacks(), stream.stream);
  }

  // For local work, which the watchdog does not follow.
  void report_stuck_stream(absl::Duration timeout) {
    const std::string waited = absl::FormatDuration(timeout);
    report_error(absl::DeadlineExceededError(absl::StrCat("its stream did not come to it in ", waited, ".")))
        .IgnoreError();
  }

  // ---- Supervisor ----

  absl::Status status() const override { return health_.status(); }

  absl::StatusOr<std::string> share(std::string text) override {
    const Roster& roster = channel_.roster();
    if (roster.rank() == kFirst) {
      for (const GlobalRank member : roster.members().subspan(1))
        channel_.world().control->send(member, topic(), {text});
      return text;
    }
    MESHCOMM_ASSIGN_OR_RETURN(
        auto message, receive_from(channel_, kFirst, topic(), absl::Now() + kCollectorGrace, channel_.world().timeout));
    return std::move(message.payload);
  }

  absl::Status report_error(const absl::Status& error) override {
    if (health_.failed()) return health_.status();
    const ControlPlane& control = *channel_.world().control;
    return health_.fail(
        with_context(error, absl::StrCat(health_.current_call(), ": ", control.describe(control.rank()))));
  }

  absl::Status adopt_cause(const absl::Status& cause) override { return health_.fail(cause); }

  absl::Status report_timeout(absl::Duration timeout) override {
    if (health_.failed()) return health_.status();
    const ChainAudit::Marks marks = audit_.oldest_unfinished();
    return marks.empty() ? health_.report_timeout(peers(), timeout)
                         : audit_.report_timeout(marks, Goal::agreed, timeout);
  }

  // A death can also show as a system error, but most of those are this rank's own.
  void look_for_culprit(const absl::Status& error) override {
    const absl::Duration patience = absl::IsUnavailable(error) ? kNewsTime : kNewsTime / 5;
    for (cuda::Backoff backoff; !health_.failed() && backoff.waited() < patience; backoff.pause()) patrol(true);
    // Its connections can break for a member that the stuck call does not need.
    for (const GroupRank peer : peers()) {
      if (!health_.failed() && health_.has_left(peer)) health_.report_lost(peer).IgnoreError();
    }
  }

  void note_wait(absl::Duration waited, absl::Duration timeout) override { audit_.note_wait(waited, timeout); }

  void patrol(bool is_stalled) override {
    audit_.patrol(is_stalled);
    // Busy before any call: it is connecting, which needs every member.
    if (!is_stalled || !audit_.latest().empty()) return;
    for (const GroupRank peer : peers()) {
      if (health_.has_left(peer) && !nccl_->is_settled() && !health_.failed()) health_.report_lost(peer).IgnoreError();
    }
  }

  std::vector<GroupRank> peers() const {
    std::vector<GroupRank> others;
    for (int member = 0; member < channel_.roster().size(); ++member) {
      if (GroupRank(member) != channel_.roster().rank()) others.emplace_back(member);
    }
    return others;
  }

  Channel& channel_;
  GroupHealth& health_;
  cuda::Gpu& gpu_;
  ChainAudit audit_;
  std::atomic<bool> is_capturing_ = false;      // A call is logged before the backend counts its graph.
  std::atomic<int> waiting_threads_ = 0;        // In Work::wait, which needs the peers' word after the GPU is done.
  cuda::StreamOrder order_;                     // A group's calls run in issue order, packing included.
  std::shared_ptr<CUstream_st> stream_;         // For start(); made by the first.
  std::optional<nccl::NcclCommunicator> nccl_;  // A group of one has none.
};

// It is done when the GPU has passed it and the peers are known to have made the same calls, and not aborted.
class CudaWork final : public WorkState {
 public:
  CudaWork(NcclPath& path, Queued queued)
      : world_(path.channel_.owner().shared_from_this()),
        channel_(path.channel_.shared_from_this()),
        path_(path),
        queued_(std::move(queued)) {}

  bool done() override { return queued_.is_captured || world_->context().fork.in_child() || poll().has_value(); }

  absl::Status wait() override {
    if (world_->context().fork.in_child()) return forked_child_error("wait for work in");
    if (queued_.is_captured) {
      return absl::FailedPreconditionError(
          "this work was captured in a CUDA graph, so it runs only when that is launched. Use wait_on(stream).");
    }
    ++path_.waiting_threads_;
    std::optional<absl::Status> result = poll();
    for (cuda::Backoff backoff; !result; result = poll()) backoff.pause();
    --path_.waiting_threads_;
    return channel_->show(*result);
  }

  absl::Status wait_on(Stream stream) override {
    const cuda::DeviceScope scope(path_.gpu_);
    MESHCOMM_RETURN_IF_ERROR(scope.status());
    if (!queued_.event->was_seen_done()) MESHCOMM_RETURN_IF_ERROR(queued_.event->make_wait(stream));
    return channel_->show(path_.health_.status());
  }

 private:
  std::optional<absl::Status> poll() {
    const std::scoped_lock lock(mutex_);
    if (result_) return result_;
    const cuda::DeviceScope scope(path_.gpu_);
    const absl::StatusOr<bool> has_passed = queued_.event->query();
    if (!has_passed.ok()) path_.report_error(has_passed.status()).IgnoreError();
    const absl::Time asked = absl::Now();
    const bool is_confirmed = has_passed.value_or(false) && path_.audit_.ask(queued_.marks, Goal::sound);
    // Until the GPU has passed work that involves peers, the deadline is the watchdog's.
    if (!is_confirmed && (has_passed.value_or(false) || queued_.marks.empty())) {
      unconfirmed_since_ = std::min(unconfirmed_since_, asked);
      const absl::Duration waited = absl::Now() - unconfirmed_since_;
      if (waited > queued_.timeout) {
        report_timeout();
      } else if (waited > nccl::kLongWait && !queued_.marks.empty()) {
        path_.audit_.note_wait(queued_.marks, Goal::sound, waited, queued_.timeout);
      }
    }
    // Read last: a group fails before an abort lets its streams go on.
    const absl::Status status = path_.health_.status();
    if (!is_confirmed && status.ok()) return std::nullopt;
    path_.gpu_.release_finished(true);
    return result_ = status;
  }

  void report_timeout() {
    if (queued_.marks.empty()) return path_.report_stuck_stream(queued_.timeout);
    path_.audit_.report_timeout(queued_.marks, Goal::sound, queued_.timeout).IgnoreError();
  }

  const std::shared_ptr<WorldState> world_;
  const std::shared_ptr<Channel> channel_;
  NcclPath& path_;
  const Queued queued_;

  std::mutex mutex_;
  absl::Time unconfirmed_since_ = absl::InfiniteFuture();  // Guarded by mutex_.
  std::optional<absl::Status> result_;                     // Guarded by mutex_.
};

absl::Status NcclPath::queue(Batch& batch, const CallOptions& options, Work* started) {
  const cuda::DeviceScope scope(gpu_);
  gpu_.release_finished(false);
  // NCCL may launch from a thread of its own, for which cudaStreamPerThread would name another stream.
  const bool on_own_stream = started != nullptr || options.stream == cudaStreamPerThread;
  Queued queued{.timeout = options.timeout.value_or(channel_.world().timeout)};
  absl::Status status = scope.status();
  if (status.ok() && on_own_stream) status = branch_from(options.stream);
  if (status.ok()) status = queue_on(on_own_stream ? stream_.get() : options.stream, batch, queued);
  if (status.ok() && on_own_stream && started == nullptr) status = queued.event->make_wait(options.stream);
  if (!status.ok()) return report_error(status);
  if (started != nullptr) *started = Work(std::make_shared<CudaWork>(*this, std::move(queued)));
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaPath>> make_cuda_path(Channel& channel) {
  MESHCOMM_ASSIGN_OR_RETURN(cuda::Gpu* const gpu, cuda::Gpu::get(channel.world().device));
  MESHCOMM_ASSIGN_OR_RETURN(const nccl::NcclApi* const api, nccl::load_nccl_api());
  return std::make_unique<NcclPath>(channel, *gpu, *api);
}

absl::Status check_cuda_batch(const Batch& batch, absl::Span<const OpView> ops, Device device) {
  if (batch.device() != device) {
    return absl::InvalidArgumentError(absl::StrCat("the tensors are on ", to_string(batch.device()),
                                                   ", and this rank's world is on ", to_string(device),
                                                   ". Move them, or set WorldOptions::device."));
  }
  for (size_t index = 0; index < ops.size(); ++index) {
    const CheckedOp& op = batch.checked()[index];
    if (!is_reduction(ops[index].kind)) continue;
    for (const TensorState* const tensor : {op.in, op.out}) {
      if (tensor != nullptr) MESHCOMM_RETURN_IF_ERROR(cuda::check_aligned(tensor->data, tensor->dtype));
    }
  }
  return absl::OkStatus();
}

}  // namespace meshcomm::internal
