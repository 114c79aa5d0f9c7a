#pragma once

#include <vector>

#include "meshcomm/backends/shm/collective.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/backends/shm/steps.h"
#include "meshcomm/backends/shm/trays.h"

namespace meshcomm::internal::shm {

// Collectives on any memory in which every two members have something for each other. Their chunks go on trays.
class TradedCollectives {
 public:
  TradedCollectives(Endpoint& endpoint, Steps& steps, Mover& mover, Trays& trays)
      : endpoint_(endpoint), steps_(steps), mover_(mover), trays_(trays), inputs_(endpoint.size()) {
    targets_.reserve(endpoint.size());
  }

  bool can_run(const Collective& call) const;
  absl::Status run(const Collective& call);

 private:
  template <class Fill, class Take>
  absl::Status trade(int64_t bytes, Fill fill, Take take);

  // From one chunk to the next that trade() puts on the same tray.
  int64_t turn_bytes() const { return 2 * trays_.bytes(); }
  bool refills(const Collective& call, int peer, int64_t at) const;
  void deal(const Collective& call, int64_t at, int tray);
  void gather_inputs(const std::byte* own, int tray);

  absl::Status all_to_all(const Collective& call);
  absl::Status reduce_scatter(const Collective& call);
  absl::Status all_gather_in_pair(const Collective& call);
  absl::Status all_reduce_in_pair(const Collective& call);
  absl::Status reduce_in_two_phases(const Collective& call);

  Endpoint& endpoint_;
  Steps& steps_;
  Mover& mover_;
  Trays& trays_;
  std::vector<const std::byte*> inputs_;
  std::vector<CopyTarget> targets_;
};

}  // namespace meshcomm::internal::shm
