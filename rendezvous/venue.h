// Meeting at a place that all ranks know beforehand. What happens there is in meeting.h.
#pragma once

#include <string>
#include <vector>

#include "meshcomm/core/log.h"
#include "meshcomm/rendezvous/launcher.h"
#include "meshcomm/rendezvous/meeting.h"
#include "meshcomm/rendezvous/sockets.h"

namespace meshcomm::internal {

// The place that a launch names, as this host sees it.
struct Venue {
  std::vector<Endpoint> endpoints;
  bool is_exact;  // Every rank means these very addresses, so rank 0 need listen nowhere else.
};

// NotFound if the name does not resolve.
absl::StatusOr<Venue> find_venue(const Launch& launch, const std::string& own_host_name);

// The first that answers; else no socket, and the last one's errno.
FileDescriptor connect_to_any(const std::vector<Endpoint>& endpoints, absl::Time deadline);

// Paces a rank that keeps trying to reach something: quick at first, and later four times a second.
class Persistence {
 public:
  Persistence(std::string goal, absl::Time deadline, Log log);
  // Pauses before the next try, or returns false if the time is up. It warns once, with `obstacle`: after 30 s, or now
  // if that `is_suspicious`.
  bool try_again(const std::string& obstacle, bool is_suspicious = false);

 private:
  const std::string goal_;
  const absl::Time start_;
  const absl::Time deadline_;
  const Log log_;
  bool warned_ = false;
};

// DeadlineExceeded, for a guest that never found rank 0 at `place`.
absl::Status host_missing_error(const Arrival& self, const std::string& place, const std::string& obstacle);

absl::StatusOr<MemberTable> meet_at_venue(const Launch& launch, const Arrival& self, const Log& log);

}  // namespace meshcomm::internal
