#pragma once

#include <vector>

#include "meshcomm/backends/tiered/topology.h"
#include "meshcomm/backends/tiered/waiter.h"

namespace meshcomm::internal::tiered {

// Gathers the messages of one round and runs them together: through shared memory with the members on this host, and
// through the network with the others. Their order cannot deadlock.
class Rounds {
 public:
  // `local` joins the members on this host, and is null if there is only one.
  Rounds(const Topology& topology, Lane lane, Communicator* local, Network& network, Waiter& waiter)
      : topology_(topology), lane_(lane), local_(local), network_(network), waiter_(waiter) {}

  // For the messages that are added from now on. See Network::begin_round for `confirmed`.
  void stamp(uint64_t fingerprint, bool confirmed) {
    fingerprint_ = fingerprint;
    confirmed_ = confirmed;
  }

  // An empty message still carries its fingerprint.
  void send(int peer, const std::byte* data, int64_t bytes) { add(true, peer, const_cast<std::byte*>(data), bytes); }
  void recv(int peer, std::byte* data, int64_t bytes) { add(false, peer, data, bytes); }
  // Makes the latest message, whose peer is on another host, longer.
  void append(std::byte* data, int64_t bytes);
  // Among the members on this host, all of whom add it.
  void broadcast_locally(int root, std::byte* data, int64_t bytes);

  absl::Status run();

 private:
  void add(bool is_send, int peer, std::byte* data, int64_t bytes);
  void add_local(OpKind kind, int peer, std::byte* data, int64_t bytes);

  const Topology& topology_;
  const Lane lane_;
  Communicator* const local_;
  Network& network_;
  Waiter& waiter_;
  uint64_t fingerprint_ = 0;
  bool confirmed_ = false;
  std::vector<FlatOp> near_;
  std::vector<Message> far_;
  std::byte token_{};
};

}  // namespace meshcomm::internal::tiered
