#pragma once

#include <array>
#include <vector>

#include "meshcomm/backends/shm/collective.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/backends/shm/steps.h"

namespace meshcomm::internal::shm {

// The other collectives on any memory than those that are traded. Writers copy chunks into their slots while readers
// copy or reduce earlier chunks out.
class PipedCollectives {
 public:
  PipedCollectives(Endpoint& endpoint, Steps& steps, Mover& mover)
      : endpoint_(endpoint), steps_(steps), mover_(mover), inputs_(endpoint.size()) {}

  absl::Status run(const Collective& call);

 private:
  // How a call's pieces are cut. A slot holds one chunk for all its readers, or one for each of them.
  struct Cut {
    int64_t chunk, steps, slot_bytes;
  };
  static Cut cut(int64_t bytes, int chunks_in_slot, int chunks = kUsualChunks);

  template <class Write, class Read>
  absl::Status pipeline(const Collective& call, const Cut& cut, bool writes, bool reads, Write write, Read read);

  bool dirties_slots(const Collective& call) const;

  absl::Status broadcast(const Collective& call);
  absl::Status gather(const Collective& call);
  absl::Status scatter(const Collective& call);
  absl::Status reduce(const Collective& call);

  Endpoint& endpoint_;
  Steps& steps_;
  Mover& mover_;
  std::vector<const std::byte*> inputs_;
  std::array<int64_t, kSlots> lent_ = {};  // The bytes of each own slot that wait to be taken back.
};

}  // namespace meshcomm::internal::shm
