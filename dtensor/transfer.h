#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "meshcomm/collectives/process_group.h"
#include "meshcomm/dtensor/state_dict.h"

namespace meshcomm {
namespace internal {
class TransferState;
}

struct TransferOptions {
  bool cast = false;                    // Convert between floating-point dtypes; otherwise they must match.
  int64_t scratch_bytes = 256LL << 20;  // A rank's bound, however large the tensors are.
};

// Fills each entry of `to` from the entries of that name in the members' `from`, reducing a Partial on the way. Each
// member tells only which boxes it holds and wants, so the two sides need not know each other's meshes, and those may
// be of other worlds. Planned once and run many times.
//
// It keeps the tensors' storage, and each run moves the values that they have then. Copies share the plan, and one
// thread at a time may use them.
class Transfer {
 public:
  Transfer() = default;

  // create, run and start are collective over `group`. An error in create reaches every member, and leaves `to` as it
  // was. Otherwise the meta entries of `to` have storage from then on.
  static absl::StatusOr<Transfer> create(const ProcessGroup& group, const StateDict& from, StateDict& to,
                                         const TransferOptions& options = {});
  absl::Status run(const CallOptions& options = {}) const;
  // The tensors must be left alone until the Work ends.
  absl::StatusOr<Work> start(const CallOptions& options = {}) const;
  int64_t bytes_received() const;  // This rank's payload in one run.

 private:
  friend class internal::TransferState;
  std::shared_ptr<internal::TransferState> state_;
};

}  // namespace meshcomm
