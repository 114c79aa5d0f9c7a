#pragma once

#include <algorithm>
#include <vector>

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/backends/shm/tuning.h"
#include "meshcomm/core/bulk_copy.h"
#include "meshcomm/core/few_bytes.h"
#include "meshcomm/core/prefetch.h"
#include "meshcomm/core/reduction.h"
#include "meshcomm/core/strands.h"

namespace meshcomm::internal::shm {

// Every byte of a collective goes through here, so that tests can hold each algorithm to its stated cost.
class Mover {
 public:
  Mover(int members, bool is_crowded)
      : demotes_(memory_traits.gains_from_demoted_payloads && !is_crowded), inputs_(members), outputs_(members) {}

  // Before a long call, whether its inputs are likely to be cold. See kColdLeadBytes.
  void expect_cold_inputs(bool are_cold) {
    job_.prefetches_cold_inputs = are_cold && memory_traits.gains_from_cold_prefetches;
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes, bool streaming = false) {
    if (to != from) count_copy(bytes, streaming);
    copy_bytes(to, from, bytes, streaming);
  }

  // See with_few_bytes().
  static_assert(kBesideStampBytes <= kFewBytes);
  template <class Use>
  void with_few(const std::byte* from, int64_t bytes, Use use) {
    bytes_read_ += bytes;
    with_few_bytes(from, bytes, use);
  }
  void copy_few(std::byte* to, const std::byte* from, int64_t bytes) {
    if (to != from) with_few(from, bytes, [to](auto write) { write(to); });
  }

  // A copy that may be long, and whose lines are seldom in this core's own cache.
  void relay(SpacedBytes<std::byte> to, SpacedBytes<const std::byte> from, int64_t bytes, bool streaming) {
    if (to.spacing.has_gaps() || from.spacing.has_gaps()) {
      count_copy(bytes, streaming);
      return copy_spaced(to, from, bytes, streaming);
    }
    std::byte* const target = to.start + to.at;
    const std::byte* const source = from.start + from.at;
    if (streaming || !beats_memcpy(bytes) || target == source) return copy(target, source, bytes, streaming);
    bytes_read_ += bytes;
    copy_in_strands(target, source, bytes);
  }

  // From the call's input into a slot or a tray.
  void fill(std::byte* slot, SpacedBytes<const std::byte> from, int64_t bytes, bool streaming) {
    if (streaming || from.spacing.has_gaps() || !prefetches_input(bytes)) return relay({slot}, from, bytes, streaming);
    bytes_read_ += bytes;
    bytes_read_cold_ += bytes;
    copy_cold(slot, from.start + from.at, bytes);
  }

  // Out of a peer's slot or enclosure, which is spoilt if it `dirties`.
  void empty(SpacedBytes<std::byte> to, std::byte* slot, int64_t bytes, bool streaming, bool dirties) {
    if (dirties && !to.spacing.has_gaps()) {
      count_copy(bytes, streaming);
      bytes_dirtied_ += bytes;
      return empty_and_dirty(to.start + to.at, slot, bytes, streaming);
    }
    relay(to, {slot}, bytes, streaming);
    if (dirties) dirty(slot, bytes);
  }
  void dirty(std::byte* slot, int64_t bytes) {
    bytes_dirtied_ += bytes;
    dirty_lines(slot, bytes);
  }

  // After a short payload is published to its only reader.
  void hand_over(const std::byte* payload, int64_t bytes, bool is_traded = false) {
    const int64_t longest = is_traded ? kDemotedTrayUpToBytes : kDemotedUpToBytes;
    if (!demotes_ || bytes > longest) return;
    bytes_demoted_ += bytes;
    demote_lines(payload, bytes);
  }

  void copy_to_each(absl::Span<const CopyTarget> targets, const std::byte* from, int64_t bytes) {
    for (const CopyTarget target : targets) count_copy(target.data == from ? 0 : bytes, target.streaming);
    internal::copy_to_each(targets, from, bytes);
  }

  void empty_and_refill(const Refill& refill, int64_t bytes, bool streaming) {
    count_copy(bytes, streaming);
    count_copy(bytes, false);
    if (refill.kept != nullptr) count_copy(bytes, streaming && !refill.caches_kept);
    internal::empty_and_refill(refill, bytes, streaming);
  }

  // Before an operation's reductions, while there is time.
  void prepare_to_reduce(const FlatOp& op) {
    if (kernel_ != nullptr && op.dtype == job_.dtype && op.reduce == job_.op) return;
    job_.dtype = op.dtype;
    job_.op = op.reduce;
    kernel_ = reduce_kernel(op.dtype, op.reduce);
  }

  void reduce_few(absl::Span<const std::byte* const> inputs, absl::Span<std::byte* const> outputs, int64_t count) {
    bytes_read_ += count * size_of(job_.dtype) * std::ssize(inputs);
    job_.inputs = inputs;
    job_.outputs = outputs;
    job_.count = count;
    kernel_(job_);
  }

  void reduce(absl::Span<const std::byte* const> inputs, absl::Span<const CopyTarget> targets, int64_t bytes);

  int64_t bytes_read() const { return bytes_read_; }
  int64_t bytes_streamed() const { return bytes_streamed_; }
  int64_t bytes_dirtied() const { return bytes_dirtied_; }
  int64_t bytes_read_cold() const { return bytes_read_cold_; }
  int64_t bytes_demoted() const { return bytes_demoted_; }

 private:
  void count_copy(int64_t bytes, bool streaming) {
    bytes_read_ += bytes;
    if (streaming) bytes_streamed_ += bytes;
  }

  bool prefetches_input(int64_t bytes) const { return job_.prefetches_cold_inputs && bytes >= kPrefetchedBelowBytes; }

  static bool beats_memcpy(int64_t bytes) {
    // There the loop wins by its prefetches, not by its strands.
    if (memory_traits.gains_from_prefetched_turns) return prefetches_turns(bytes);
    return goes_in_strands(bytes) ||
           (memory_traits.gains_from_short_loops && bytes > kLoopedPastBytes && bytes < kLoopedBelowBytes);
  }

  // Returns how many of the bytes it did, which may be none.
  int64_t stream_sum(std::byte* to, const std::byte* first, const std::byte* second, int64_t bytes);

  const bool demotes_;  // A crowded reader may come to run on this very core.
  int64_t bytes_read_ = 0, bytes_streamed_ = 0, bytes_dirtied_ = 0, bytes_read_cold_ = 0, bytes_demoted_ = 0;
  ReduceKernel* kernel_ = nullptr;
  Reduction job_;
  std::vector<const std::byte*> inputs_;
  std::vector<std::byte*> outputs_;
};

}  // namespace meshcomm::internal::shm
