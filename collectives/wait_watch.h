#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>

#include "meshcomm/collectives/flight_recorder.h"
#include "meshcomm/collectives/wait_graph.h"
#include "meshcomm/collectives/world_context.h"

namespace meshcomm::internal {

// Keeps track of what one member of a group is waiting for, on its host or on its GPU, so that a message can name the
// right operation of a batch and other ranks can follow the wait. It logs the one warning about a long wait. Any thread
// may call any method.
class WaitWatch {
 public:
  WaitWatch(WorldContext& world, const Roster& roster, uint64_t channel, const FlightRecorder& recorder);

  // A wait in `launch`, which is for a GPU, or else in the group's latest call. It allocates only once it is long.
  void note(const Wait& wait, std::vector<CallRecord> launch = {});

  // The operation that is held up, by `peer` if that is given, with its group.
  std::string call(std::optional<GroupRank> peer = {}) const;
  // Adds the tickets and needs of a call that is under way.
  void add_to(Activity& activity, bool is_on_gpu) const;
  // "`call`: this rank waited so long for", and what the ranks that it needs are doing.
  WaitReport explain(const std::string& call, absl::Span<const GroupRank> awaited, absl::Duration waited,
                     absl::Duration patience) const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Noted {
    std::vector<GroupRank> awaited;
    std::vector<uint64_t> held_up;
    std::vector<CallRecord> operations;
    uint64_t call = 0;  // A launch's first fingerprint, or the recorder's count.
    Clock::time_point when;
  };

  Noted current() const;  // With its operations, and with no wait if that has ended.
  static const CallRecord* operation_for(const Noted& noted, std::optional<GroupRank> peer);
  std::string describe(const CallRecord* operation) const;
  uint64_t ticket_of(const CallRecord* operation) const;
  void add_needs(const Noted& noted, Activity& activity) const;
  void knock(absl::Span<const GroupRank> awaited) const;
  void warn(const Wait& wait) const;

  WorldContext& world_;
  const Roster& roster_;
  const uint64_t channel_;
  const FlightRecorder& recorder_;

  mutable std::mutex mutex_;  // Guards the fields below. Never held while asking.
  Noted noted_;
  Clock::time_point last_knock_;
  std::optional<uint64_t> warned_on_host_, warned_on_gpu_;

  mutable std::atomic<int> explaining_ = 0;  // Waiters that are asking around, and so cannot note their waits.
};

}  // namespace meshcomm::internal
