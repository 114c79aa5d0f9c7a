// The backend for CPU tensors in a group that spans hosts: shared memory inside each host, and Gloo between them.
#pragma once

#include <memory>
#include <optional>

#include "meshcomm/backends/shm/shm_communicator.h"
#include "meshcomm/backends/tiered/network.h"
#include "meshcomm/backends/tiered/tiered_collectives.h"
#include "meshcomm/backends/tiered/topology.h"

namespace meshcomm::internal::tiered {

// A member's end of the network, which takes letters for as long as it lives.
class Attachment : public Links {
 public:
  virtual Network& network() = 0;
};

struct Membership {
  Topology topology;
  GroupRank hub;  // A member that has a control link to every other.
  std::unique_ptr<Attachment> attachment;
  AllocateScratch allocate_scratch;
  // Among the members on this host, if it has several. Collectives send messages of their own, and need a second
  // segment so as not to meet a send that still waits for its recv.
  std::optional<shm::Membership> for_collectives = {}, for_sends = {};
};

// `monitor` outlives the result.
std::unique_ptr<Communicator> make_communicator(Membership membership, GroupMonitor& monitor);

}  // namespace meshcomm::internal::tiered
