#include "meshcomm/collectives/channel.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/backends/gloo/connections.h"
#include "meshcomm/collectives/direct_call.h"
#include "meshcomm/collectives/nvtx_range.h"
#include "meshcomm/collectives/op_rules.h"
#include "meshcomm/collectives/trace_writer.h"
#include "meshcomm/collectives/world_state.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/work_state.h"

namespace meshcomm::internal {
namespace {

// A group keeps this much scratch between calls. More goes back to the arena, whose cache all groups share.
constexpr int64_t kKeptScratchBytes = 64 << 20;

bool any_collective(absl::Span<const Op> ops) {
  return std::any_of(ops.begin(), ops.end(), [](const Op& op) { return !is_point_to_point(view_of(op).kind); });
}

void view_all(absl::Span<const Op> ops, std::vector<OpView>& views) {
  views.resize(ops.size());
  // In place, since reading back a view that was just written field by field stalls.
  for (size_t index = 0; index < ops.size(); ++index) new (&views[index]) OpView(view_of(ops[index]));
}

}  // namespace

Channel::Channel(WorldState& owner, WorldContext& world, Roster roster, uint64_t id)
    : owner_(owner),
      world_(world),
      roster_(std::move(roster)),
      id_(id),
      spans_hosts_(std::any_of(roster_.members().begin(), roster_.members().end(),
                               [&](GlobalRank member) {
                                 return world.hosts[member.value()] != world.hosts[world.control->rank().value()];
                               })),
      health_(world, roster_, id, recorder_, [this] { end_waits(); }) {
  if (world_.trace) world_.trace->add_group(id_, roster_, recorder_);
}

Channel::~Channel() {
  if (world_.trace) world_.trace->remove_group(id_);
}

void Channel::open(std::unique_ptr<Communicator> host_communicator) {
  const std::scoped_lock lock(opening_);
  host_communicator_ = std::move(host_communicator);
  if (host_communicator_ && health_.failed()) host_communicator_->abort();
  takes_direct_calls_ = host_communicator_ && !spans_hosts_ && !world_.trace && !world_.marks_for_nsight;
  executing_ = false;
}

absl::Status Channel::connect_gpus() {
  recorder_.remember_at_least(255);  // A host runs far ahead of its GPU.
  MESHCOMM_ASSIGN_OR_RETURN(std::unique_ptr<CudaPath> path, make_cuda_path(*this));
  {
    const std::scoped_lock lock(opening_);
    cuda_path_ = std::move(path);
  }
  return cuda_path_->connect();
}

CudaPath* Channel::cuda_path() {
  const std::scoped_lock lock(opening_);
  return cuda_path_.get();
}

void Channel::end_waits() {
  const std::scoped_lock lock(opening_);
  if (cuda_path_) cuda_path_->abort();
  if (host_communicator_) host_communicator_->abort();
}

[[gnu::noinline]] void Channel::note_shown(const absl::Status& failure) {
  if (world_.fork.in_child()) return;
  if (!health_.seen()->exchange(true)) owner_.note_failed_call(failure);
}

void Channel::add_to(Activity& activity) {
  const bool is_on_host = is_executing();
  CudaPath* const path = cuda_path();
  const std::string on_gpu = path ? path->activity() : "";
  if (is_on_host) activity.calls.push_back(health_.current_call());
  if (!on_gpu.empty()) activity.calls.push_back(on_gpu);
  if ((is_on_host || !on_gpu.empty()) && !health_.failed()) health_.waits().add_to(activity, !is_on_host);
}

[[gnu::noinline]] absl::Status Channel::refuse_as_busy(bool has_collective) {
  if (has_collective) ++unnoted_refusals_;
  return absl::FailedPreconditionError(
      absl::StrCat("another thread is in a call on ", roster_.describe(), ". Give each thread a group of its own."));
}

absl::Status Channel::run(const OpView& op, const CallOptions& options, const CallSource& source) {
  const Turn turn(*this);
  return turn.granted() ? run_one_in_turn(op, options, source) : refuse_as_busy(!is_point_to_point(op.kind));
}

[[gnu::flatten, gnu::hot]] absl::Status Channel::run_one_in_turn(const OpView& op, const CallOptions& options,
                                                                 const CallSource& source) {
  const auto is_flat = [](const TensorState* tensor) { return tensor == nullptr || plain_op::is_flat(*tensor); };
  const bool is_direct = can_run_directly(options) && op_rules::check(op, roster_, direct_).ok() &&
                         is_flat(direct_.in) && is_flat(direct_.out) &&
                         !(is_point_to_point(op.kind) && direct_.peer == roster_.rank());
  return is_direct ? run_directly(op, direct_, options.label, source.origin, options)
                   : run_in_turn({&op, 1}, options, source);
}

absl::Status Channel::run(absl::Span<const Op> ops, const CallOptions& options, const CallSource& source) {
  if (ops.size() == 1) return run(view_of(ops[0]), options, source);
  const Turn turn(*this);
  if (!turn.granted()) return refuse_as_busy(any_collective(ops));
  view_all(ops, views_);
  return run_in_turn(views_, options, source);
}

[[gnu::noinline]] absl::Status Channel::run_in_turn(absl::Span<const OpView> ops, const CallOptions& options,
                                                    const CallSource& source) {
  MESHCOMM_RETURN_IF_ERROR(admit(ops, options, source, batch_));
  if (batch_.device().is_cuda()) return queue_on_gpu(batch_, options, nullptr);
  MESHCOMM_RETURN_IF_ERROR(await_started_work(options));
  return show(execute_on_cpu(batch_, options.timeout.value_or(world_.timeout)));
}

// Queueing a short message takes longer than moving it, so what is ready is done here.
[[gnu::flatten, gnu::hot]] absl::StatusOr<Work> Channel::start(absl::Span<const Op> ops, const CallOptions& options,
                                                               const CallSource& source) {
  const Turn turn(*this);
  if (!turn.granted()) [[unlikely]]
    return refuse_as_busy(any_collective(ops));
  if (!can_run_directly(options) || !messages_.check(ops, roster_)) return start_batch(ops, options, source);
  const absl::Span<const FlatOp> flat = messages_.issue(ops, options.label, source.origin, chains_, recorder_);
  const bool is_done = host_communicator_->try_run(flat);
  for (const FlatOp& op : flat) traffic_.add(op);
  return is_done ? finished_work() : start_messages(ops, flat, options);
}

[[gnu::noinline]] Work Channel::start_messages(absl::Span<const Op> ops, absl::Span<const FlatOp> flat,
                                               const CallOptions& options) {
  recorder_.join_latest(ops.size());
  std::unique_ptr<Started> started = keep(ops);
  started->messages = flat;
  return queue_on_cpu(std::move(started), options);
}

[[gnu::noinline]] absl::StatusOr<Work> Channel::start_batch(absl::Span<const Op> ops, const CallOptions& options,
                                                            const CallSource& source) {
  std::unique_ptr<Started> started = keep(ops);
  view_all(started->ops, views_);
  MESHCOMM_RETURN_IF_ERROR(admit(views_, options, source, started->batch));
  if (started->batch.device().is_cuda()) {
    Work work;
    MESHCOMM_RETURN_IF_ERROR(queue_on_gpu(started->batch, options, &work));
    return work;
  }
  return queue_on_cpu(std::move(started), options);
}

std::unique_ptr<Channel::Started> Channel::keep(absl::Span<const Op> ops) {
  std::unique_ptr<Started> started = progress_.idle() ? std::move(spare_started_) : nullptr;
  if (!started) started = std::make_unique<Started>();
  started->ops.assign(ops.begin(), ops.end());
  return started;
}

Work Channel::queue_on_cpu(std::unique_ptr<Started> started, const CallOptions& options) {
  started->timeout = options.timeout.value_or(world_.timeout);
  return progress_.push([this, started = std::move(started)]() mutable { return execute_started(std::move(started)); });
}

absl::Status Channel::execute_started(std::unique_ptr<Started> started) {
  absl::Status result = started->messages.empty() ? execute_on_cpu(started->batch, started->timeout)
                                                  : execute_messages(started->messages, started->timeout);
  started->ops.clear();
  started->messages = {};
  spare_started_ = std::move(started);
  if (!result.ok()) owner_.note_failed_call(result);
  return result;
}

absl::Status Channel::admit(absl::Span<const OpView> ops, const CallOptions& options, const CallSource& source,
                            Batch& batch) {
  if (world_.closed) [[unlikely]] {
    return absl::FailedPreconditionError(absl::StrCat("a call on ", roster_.describe(), ": its world is closed."));
  }
  if (world_.fork.in_child()) [[unlikely]] {
    return forked_child_error("make calls in");
  }
  if (health_.failed()) [[unlikely]] {
    return show(health_.status());
  }
  for (; unnoted_refusals_ > 0; --unnoted_refusals_) chains_.append_refusal(OpKind::barrier, GroupRank(0));
  if (const absl::Status reason = check(ops, options, source, batch); !reason.ok()) [[unlikely]] {
    return refuse(ops, reason, source.origin);
  }
  batch.fingerprint(ops, options.label, source.origin, chains_);
  return absl::OkStatus();
}

absl::Status Channel::check(absl::Span<const OpView> ops, const CallOptions& options, const CallSource& source,
                            Batch& batch) const {
  if (!has_valid_timeout(options)) {
    return absl::InvalidArgumentError("the timeout must be above zero.");
  }
  MESHCOMM_RETURN_IF_ERROR(batch.check(ops, roster_, !spans_hosts_));
  if (ops.size() > 1 && source.from_user) MESHCOMM_RETURN_IF_ERROR(check_independent(batch.checked()));
  if (batch.device().is_cuda()) return check_cuda_batch(batch, ops, world_.device);
  if (spans_hosts_ && batch.has_tensors() && !source.is_metadata && !gloo::is_available()) {
    return absl::FailedPreconditionError(
        "the members are on several hosts, and CPU tensors go between hosts through Gloo, which this meshcomm was "
        "built without. Install it (libgloo-dev) and build again.");
  }
  return absl::OkStatus();
}

absl::Status Channel::refuse(absl::Span<const OpView> ops, const absl::Status& reason, Origin origin) {
  bool has_collective = false;
  for (const OpView& op : ops) {
    has_collective |= !is_point_to_point(op.kind);
    const std::optional<GroupRank> peer = roster_.find(op.peer);
    if (is_point_to_point(op.kind) && peer) chains_.append_refusal(op.kind, *peer);
  }
  if (has_collective) chains_.append_refusal(OpKind::barrier, GroupRank(0));
  const char* const call = origin.name != nullptr ? origin.name : ops.size() == 1 ? name_of(ops[0].kind) : "a batch";
  return with_context(reason, absl::StrCat(call, " on ", roster_.describe()));
}

absl::StatusOr<Work> Channel::start_task(std::function<absl::Status()> task) {
  const Turn turn(*this);
  if (!turn.granted()) return refuse_as_busy(false);
  if (world_.closed) return absl::FailedPreconditionError(absl::StrCat(roster_.describe(), ": its world is closed."));
  if (world_.fork.in_child()) return forked_child_error("make calls in");
  return progress_.push([this, task = std::move(task)]() mutable {
    absl::Status result = health_.failed() ? health_.status() : task();
    task = nullptr;
    if (!result.ok()) owner_.note_failed_call(result = health_.fail(result));
    return result;
  });
}

// Started work has its own deadlines, so only a timeout that was asked for cuts the wait short.
absl::Status Channel::await_started_work(const CallOptions& options) {
  if (progress_.idle()) return absl::OkStatus();
  if (!options.timeout) {
    progress_.drain();
    return absl::OkStatus();
  }
  constexpr absl::Duration kAsGoodAsNever = absl::Hours(1'000'000);
  const absl::Duration limit = std::min(*options.timeout, kAsGoodAsNever);
  if (progress_.drain_within(absl::ToChronoNanoseconds(limit))) return absl::OkStatus();
  return show(health_.fail(absl::DeadlineExceededError(
      absl::StrCat(health_.current_call(), ", which ", world_.control->describe(world_.control->rank()),
                   " started, held up its next call for ", absl::FormatDuration(limit),
                   ". Calls on one group run in issue order."))));
}

inline absl::Status Channel::record(const Batch& batch, absl::FunctionRef<absl::Status()> execute) {
  std::optional<NvtxRange> range;
  if (world_.marks_for_nsight) range.emplace(batch.records(), roster_);
  recorder_.begin(batch.records());
  absl::Status status = execute();
  recorder_.end(!status.ok());
  return status;
}

absl::Status Channel::execute_on_cpu(Batch& batch, absl::Duration timeout) {
  if (health_.failed()) return health_.status();
  return record(batch, [&] { return stage_and_run(batch, timeout); });
}

absl::Status Channel::execute_messages(absl::Span<const FlatOp> messages, absl::Duration timeout) {
  if (health_.failed()) return health_.status();
  executing_.store(true, std::memory_order_relaxed);
  absl::Status status = host_communicator_->run(messages, {timeout});
  executing_.store(false, std::memory_order_relaxed);
  return status;
}

absl::Status Channel::stage_and_run(Batch& batch, absl::Duration timeout) {
  executing_.store(true, std::memory_order_relaxed);
  const absl::Cleanup done = [this] {
    executing_.store(false, std::memory_order_relaxed);
    if (scratch_bytes_ <= kKeptScratchBytes) return;
    scratch_.reset();
    scratch_bytes_ = 0;
  };

  if (batch.scratch_bytes() > scratch_bytes_) {
    scratch_.reset();
    absl::StatusOr<std::shared_ptr<void>> scratch = world_.allocate_shared(batch.scratch_bytes());
    if (!scratch.ok()) {
      const std::string rank = world_.control->describe(world_.control->rank());
      return health_.fail(with_context(scratch.status(), absl::StrCat(health_.current_call(), ": ", rank)));
    }
    scratch_ = *std::move(scratch);
    scratch_bytes_ = batch.scratch_bytes();
  }
  batch.flatten(static_cast<std::byte*>(scratch_.get()));
  for (const BoxCopy& pack : batch.packs()) copy_on_cpu(pack);
  if (!batch.flat().empty()) MESHCOMM_RETURN_IF_ERROR(host_communicator_->run(batch.flat(), {timeout}));
  for (const BoxCopy& unpack : batch.unpacks()) copy_on_cpu(unpack);
  for (const FlatOp& op : batch.flat()) traffic_.add(op);
  return absl::OkStatus();
}

absl::Status Channel::queue_on_gpu(Batch& batch, const CallOptions& options, Work* started) {
  MESHCOMM_RETURN_IF_ERROR(await_started_work(options));
  MESHCOMM_RETURN_IF_ERROR(show(record(batch, [&] { return cuda_path_->queue(batch, options, started); })));
  for (const FlatOp& op : batch.flat()) traffic_.add(op);
  return absl::OkStatus();
}

Traffic Channel::traffic() {
  progress_.drain();
  return traffic_.total();
}

bool Channel::try_retire() { return progress_.idle() && (health_.failed() || retire()); }

void Channel::retire_after_started_work() {
  if (host_communicator_ && !progress_.idle())
    progress_.push([this] {
      host_communicator_->retire();
      return absl::OkStatus();
    });
}

void Channel::await_calls() {
  while (in_call_) absl::SleepFor(absl::Milliseconds(1));
  progress_.drain();
}

bool Channel::retire() {
  std::unique_lock lock(opening_);
  Communicator* const host = host_communicator_.get();
  CudaPath* const gpu = cuda_path_.get();
  lock.unlock();
  if (host != nullptr) host->retire();
  if (gpu != nullptr) gpu->retire();
  return (host == nullptr || host->is_settled()) && (gpu == nullptr || gpu->is_settled()) && !health_.failed();
}

void Channel::finish(absl::Duration timeout) {
  if (host_communicator_ && !health_.failed() && !host_communicator_->is_settled()) {
    health_.blame("close(), with a message that was sent and not yet received on " + roster_.describe());
    executing_ = true;
    host_communicator_->finish({timeout}).IgnoreError();  // A failure stays in health_.
    executing_ = false;
  }
  if (cuda_path_) cuda_path_->finish(timeout);
}

}  // namespace meshcomm::internal
