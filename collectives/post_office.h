#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "meshcomm/rendezvous/control_plane.h"

namespace meshcomm::internal {

class Channel;
namespace gloo {
class Interface;
}
namespace tiered {
class Attachment;
class Network;
}  // namespace tiered

// Carries the letters of a world's groups that span hosts, as notices on its control links. Any thread may use it.
class PostOffice {
 public:
  explicit PostOffice(ControlPlane& control);
  ~PostOffice();

  // A peer may write as soon as its set-up has ended, so this comes before the members meet.
  std::unique_ptr<tiered::Attachment> attach(Channel& channel);

  void deliver(GlobalRank from, uint64_t channel, std::string_view letter);

 private:
  class Mailbox;

  void post(GlobalRank to, uint64_t channel, std::string letter);

  ControlPlane& control_;
  const std::unique_ptr<gloo::Interface> interface_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, tiered::Network*> networks_;  // Guarded by mutex_, which is held while one is called.
};

}  // namespace meshcomm::internal
