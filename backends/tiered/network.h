#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "meshcomm/backends/communicator.h"
#include "meshcomm/backends/gloo/connections.h"

namespace meshcomm::internal::tiered {

// A message of up to this size travels with its envelope: one trip where Gloo's takes four, and no wait for the peer.
inline constexpr int64_t kEnclosedUpToBytes = 8 << 10;

// The group's share of the control links.
class Links {
 public:
  virtual ~Links() = default;
  // Queues a letter for the peer's Network::deliver(). Letters arrive in order, and before the news that their sender
  // has left. Any thread may call it.
  virtual void post(GroupRank peer, std::string letter) = 0;
  // Like GroupMonitor's reports: nothing can be moved to or from `peer`, although it seems well.
  virtual absl::Status report_unreachable(GroupRank peer, const absl::Status& reason) = 0;
};

// Messages pair up first in, first out on each lane of each ordered pair.
enum class Lane : uint8_t { collectives, sends };

struct Message {
  bool is_send;
  int peer;
  uint64_t fingerprint;
  absl::InlinedVector<absl::Span<std::byte>, 1> parts;  // None is empty. The two sides cut a message alike.
};

// How far a member has come. The set-up counts as collective 0.
struct Progress {
  uint64_t entered = 0, finished = 0;  // `finished` is `entered` inside a collective, and one more after it.
};

// One member's messages to and from the members on other hosts.
//
// A sender posts an envelope, with the message's fingerprint and size, on the control link. A small message is
// enclosed, and that is all. A larger one is offered to Gloo, which moves nothing until the receiver asks for it, and
// the receiver asks only when the envelope matches its own recv. The send ends with the receiver's receipt. Two members
// connect when the first such message passes between them, by swapping addresses in two more letters.
//
// Every letter also says how many messages its writer has taken, which is what a receipt is, and the number and
// fingerprint of its latest collective. A question asks for no more than that, and the control thread answers it.
//
// A round of messages advances on whichever thread brings news, so the caller is free to work in shared memory.
// Any thread may call any method.
class Network {
 public:
  // `interface` is null in a build without Gloo. Every message is then enclosed.
  Network(GroupRank rank, int size, Links& links, gloo::Interface* interface);
  ~Network() { close(); }

  void deliver(std::string_view letter);
  // The reply, if any, of a rank that has dropped the group.
  static std::optional<std::string> reply_after_dropping(std::string_view letter);

  void enter_collective(uint64_t fingerprint);
  void finish_collective();

  // `messages` lives until the round is over or close() is called. With `confirmed`, even the enclosed ones get a
  // receipt, which is awaited after retire().
  void begin_round(Lane lane, absl::Span<const Message> messages, bool confirmed);
  // Whether the round is over. Returns early when something has happened that the caller should look into.
  bool wait(absl::Duration limit);
  void sleep(absl::Duration limit);  // The same, whether or not there is a round.
  void wake();
  std::vector<GroupRank> awaited() const;
  std::vector<uint64_t> held_up() const;  // The fingerprints of messages that wait for them.

  struct Disagreement {
    GroupRank peer;
    Chain chain;
  };
  struct Breakage {
    GroupRank peer;
    absl::Status reason;
  };
  std::optional<Disagreement> find_disagreement() const;
  std::optional<Breakage> breakage() const;

  // What a member, on any host, last said of itself.
  struct Standing {
    Progress progress;
    bool retired = false;
    bool owes_answer = false;
  };
  Standing standing(GroupRank peer) const;
  Progress progress() const;
  void ask(GroupRank peer);  // Unless it owes an answer already.

  // Tells `also`, and all that this member has had letters with, that no further call will come.
  void retire(absl::Span<const GroupRank> also);
  // Abandons the round. Afterwards none of its memory is touched, and letters are ignored.
  void close();

 private:
  // More than a member can usually run ahead of one that it agrees with.
  static constexpr uint64_t kRememberedCalls = 256;

  struct Header;
  struct Envelope {
    uint64_t fingerprint;
    int64_t bytes;
    std::optional<std::string> enclosed;
  };
  // Counts of messages, through the group's life.
  struct Outgoing {
    uint64_t sent = 0, taken = 0;
    uint64_t needed_in_round = 0, needed_at_end = 0;  // What `taken` must reach.
    uint64_t latest_fingerprint = 0;
  };
  struct Incoming {
    uint64_t matched = 0, reported = 0;
    std::deque<Envelope> envelopes;
  };
  enum class Connection { none, listening, connecting, connected };

  struct Peer {
    std::array<Outgoing, 2> outgoing;
    std::array<Incoming, 2> incoming;
    Standing standing;
    uint64_t call = 0, call_fingerprint = 0;  // One of its collectives, to compare with ours.
    Connection connection = Connection::none;

    // Of the current round.
    std::deque<const Message*> sends, recvs;
    std::vector<const Message*> unoffered;  // Their envelopes have gone, and they wait for the connection.
    std::deque<uint64_t> in_transit;        // The numbers of the recvs that Gloo has.
  };

  // All below need mutex_.
  void advance(int id, bool owes_receipt = false);
  void advance_sends(int id, Peer& peer);
  bool advance_recvs(int id, Peer& peer);  // Whether a receipt is due.
  void take_address(int id, std::string address);
  void listen(int id, Peer& peer);
  void post(int id, Header header, gloo::Parts body = {});
  void note(int id, const absl::Status& status);
  void stir();
  std::optional<uint64_t> fingerprint_of(uint64_t call) const;
  gloo::Connections::Events connection_events();

  const int rank_, size_;
  Links& links_;

  mutable std::mutex mutex_;  // Guards all below.
  std::condition_variable changed_;
  std::unique_ptr<gloo::Connections> connections_;
  std::unordered_map<int, Peer> peers_;  // Only those that there were letters with.
  std::set<int> awaited_;
  int lane_ = 0;
  bool confirmed_ = false;
  Progress progress_;
  std::array<uint64_t, kRememberedCalls> fingerprints_ = {};
  std::optional<Disagreement> mismatch_;
  std::optional<Breakage> breakage_;
  bool stirred_ = false, retired_ = false, closed_ = false;
};

}  // namespace meshcomm::internal::tiered
