// Who waits for whom. A rank that has waited long asks those that it waits for what they are doing, then those that
// they wait for, and so on, until it comes to ranks that wait for nobody, that do not answer, or that it has asked.
//
// A rank may also wait for one that is in the same operation, and is itself held up or only slow. Tickets tell that
// apart: all the parties to one operation work out the same. A deadlock is a cycle with at least one wait for a rank
// that does not hold the ticket.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "meshcomm/rendezvous/control_plane.h"

namespace meshcomm::internal {

// What one rank is doing in one world.
struct Activity {
  struct Need {
    GlobalRank rank;
    uint64_t ticket;
    std::string call;  // In which it is waited for.
  };

  std::vector<std::string> calls = {};
  std::vector<uint64_t> tickets = {};  // Of every operation that is under way.
  std::vector<Need> needs = {};
  std::string failure = {};  // Its first, if it has had one.

  std::string encode() const;
  static Activity decode(const std::string& bytes, int world_size);
};

struct WaitReport {
  // To follow "waited 30s for": a line for each rank, and then any cycle. Each starts with a line break.
  std::string lines;
  bool is_deadlock = false;
};

// `own` is the one wait to explain, which is also for `unlisted` more ranks. A peer has `patience` to answer.
WaitReport explain_wait(ControlPlane& control, const Activity& own, size_t unlisted, absl::Duration patience);

}  // namespace meshcomm::internal
