#include "meshcomm/backends/tiered/tiered_communicator.h"

#include "meshcomm/core/status_macros.h"

namespace meshcomm::internal::tiered {
namespace {

class TieredCommunicator final : public Communicator {
 public:
  TieredCommunicator(Membership membership, GroupMonitor& monitor)
      : topology_(std::move(membership.topology)),
        attachment_(std::move(membership.attachment)),
        network_(attachment_->network()),
        waiter_(GroupRank(topology_.rank()), topology_.size(), membership.hub, network_, *attachment_, monitor),
        collective_rounds_(topology_, Lane::collectives,
                           join_locally(std::move(membership.for_collectives), Lane::collectives, monitor), network_,
                           waiter_),
        send_rounds_(topology_, Lane::sends, join_locally(std::move(membership.for_sends), Lane::sends, monitor),
                     network_, waiter_),
        collectives_(topology_, collective_rounds_, monitor, std::move(membership.allocate_scratch)) {
    network_.finish_collective();
  }

  absl::Status run(absl::Span<const FlatOp> batch, const CallContext& call) override {
    waiter_.begin_call(call);
    absl::Status status = run_batch(batch);
    if (!status.ok()) {
      abort();
      network_.close();
    }
    return status;
  }

  void abort() override {
    for (const Local& local : locals_) local.communicator->abort();
    network_.wake();
  }

  void retire() override {
    for (const Local& local : locals_) local.communicator->retire();
    network_.retire(waiter_.watched());
  }

  bool is_settled() override {
    for (const Local& local : locals_) {
      if (!local.communicator->is_settled()) return false;
    }
    return network_.awaited().empty();
  }

  absl::Status finish(const CallContext& call) override {
    waiter_.begin_call(call);
    for (const Local& local : locals_) MESHCOMM_RETURN_IF_ERROR(local.communicator->finish({waiter_.time_left()}));
    return waiter_.await_round();
  }

 private:
  struct Local {
    std::unique_ptr<LocalMonitor> monitor;
    std::unique_ptr<Communicator> communicator;
  };

  Communicator* join_locally(std::optional<shm::Membership> membership, Lane lane, GroupMonitor& monitor) {
    if (!membership) return nullptr;
    const absl::Span<const int> members = topology_.local_members();
    Local& local = locals_.emplace_back();
    local.monitor =
        std::make_unique<LocalMonitor>(std::vector<GroupRank>(members.begin(), members.end()), lane, waiter_, monitor);
    local.communicator = shm::make_communicator(*std::move(membership), *local.monitor);
    return local.communicator.get();
  }

  absl::Status run_batch(absl::Span<const FlatOp> batch) {
    for (const FlatOp& op : batch) {
      if (!is_point_to_point(op.kind)) {
        network_.enter_collective(op.fingerprint);
        MESHCOMM_RETURN_IF_ERROR(collectives_.run(op));
        network_.finish_collective();
        continue;
      }
      const int64_t bytes = op.bytes();
      send_rounds_.stamp(op.fingerprint, true);
      op.kind == OpKind::send ? send_rounds_.send(op.peer.value(), op.in, bytes)
                              : send_rounds_.recv(op.peer.value(), op.out, bytes);
    }
    return send_rounds_.run();
  }

  const Topology topology_;
  const std::unique_ptr<Attachment> attachment_;
  Network& network_;
  Waiter waiter_;
  std::vector<Local> locals_;
  Rounds collective_rounds_, send_rounds_;
  TieredCollectives collectives_;
};

}  // namespace

std::unique_ptr<Communicator> make_communicator(Membership membership, GroupMonitor& monitor) {
  return std::make_unique<TieredCommunicator>(std::move(membership), monitor);
}

}  // namespace meshcomm::internal::tiered
