#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "meshcomm/collectives/flight_recorder.h"
#include "meshcomm/collectives/progress_thread.h"

namespace meshcomm::internal {

struct WorldContext;

// Writes the recorders of one rank's groups to its file under MESHCOMM_TRACE. It has a thread for that, so that a slow
// disk holds up no control link. Any thread may call any method.
class TraceWriter {
 public:
  explicit TraceWriter(const WorldContext& world);

  // Makes the directory. An error names the variable.
  absl::Status prepare() const;

  // Both must last until the group is removed. The calls of the last few that were removed are kept.
  void add_group(uint64_t id, const Roster& roster, const FlightRecorder& recorder);
  void remove_group(uint64_t id);

  void write_soon();  // Never waits.
  void flush() { thread_.drain(); }
  // Has every other rank write its file, since a launcher is about to kill them. Only the first call does anything.
  void alert_all_ranks();

 private:
  struct LiveGroup {
    const Roster* roster;
    const FlightRecorder* recorder;
  };
  struct GroupCopy {
    uint64_t id;
    Roster roster;
    std::vector<FlightRecorder::TimedRecord> records;
  };

  void write();

  const WorldContext& world_;
  const std::string directory_, world_name_;
  std::atomic<bool> has_alerted_ = false;

  std::mutex mutex_;  // Guards the three below.
  bool is_due_ = false;
  std::map<uint64_t, LiveGroup> live_;
  std::deque<GroupCopy> removed_;

  ProgressThread thread_;  // Last, so that its tasks end first.
};

}  // namespace meshcomm::internal
