// The control links of one rank, and the thread that reads them.
//
// A link opens with a hello each way, which holds the job's secret and both ranks. The dialler need not wait for the
// reply. A rank sends to a peer only on the first link that they had, so when two dial at once they keep two links,
// one for each direction, and order holds without any agreement.
//
// A goodbye is a rank's last frame, so it follows all else. A leaver says it to every rank of its host, linked or not,
// and to the linked ranks elsewhere. It closes nothing until each goodbye is in a Unix socket's buffer, or until the
// peer has answered it by closing a TCP link.
//
// A link that ends with no goodbye does not yet prove a death: the peer's frames may wait on another link, even one
// not yet accepted. So the listeners and those links are read dry first. A TCP link also ends when its heartbeat
// does.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "meshcomm/core/log.h"
#include "meshcomm/rendezvous/member_table.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {

// Any thread may call any method, except that the control thread may not call leave().
class Switchboard {
 public:
  struct Departure {
    absl::Status status;  // Unavailable, naming the peer.
    bool said_goodbye;
  };
  // They run on the control thread, in order, with no lock held. Nothing from a peer follows its departure.
  struct Events {
    std::function<void(int peer, Frame frame)> on_frame;
    std::function<void(int peer, const Departure& departure)> on_departure;
  };

  static absl::StatusOr<std::unique_ptr<Switchboard>> create(MemberTable table, Log log);
  virtual ~Switchboard() = default;

  // Links are served from the start, but their events are held until this call.
  virtual void start(Events events) = 0;
  // Starts a link if there is none.
  virtual void watch(int peer) = 0;
  // Writes what the socket takes now, and queues the rest. A frame for a peer that has gone is dropped.
  virtual void send(int peer, Frame frame) = 0;
  // Says goodbye, closes every socket and joins the thread. Called once, before the destructor. A `last_notice` that
  // is not empty goes before each goodbye.
  virtual void leave(const absl::Status& cause, const std::string& last_notice) = 0;
};

}  // namespace meshcomm::internal
