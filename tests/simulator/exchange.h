// How the ranks of one communicator meet, compare their calls and move data.
//
// They share a sparse memory file, whose address is the unique id. It starts with a header that all map, and goes on
// with slots for data. There is no lock, so a rank that is stopped or killed holds nothing that the others need: each
// field has one writer, who fills in the data, then raises a counter, then rings the readers' doorbells.
//
// - Collective k: each rank posts its signature and input, and counts itself as arrived. The last to arrive compares
//   the signatures, reduces, and publishes k as finished; then each reads what it needs. Inputs alternate between two
//   slots, which is enough because nobody posts k + 2 until all have arrived at k + 1.
// - A send posts to its ordered pair's slot, and does not end until the receiver has taken it.
// - A rank holds a file lock on the byte at its rank, which the kernel drops when the rank dies.
#pragma once

#include <optional>

#include "tests/simulator/machine.h"
#include "tests/simulator/nccl_call.h"
#include "tests/simulator/scheduler.h"

namespace meshcomm::simulator {

// A call, with its buffers as the host sees them.
struct Transfer {
  Signature signature;
  const std::byte* in;
  std::byte* out;
};

// How many collectives a rank had issued on some communicator, named by the nonce of its id.
struct Progress {
  uint64_t communicator;
  uint64_t collectives;
};

class Exchange {
 public:
  static constexpr int kMaxRanks = 128;

  static ncclUniqueId create_id();
  // Checks in. Null if the id's maker is dead.
  static std::unique_ptr<Exchange> join(const ncclUniqueId& id, int rank, int size, int gpu);

  uint64_t nonce() const { return nonce_; }

  // Nothing until all ranks have checked in; then why they cannot form a communicator, or "".
  std::optional<std::string> poll_members();

  // The id for a split, once rank 0 has asked for it.
  std::optional<ncclUniqueId> child_id();

  // Tells the peers that this rank has come to a call. True if that asks for a new connection.
  bool request_connection(const Signature& call);
  bool is_connected(const Signature& call) const;
  // NCCL connects a pair in one handshake for all that a group has between them, so their first groups must mirror
  // each other.
  struct alignas(2) Directions {
    bool sends = false, receives = false;
  };
  void compare_first_use(int peer, Directions directions);

  // Compares, with the ranks that have issued this communicator's collective `number`, what came before it.
  void compare_order(uint64_t number, const std::vector<Progress>& others);

  // The Step must not be called before those of the earlier collectives, or of the same pair, have ended.
  Step start(const Transfer& transfer);

  // A rank that this one talks to, and that died or aborted.
  std::optional<int> lost_neighbour() const;
  void announce_end(bool is_abort);
  bool have_all_ended() const;

 private:
  struct Header;
  Exchange(FileDescriptor file, uint64_t nonce, int rank, int size);

  Step start_collective(const Transfer& transfer);
  Step start_send(const Transfer& transfer);
  Step start_recv(const Transfer& transfer);
  void finish_collective(uint64_t number);
  void collect(const Transfer& transfer, uint64_t number);
  bool is_alive(int rank) const;
  void ring_all();
  void ring(int rank);
  void write_slot(int64_t slot, const std::byte* from, int64_t bytes);
  void read_slot(int64_t slot, int64_t offset, std::byte* to, int64_t bytes);

  FileDescriptor file_;
  std::shared_ptr<Header> header_;
  uint64_t nonce_;
  int rank_, size_;
  uint64_t collectives_ = 0;
  std::map<int, Doorbell> doorbells_;
};

}  // namespace meshcomm::simulator
