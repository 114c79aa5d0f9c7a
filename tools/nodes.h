// The launchers of one job. They form a world of their own at the master address, before their ranks do, and node 0
// is its hub:
//
//   node:    offer     how many ranks it starts, and how often it would restart them
//   node 0:  seating   the node's first rank, the world's size, the run id and a token
//
// and then, for each attempt:
//
//   node:    alarm     one of its ranks has failed; node 0 passes the first alarm on to all
//   node:    result    nothing of its ranks is left
//   node 0:  verdict   all results together, from which every node decides alike whether to restart
//
// A launcher that goes away before a verdict ends the job. A job on one node takes the same steps, with no socket.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "meshcomm/rendezvous/control_plane.h"
#include "meshcomm/tools/job.h"

namespace meshcomm::internal {

// For use by one thread.
class Nodes {
 public:
  struct Seating {
    int first_rank = 0;
    int world_size = 0;
    std::string run_id;
    std::string token;  // Random.
  };
  // What this node has heard of the present attempt.
  struct News {
    bool alarm = false;
    std::optional<JobResult> verdict;
    std::string loss;  // A sentence about the launcher that went away, if one did.
  };

  // Waits for all the launchers, for as long as MESHCOMM_TIMEOUT says.
  static absl::StatusOr<std::unique_ptr<Nodes>> meet(const JobSpec& spec);
  Nodes(std::unique_ptr<ControlPlane> plane, FileDescriptor doorbell);

  const Seating& seating() const { return seating_; }
  const std::string& host_name() const { return plane_->members()[plane_->rank().value()].host_name; }

  void begin_attempt() { news_ = {}; }
  void raise_alarm();
  void report(const JobResult& result);
  // Never waits. Node 0 does its work as the hub in here, so call it whenever doorbell() is readable.
  const News& news();
  int doorbell() const { return doorbell_.get(); }

  // Tells the others why this launcher is going away.
  void leave(const std::string& why) { plane_->leave(absl::CancelledError(why)); }

 private:
  enum class Kind { alarm, result, verdict, loss };
  static std::string make_notice(Kind kind, const std::string& body);

  bool is_hub() const { return plane_->rank() == GlobalRank(0); }
  absl::Status take_seat(const JobSpec& spec, absl::Time deadline);
  absl::Status deal_seats(const JobSpec& spec, absl::Time deadline);
  void post(std::string notice);  // From any thread.
  std::optional<std::string> next_notice();
  void take(const std::string& notice);
  void tell_others(const std::string& notice);

  Seating seating_;
  News news_;
  JobResult gathered_;  // By the hub, from `results_` nodes.
  size_t results_ = 0;

  const FileDescriptor doorbell_;
  std::mutex mutex_;  // Guards the inbox.
  std::deque<std::string> inbox_;
  const std::unique_ptr<ControlPlane> plane_;  // Last, since its thread uses the above.
};

}  // namespace meshcomm::internal
