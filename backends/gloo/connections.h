// Moves bytes between two members over Gloo's TCP transport. It compares nothing and reduces nothing, and no exception
// of Gloo's leaves it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace meshcomm::internal::gloo {

// False in a build without Gloo.
bool is_available();

// The stretches of memory that make up one message.
using Parts = absl::Span<const absl::Span<std::byte>>;

// One member's connections within one group. They are the group's own, because a transfer that is abandoned leaves its
// connection unusable. One thread may call at a time, and no call waits for a peer.
class Connections {
 public:
  // They come on other threads, with no lock held, until the destructor returns.
  struct Events {
    std::function<void(int peer)> on_connected;
    std::function<void(int peer)> on_received;  // The oldest recv from the peer is complete.
    std::function<void(int peer, absl::Status reason)> on_broken;
  };

  // Abandons what is under way. Afterwards no memory that was posted is touched.
  virtual ~Connections() = default;

  // Each side calls listen(), gives the other the address that it returns, and calls connect() with the other's.
  virtual absl::StatusOr<std::string> listen(int peer) = 0;
  virtual absl::Status connect(int peer, std::string address) = 0;

  // After on_connected. Messages pair up first in, first out, and a send moves nothing until its recv is posted.
  // The caller must know by then that the two have parts of the same sizes: on a longer one, Gloo ends the process.
  virtual absl::Status send(int peer, Parts parts) = 0;
  virtual absl::Status recv(int peer, Parts parts) = 0;
  // For a recv that is taking time: why the connection is broken, if it is. A break in the middle of a message does not
  // come as on_broken.
  virtual absl::Status check(int peer) = 0;
  // To be called once the peers have said that they received every send.
  virtual void forget_sends() = 0;
};

// One rank's network interface. Gloo's thread starts with the first connection. Any thread may use it.
class Interface {
 public:
  virtual ~Interface() = default;
  virtual std::unique_ptr<Connections> make_connections(Connections::Events events) = 0;  // This outlives them.
};

// `address` is numeric, and one of this host's. Null in a build without Gloo.
std::unique_ptr<Interface> make_interface(const std::string& address);

}  // namespace meshcomm::internal::gloo
