#pragma once

#include <vector>

#include "meshcomm/backends/shm/collective.h"
#include "meshcomm/backends/shm/mover.h"
#include "meshcomm/backends/shm/steps.h"

namespace meshcomm::internal::shm {

// Collectives on any memory. Writers copy chunks into their slots while readers copy or reduce earlier chunks out.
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
  absl::Status pipeline(const Cut& cut, bool writes, bool reads, Write write, Read read);

  void write_for_each(const Collective& call, const Cut& cut, int64_t at, std::byte* slot) const;
  void reduce_step(const Cut& cut, bool one_for_each, uint64_t step, const std::byte* own,
                   absl::Span<const CopyTarget> targets, int64_t bytes);

  absl::Status broadcast(const Collective& call);
  absl::Status gather(const Collective& call);
  absl::Status scatter(const Collective& call);
  absl::Status reduce_scatter(const Collective& call);
  absl::Status reduce_in_one_phase(const Collective& call);
  absl::Status reduce_in_two_phases(const Collective& call);

  Endpoint& endpoint_;
  Steps& steps_;
  Mover& mover_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace meshcomm::internal::shm
