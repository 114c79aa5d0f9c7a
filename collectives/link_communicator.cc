#include "meshcomm/collectives/link_communicator.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/collectives/set_up.h"

namespace meshcomm::internal {
namespace {

class LinkCommunicator final : public Communicator {
 public:
  explicit LinkCommunicator(Channel& channel) : channel_(channel), topic_(absl::StrCat("gather ", channel.id())) {}

  absl::Status run(absl::Span<const FlatOp> batch, const CallContext& call) override {
    for (const FlatOp& op : batch) {
      const std::string fingerprint = absl::StrCat(op.fingerprint, " ");
      const std::string own(reinterpret_cast<const char*>(op.in),
                            reinterpret_cast<const char*>(op.in) + op.count * size_of(op.dtype));
      MESHCOMM_ASSIGN_OR_RETURN(const std::string whole, channel_.roster().rank() == kFirst
                                                             ? collect(fingerprint, own, call.timeout)
                                                             : contribute(fingerprint + own, call.timeout));
      whole.copy(reinterpret_cast<char*>(op.out), whole.size());
    }
    return absl::OkStatus();
  }

  // The group's health ends the waits here, and every call has been checked by the time it returns.
  void abort() override {}
  void retire() override {}
  bool is_settled() override { return true; }
  absl::Status finish(const CallContext&) override { return absl::OkStatus(); }

 private:
  static constexpr GroupRank kFirst{0};

  absl::StatusOr<std::string> collect(const std::string& fingerprint, std::string whole, absl::Duration timeout) {
    const Roster& roster = channel_.roster();
    const absl::Time began = absl::Now();
    for (int member = 1; member < roster.size(); ++member) {
      MESHCOMM_ASSIGN_OR_RETURN(const auto piece, receive_from(channel_, GroupRank(member), topic_, began, timeout));
      if (!absl::StartsWith(piece.payload, fingerprint)) {
        return channel_.health().report_disagreement(GroupRank(member), Chain::collectives);
      }
      whole.append(piece.payload, fingerprint.size());
    }
    for (const GlobalRank member : roster.members().subspan(1)) channel_.world().control->send(member, topic_, {whole});
    return whole;
  }

  absl::StatusOr<std::string> contribute(std::string piece, absl::Duration timeout) {
    channel_.world().control->send(channel_.roster().member(kFirst), topic_, {std::move(piece)});
    MESHCOMM_ASSIGN_OR_RETURN(auto whole,
                              receive_from(channel_, kFirst, topic_, absl::Now() + kCollectorGrace, timeout));
    return std::move(whole.payload);
  }

  Channel& channel_;
  const std::string topic_;
};

}  // namespace

std::unique_ptr<Communicator> make_link_communicator(Channel& channel) {
  return std::make_unique<LinkCommunicator>(channel);
}

}  // namespace meshcomm::internal
