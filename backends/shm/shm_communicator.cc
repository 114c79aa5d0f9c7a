#include "meshcomm/backends/shm/shm_communicator.h"

#include <chrono>

#include "absl/strings/str_cat.h"
#include "meshcomm/backends/shm/copy_choice.h"
#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/inline_collectives.h"
#include "meshcomm/backends/shm/mapped_collectives.h"
#include "meshcomm/backends/shm/pair_collectives.h"
#include "meshcomm/backends/shm/piped_collectives.h"
#include "meshcomm/backends/shm/point_to_point.h"
#include "meshcomm/backends/shm/traded_collectives.h"
#include "meshcomm/backends/shm/tuning.h"
#include "meshcomm/core/memory_traits.h"

namespace meshcomm::internal::shm {
namespace {

class ShmCommunicator final : public Communicator {
 public:
  ShmCommunicator(Membership membership, GroupMonitor& monitor) : endpoint_(std::move(membership), monitor) {}

  absl::Status run(absl::Span<const FlatOp> batch, const CallContext& call) override {
    endpoint_.begin_call(call);
    return batch.size() == 1 ? run_op(batch[0]) : run_batch(batch);
  }

  [[gnu::flatten, gnu::hot]] bool try_run(absl::Span<const FlatOp> batch) override {
    return point_to_point_.try_run(batch);
  }

  void abort() override { endpoint_.close(PortState::failed); }
  void retire() override { endpoint_.close(PortState::retired); }
  bool is_settled() override { return all_arrived() && !endpoint_.find_disagreement(); }

  absl::Status finish(const CallContext& call) override {
    endpoint_.begin_call(call);
    const auto list_awaited = [&](std::vector<GroupRank>& awaited) {
      for (int member = 0; member < endpoint_.size(); ++member) {
        if (!has_arrived(member)) awaited.emplace_back(member);
      }
    };
    MESHCOMM_RETURN_IF_ERROR(endpoint_.await_any(list_awaited, [&] { return all_arrived(); }));
    const std::optional<int> peer = endpoint_.find_disagreement();
    return peer ? endpoint_.monitor().report_disagreement(GroupRank(*peer), Chain::collectives) : absl::OkStatus();
  }

  Cost cost() const {
    return {steps_.taken(),         mover_.bytes_read(),      mover_.bytes_streamed(), steps_.bytes_prefetched(),
            mover_.bytes_dirtied(), mover_.bytes_read_cold(), mover_.bytes_demoted()};
  }

 private:
  using Runner = absl::Status (*)(ShmCommunicator&, const FlatOp&);

  // A small call's time goes in instructions, so there is a function for each kind, and one jump to reach it.
  template <auto kShortPath, size_t... kKinds>
  static const Runner* runners(std::index_sequence<kKinds...>) {
    static constexpr Runner kRunners[] = {run_kind<kShortPath, static_cast<OpKind>(kKinds)>...};
    return kRunners;
  }

  absl::Status run_op(const FlatOp& op) { return runners_[static_cast<int>(op.kind)](*this, op); }

  template <auto kShortPath, OpKind kKind>
  [[gnu::flatten, gnu::hot]] static absl::Status run_kind(ShmCommunicator& self, const FlatOp& op) {
    absl::Status status = self.take_path<kKind>(self.*kShortPath, op);
    if (!status.ok()) [[unlikely]]
      self.give_up({&op, 1});
    return status;
  }

  // Picks the path from what all members know.
  template <OpKind kKind, class ShortPath>
  absl::Status take_path(ShortPath& short_path, const FlatOp& op) {
    if constexpr (is_point_to_point(kKind)) {
      return point_to_point_.run_alone<kKind>(op);
    } else {
      steps_.begin_call(op.fingerprint);
      const int64_t bytes = op.bytes();
      if constexpr (kKind == OpKind::barrier) {
        return steps_.barrier();
      } else {
        return short_path.can_run(op, bytes) ? short_path.template run<kKind>(op, bytes) : run_larger(op, bytes);
      }
    }
  }

  [[gnu::cold, gnu::noinline]] void give_up(absl::Span<const FlatOp> batch) {
    abort();
    for (const FlatOp& op : batch) endpoint_.own_arena().quarantine(op.out);
  }

  [[gnu::noinline]] absl::Status run_batch(absl::Span<const FlatOp> batch) {
    absl::Status status;
    bool has_point_to_point = false;
    for (const FlatOp& op : batch) {
      has_point_to_point |= is_point_to_point(op.kind);
      if (status.ok() && !is_point_to_point(op.kind)) status = run_op(op);
    }
    if (status.ok() && has_point_to_point) status = point_to_point_.run(batch);
    if (!status.ok()) give_up(batch);
    return status;
  }

