#include "meshcomm/collectives/post_office.h"

#include "absl/strings/str_cat.h"
#include "meshcomm/backends/tiered/tiered_communicator.h"
#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/control_messages.h"

namespace meshcomm::internal {

class PostOffice::Mailbox final : public tiered::Attachment {
 public:
  Mailbox(PostOffice& office, Channel& channel)
      : office_(office),
        channel_(channel),
        network_(channel.roster().rank(), channel.roster().size(), *this, office.interface_.get()) {
    const std::scoped_lock lock(office_.mutex_);
    office_.networks_[channel_.id()] = &network_;
  }

  ~Mailbox() override {
    network_.close();
    const std::scoped_lock lock(office_.mutex_);
    office_.networks_.erase(channel_.id());
  }

  tiered::Network& network() override { return network_; }

  void post(GroupRank peer, std::string letter) override {
    office_.post(channel_.roster().member(peer), channel_.id(), std::move(letter));
  }

  absl::Status report_unreachable(GroupRank peer, const absl::Status& reason) override {
    const ControlPlane& control = office_.control_;
    const auto describe = [&](GlobalRank rank) {
      return absl::StrCat(control.describe(rank), " (", control.members()[rank.value()].address, ")");
    };
    return channel_.health().fail(absl::Status(
        reason.code(),
        absl::StrCat(channel_.health().current_call(), ": ", describe(control.rank()), " cannot move data to or from ",
                     describe(channel_.roster().member(peer)), ": ", reason.message(),
                     "\nCheck the firewall, MESHCOMM_SOCKET_IFNAME and the limit on open files (ulimit -n).")));
  }

 private:
  PostOffice& office_;
  Channel& channel_;
  tiered::Network network_;
};

PostOffice::PostOffice(ControlPlane& control)
    : control_(control), interface_(gloo::make_interface(control.members()[control.rank().value()].address)) {}

PostOffice::~PostOffice() = default;

std::unique_ptr<tiered::Attachment> PostOffice::attach(Channel& channel) {
  return std::make_unique<Mailbox>(*this, channel);
}

void PostOffice::post(GlobalRank to, uint64_t channel, std::string letter) {
  control_.notify(to, ControlMessage{Subject::letter, channel, std::move(letter)}.encode());
}

void PostOffice::deliver(GlobalRank from, uint64_t channel, std::string_view letter) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = networks_.find(channel); found != networks_.end()) return found->second->deliver(letter);
  if (std::optional<std::string> reply = tiered::Network::reply_after_dropping(letter)) {
    post(from, channel, *std::move(reply));
  }
}

}  // namespace meshcomm::internal
