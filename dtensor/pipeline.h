#pragma once

#include <memory>
#include <vector>

#include "meshcomm/dtensor/bundles.h"
#include "meshcomm/dtensor/program.h"
#include "meshcomm/dtensor/rounds.h"

namespace meshcomm::internal {

// One member's rounds of a Transfer, bound to its memory. It holds no group or world, so any thread may drop it.
struct Pipeline {
  struct Round {
    Program pack;
    std::vector<Op> batch;
    Program unpack;
  };

  // `asked` is what the other members have requested of this one.
  static absl::StatusOr<Pipeline> build(const ProcessGroup& group, Device device, const Inventory& inventory,
                                        const Shopping& shopping, const Schedule& schedule, const Requests& asked,
                                        const std::vector<Bundle>& bundles);
  // What `bundle` needs if it runs in one step.
  static int64_t scratch_for(const Bundle& bundle, Device device, const Inventory& inventory);

  Device device;
  std::vector<Round> rounds = {};        // At least one.
  std::vector<Tensor> tensors = {};      // The two halves of the scratch come first.
  std::vector<std::byte*> buffers = {};  // Their data, for the programs.
  int64_t bytes_received = 0;
};

}  // namespace meshcomm::internal
