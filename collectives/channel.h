#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "meshcomm/collectives/batch.h"
#include "meshcomm/collectives/cuda_path.h"
#include "meshcomm/collectives/group_health.h"
#include "meshcomm/collectives/message_batch.h"
#include "meshcomm/collectives/progress_thread.h"
#include "meshcomm/collectives/refusal_ledger.h"
#include "meshcomm/collectives/traffic_meter.h"

namespace meshcomm::internal {

class WorldState;

// How a call came in.
struct CallSource {
  Origin origin = {};
  bool from_user = true;     // Its operations have not been planned to be independent.
  bool is_metadata = false;  // Small enough for the control links, where nothing else joins the members.
};

// One member's end of one group: the path that every operation goes down. Its world owns it.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  Channel(WorldState& owner, WorldContext& world, Roster roster, uint64_t id);
  ~Channel();

  WorldState& owner() const { return owner_; }
  WorldContext& world() const { return world_; }
  const Roster& roster() const { return roster_; }
  uint64_t id() const { return id_; }
  GroupHealth& health() { return health_; }
  RefusalLedger& refusals() { return refusals_; }
  const FlightRecorder& recorder() const { return recorder_; }
  bool spans_hosts() const { return spans_hosts_; }

  // Ends the set-up. A group of one has no communicator.
  void open(std::unique_ptr<Communicator> host_communicator);
  // Before that, in a world on GPUs. Collective over the group.
  absl::Status connect_gpus();
  CudaPath* cuda_path();  // Null until then.

  absl::Status run(const OpView& op, const CallOptions& options, const CallSource& source);
  // For a user's, such as check_plain_op() takes. See direct_call.h.
  inline absl::Status run_inlined(const OpView& op, const CallOptions& options);
  absl::Status run(absl::Span<const Op> ops, const CallOptions& options, const CallSource& source);
  absl::StatusOr<Work> start(absl::Span<const Op> ops, const CallOptions& options, const CallSource& source);
  absl::StatusOr<Work> start_task(std::function<absl::Status()> task);

  // Returns `status`, noting that the user now knows of the group's failure if that is what it is.
  absl::Status show(absl::Status status) {
    if (!status.ok()) [[unlikely]]
      note_shown(status);
    return status;
  }

  // Adds the calls that are under way, for a rank that waits for this one.
  void add_to(Activity& activity);
  bool is_executing() const { return executing_.load(std::memory_order_relaxed); }
  Traffic traffic();

  // For a group with no handles left: whether it is idle and has nothing more to learn. Never waits.
  bool try_retire();
  void retire_after_started_work();
  // The steps of closing, once the world is marked closed. All groups retire before any finishes, or two ranks could
  // each wait for the other to check what it sent.
  void await_calls();
  bool retire();  // Whether the group is sound, and has nothing more to learn. Never waits.
  void finish(absl::Duration timeout);

 private:
  class Turn;
  struct Started {
    std::vector<Op> ops;  // Keeps the tensors alive.
    Batch batch;
    absl::Span<const FlatOp> messages;  // In its place, those in messages_, which is not used again until they end.
    absl::Duration timeout;
  };

  // Whether the group is in such good order that one operation on gapless CPU tensors needs nothing but its checks.
  inline bool can_run_directly(const CallOptions& options);
  inline absl::Status run_directly(const OpView& op, const CheckedOp& checked, std::string_view label,
                                   const Origin& origin, const CallOptions& options);
  absl::Status run_one_in_turn(const OpView& op, const CallOptions& options, const CallSource& source);
  absl::Status run_in_turn(absl::Span<const OpView> ops, const CallOptions& options, const CallSource& source);
  absl::StatusOr<Work> start_batch(absl::Span<const Op> ops, const CallOptions& options, const CallSource& source);
  Work start_messages(absl::Span<const Op> ops, absl::Span<const FlatOp> flat, const CallOptions& options);
  std::unique_ptr<Started> keep(absl::Span<const Op> ops);
  Work queue_on_cpu(std::unique_ptr<Started> started, const CallOptions& options);
  // Checks and fingerprints a call, or refuses it.
  absl::Status admit(absl::Span<const OpView> ops, const CallOptions& options, const CallSource& source, Batch& batch);
  absl::Status check(absl::Span<const OpView> ops, const CallOptions& options, const CallSource& source,
                     Batch& batch) const;
  absl::Status refuse(absl::Span<const OpView> ops, const absl::Status& reason, Origin origin);
  absl::Status record(const Batch& batch, absl::FunctionRef<absl::Status()> execute);
  absl::Status execute_on_cpu(Batch& batch, absl::Duration timeout);
  absl::Status execute_started(std::unique_ptr<Started> started);
  absl::Status execute_messages(absl::Span<const FlatOp> messages, absl::Duration timeout);
  absl::Status stage_and_run(Batch& batch, absl::Duration timeout);
  absl::Status queue_on_gpu(Batch& batch, const CallOptions& options, Work* started);
  absl::Status await_started_work(const CallOptions& options);
  absl::Status refuse_as_busy(bool has_collective);
  [[gnu::cold]] void note_shown(const absl::Status& failure);
  void end_waits();

  WorldState& owner_;
  WorldContext& world_;
  const Roster roster_;
  const uint64_t id_;
  const bool spans_hosts_;
  FlightRecorder recorder_{world_.trace != nullptr};
  GroupHealth health_;
  RefusalLedger refusals_{id_};

  std::mutex opening_;  // Orders open() and end_waits().
  std::unique_ptr<Communicator> host_communicator_;
  bool takes_direct_calls_ = false;

  // For the thread whose turn it is.
  std::atomic<bool> in_call_ = false;
  std::atomic<int> unnoted_refusals_ = 0;  // Collectives of threads that got no turn. The next call chains them.
  Chains chains_;
  CheckedOp direct_;
  FlatOp direct_flat_;  // Kept, since clearing one for each call takes as long as filling it.
  std::vector<OpView> views_;
  Batch batch_;
  MessageBatch messages_;

  // For the thread that executes: the caller's when the progress thread is idle.
  std::atomic<bool> executing_ = true;
  std::shared_ptr<void> scratch_;
  int64_t scratch_bytes_ = 0;
  std::unique_ptr<Started> spare_started_;  // Saves the next start() allocating its vectors.
  TrafficMeter traffic_{roster_.rank(), roster_.size()};

  std::unique_ptr<CudaPath> cuda_path_;      // Set under opening_. The watchdog uses the fields above until it goes.
  ProgressThread progress_{health_.seen()};  // Last, so that its tasks end first.
};

}  // namespace meshcomm::internal
