#pragma once

#include <memory>

#include "meshcomm/collectives/channel.h"

namespace meshcomm::internal {

// Barriers and all-gathers of metadata over the control links, for a group that spans hosts. It takes no other
// operation. The first member collects the pieces, compares the fingerprints and sends everyone the whole.
std::unique_ptr<Communicator> make_link_communicator(Channel& channel);

}  // namespace meshcomm::internal
