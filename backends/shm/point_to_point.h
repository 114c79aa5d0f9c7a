#pragma once

#include <vector>

#include "meshcomm/backends/shm/distance.h"
#include "meshcomm/backends/shm/endpoint.h"

namespace meshcomm::internal::shm {

// Sends and recvs. All those of a batch advance together, so their order cannot deadlock.
//
// A sender posts an envelope on the pair's lane. A small message is inside it, and that is all. For a larger one the
// receiver checks the fingerprint and answers, and each side then knows whether the other's buffer is mapped:
//  - if either is, the bytes are copied once, by the side that can reach both, or half by each;
//  - otherwise they go in chunks through the sender's send slots. Only a message that has been answered gets the
//    slots, so a receiver that is late never holds up one that is ready.
// The receiver marks the message received, and only then does a large send end. Either buffer of a large message may
// have gaps, which whoever copies steps over.
class PointToPoint {
 public:
  explicit PointToPoint(Endpoint& endpoint) : endpoint_(endpoint), sent_(endpoint.size()), received_(endpoint.size()) {}

  // Skips the batch's collectives.
  absl::Status run(absl::Span<const FlatOp> batch);

  bool all_received_by(int peer) const;

 private:
  static constexpr int kNone = -1;

  // This member's side of one lane.
  struct Side {
    uint64_t messages = 0, chunks = 0;  // Completed.
    uint64_t piped = 0;                 // Messages that went through the send slots.
    int last_in_batch = kNone;
    Distance distance;
  };

  enum class Phase { start, awaiting_answer, piping, awaiting_peer, done };

  struct Message {
    const FlatOp* op;
    int peer;
    int64_t bytes;
    int next_on_lane = kNone;
    Phase phase = Phase::start;
    int64_t moved = 0;
  };

  bool advance_all();
  // Each takes the message one phase or one chunk further, if that needs no wait.
  void advance_send(Message& message);
  void advance_recv(Message& message);

  Endpoint& endpoint_;
  std::vector<Side> sent_, received_;
  std::vector<Message> messages_;
  std::vector<int> active_;  // The first unfinished message of each lane.
  const Message* slot_holder_ = nullptr;
  bool streaming_ = false;  // The batch as a whole outgrows the cache, however small its messages.
  absl::Status failure_;
};

}  // namespace meshcomm::internal::shm