  [[gnu::noinline]] absl::Status run_larger(const FlatOp& op, int64_t bytes) {
    call_.op = &op;
    call_.root = op.peer.value();
    call_.own_bytes = bytes;
    call_.in.assign(op, op.in_counts);
    call_.out.assign(op, op.out_counts);
    call_.largest = std::max(call_.in.largest(), call_.out.largest());
    call_.streaming = call_.far = call_.caches_own_piece = false;
    if (is_reduction(op.kind)) mover_.prepare_to_reduce(op);

    const bool counts_are_private = op.kind == OpKind::all_to_all && !op.in_counts.empty();
    if (counts_are_private) MESHCOMM_RETURN_IF_ERROR(mapped_.show_buffers_and_counts(call_));
    if (call_.largest < kMappedFromBytes) return run_short();

    call_.streaming = outgrows_cache(footprint(op.kind));
    call_.caches_own_piece = op.kind == OpKind::all_gather && memory_traits.gains_from_cached_own_pieces &&
                             !outgrows_cache(footprint(op.kind) / 2);
    const auto choice = counts_are_private ? CopyChoice::Choice() : copy_choice_.choose(call_, distance_.is_far());
    const bool measures = !counts_are_private && (wants_distance_ || Distance::is_cheap_beside(call_.largest));
    if (measures) distance_.lay_trail(endpoint_.own_port().trail);
    // Without a root, every member waits for all the others later in the call.
    const bool must_meet = measures || has_root(op.kind) || choice.trial != nullptr;
    if (!counts_are_private) MESHCOMM_RETURN_IF_ERROR(mapped_.show_buffers(call_, choice.copies_twice, must_meet));
    const bool is_mapped = mapped_.can_run(call_);
    const bool prefetches_if_far =
        is_mapped && endpoint_.size() == 2 && is_reduction(op.kind) && prefetches_if_cold(call_.largest);
    const bool minds_distance = choice.minds_distance || !is_mapped || prefetches_if_far;
    if (measures && (minds_distance || wants_distance_)) distance_.measure(port_across().trail);
    if (measures) wants_distance_ = false;
    if (minds_distance && Distance::is_due(++calls_minding_distance_, 0)) wants_distance_ = true;
    call_.far = distance_.is_far();
    mover_.expect_cold_inputs(call_.streaming || (prefetches_if_far && call_.far));
    if (choice.trial != nullptr) return run_timed(*choice.trial, is_mapped);
    return is_mapped ? mapped_.run(call_) : run_unmapped();
  }

  [[gnu::noinline]] absl::Status run_timed(CopyTrial& trial, bool is_mapped) {
    const auto began = std::chrono::steady_clock::now();
    absl::Status status = is_mapped ? mapped_.run(call_) : run_unmapped();
    const std::chrono::duration<float> taken = std::chrono::steady_clock::now() - began;
    trial.note_time(!is_mapped, taken.count() / static_cast<float>(call_.largest));
    return status;
  }

  absl::Status run_short() {
    if (traded_.can_run(call_)) return traded_.run(call_);
    call_.far = short_calls_distance_.note_call(call_.largest);
    return piped_.run(call_);
  }

  const Port& port_across() const { return endpoint_.port(endpoint_.after(endpoint_.size() / 2)); }

  absl::Status run_unmapped() { return traded_.can_run(call_) ? traded_.run(call_) : piped_.run(call_); }

  // About how much memory the call goes through, over all members.
  int64_t footprint(OpKind kind) const {
    const int64_t members = endpoint_.size();
    if (kind == OpKind::all_to_all) return call_.largest * members * 2 * members;
    if (kind == OpKind::all_gather) return call_.largest * members * (members + 1);
    return call_.largest * members * (kind == OpKind::broadcast ? 1 : kind == OpKind::reduce_scatter ? 3 : 2);
  }

  // Whether `member` has come to every call in which this one sent something.
  bool has_arrived(int member) {
    return endpoint_.port(member).calls.load(std::memory_order_acquire) >= steps_.last_call_sent() &&
           point_to_point_.all_received_by(member);
  }

  bool all_arrived() {
    for (int member = 0; member < endpoint_.size(); ++member) {
      if (!has_arrived(member)) return false;
    }
    return true;
  }

  Endpoint endpoint_;
  Steps steps_{endpoint_};
  Mover mover_{endpoint_.size(), endpoint_.is_crowded()};
  Trays trays_{endpoint_};
  CopyChoice copy_choice_{endpoint_, trays_.bytes()};
  Distance distance_;
  ShortCallDistance short_calls_distance_{endpoint_.own_port(), port_across()};
  InlineCollectives inline_{endpoint_, steps_, mover_};
  PairCollectives pair_{endpoint_, steps_, mover_, trays_, short_calls_distance_};
  PipedCollectives piped_{endpoint_, steps_, mover_};
  TradedCollectives traded_{endpoint_, steps_, mover_, trays_};
  MappedCollectives mapped_{endpoint_, steps_, mover_};
  PointToPoint point_to_point_{endpoint_, mover_};
  const Runner* const runners_ = endpoint_.size() == 2
                                     ? runners<&ShmCommunicator::pair_>(std::make_index_sequence<kOpKinds>())
                                     : runners<&ShmCommunicator::inline_>(std::make_index_sequence<kOpKinds>());
  Collective call_;
  uint64_t calls_minding_distance_ = 0;
  bool wants_distance_ = true;  // Set a call ahead: a trail is laid before the members know whether a call is mapped.
};

}  // namespace

absl::StatusOr<FileDescriptor> create_segment(int members) {
  if (members > kMaxMembers) {
    return absl::ResourceExhaustedError(
        absl::StrCat(members, " ranks on one host are past the limit of ", kMaxMembers, "."));
  }
  return SharedMemory::create("meshcomm group", segment_bytes(members));
}

std::unique_ptr<Communicator> make_communicator(Membership membership, GroupMonitor& monitor) {
  return std::make_unique<ShmCommunicator>(std::move(membership), monitor);
}

Cost cost_so_far(const Communicator& communicator) { return static_cast<const ShmCommunicator&>(communicator).cost(); }

}  // namespace meshcomm::internal::shm
