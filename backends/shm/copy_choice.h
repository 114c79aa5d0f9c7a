#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "meshcomm/backends/shm/collective.h"
#include "meshcomm/backends/shm/copy_trial.h"
#include "meshcomm/backends/shm/endpoint.h"
#include "meshcomm/backends/shm/tuning.h"

namespace meshcomm::internal::shm {

// Whether a member hides its arena buffers from a collective, which is then copied twice as plain memory is.
//
// What one core reads from another's cache must be taken back line by line before it is written again. Within the
// cache, that can cost more than a second copy.
class CopyChoice {
 public:
  struct Choice {
    bool copies_twice = false;
    bool minds_distance = false;
    CopyTrial* trial = nullptr;  // If it wants the call's time, from when the members have met.
  };

  CopyChoice(const Endpoint& endpoint, int64_t tray_bytes) : endpoint_(endpoint), tray_bytes_(tray_bytes) {}

  Choice choose(const Collective& call, bool is_far) {
    if (endpoint_.is_crowded()) return {};
    const OpKind kind = call.op->kind;
    if (kind == OpKind::reduce_scatter) return for_pulls(call, is_far || call.largest < tray_bytes_);
    if (endpoint_.size() != 2) return {};  // Or a root would copy for many.
    if (kind == OpKind::scatter) return for_pulls(call, is_far);
    // In place, an all_reduce writes each line that it reads.
    if (!memory_traits.gains_from_dirtied_lines || kind == OpKind::all_reduce) return {};
    return kind == OpKind::reduce ? for_pulls(call, is_far) : for_pushes(call, is_far);
  }

 private:
  // The caller pays for a pull when it next writes its input, where no trial can time it.
  static Choice for_pulls(const Collective& call, bool is_slow_anyway) {
    if (call.streaming) return {};
    return {.copies_twice = is_slow_anyway || is_slow_to_take_back(call.largest), .minds_distance = true};
  }

  Choice for_pushes(const Collective& call, bool is_far) {
    if (call.streaming) return {};
    // A long piece has left a near reader's own cache. Timing it would only risk a wrong verdict.
    const bool is_long = !is_slow_to_take_back(call.largest / 2);
    // Calls on plain memory would use up a trial and tell it nothing. Both members must still mind the distance alike,
    // or they would sample it in different calls.
    const std::byte* const buffer = call.op->out != nullptr ? call.op->out : call.op->in;
    if (endpoint_.offset_of(buffer) == kUnmapped || (is_long && !is_far)) return {.minds_distance = is_long};
    const OpKind kind = call.op->kind;
    const auto doublings = std::bit_width(static_cast<uint64_t>(call.largest / (2 * kMappedFromBytes)));
    CopyTrial& trial = trials_[static_cast<int>(kind)][std::min<size_t>(doublings, kLengths - 1)];
    const CopyTrial::Turn turn = trial.take_turn();
    // Through the slots, a member that only writes is done before the data has arrived.
    const bool receives = !has_root(kind) || (endpoint_.rank() == call.root) != is_from_root(kind);
    return {.copies_twice = turn.copies_twice,
            .minds_distance = is_long,
            .trial = turn.is_timed && receives ? &trial : nullptr};
  }

  static constexpr size_t kLengths = 13;  // Each twice the last, up to any cache's size.

  const Endpoint& endpoint_;
  const int64_t tray_bytes_;
  std::array<std::array<CopyTrial, kLengths>, kOpKinds> trials_;
};

}  // namespace meshcomm::internal::shm
