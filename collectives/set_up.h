// Making worlds and groups: what their members tell each other before the first call.
#pragma once

#include <string>

#include "meshcomm/collectives/channel.h"

namespace meshcomm::internal {

// Fills in which ranks share a host, from the member table.
void survey_hosts(WorldContext& world);

// Makes this rank's arena and maps those of the others on its host, who make the same call. `everyone` is the world
// group, which takes the blame for a failure.
absl::Status share_arenas(Channel& everyone);

// Waits for all members, checks that they agree on their order and on `fingerprint`, and opens the channel.
absl::Status meet(Channel& channel, uint64_t fingerprint);

// The next message from `peer` under `topic`. An error has failed the group.
absl::StatusOr<ControlPlane::Message> receive_from(Channel& channel, GroupRank peer, const std::string& topic,
                                                   absl::Time began, absl::Duration timeout);

// How much longer a member waits for the one that collects from all, so that it hears who was really missing.
inline constexpr absl::Duration kCollectorGrace = absl::Seconds(3);

}  // namespace meshcomm::internal
