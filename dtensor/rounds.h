// A Transfer's data moves in rounds: pack, one batch of sends and recvs, unpack. A receiver decides in which round each
// chunk comes, and tells its holder. All members go through the rounds in order, so none can wait for another in a
// circle. Rounds use the two halves of the scratch memory in turn, so that one is packed while the other travels.
// A member's rounds end with one for each step of each bundle (bundles.h), whose batch is a collective.
#pragma once

#include <map>
#include <vector>

#include "meshcomm/dtensor/directory.h"

namespace meshcomm::internal {

// What a receiver asks of a holder.
struct Request {
  int round;
  int piece;     // The holder's.
  Extent block;  // In the whole tensor.
  DType dtype;   // As it travels.
};
using Requests = std::map<int, std::vector<Request>>;  // By member, and then in the order of the rounds.

std::string encode_requests(const std::vector<Request>& requests);
std::vector<Request> decode_requests(const std::string& bytes);

// Whether `fetch` is a plain copy within member `self`, which needs no round.
bool is_local_copy(const Fetch& fetch, const Inventory& inventory, int self);

// A cast that narrows is made by the sender and one that widens by the receiver. Terms are cast once reduced.
DType travelling_dtype(DType source, DType target, bool is_term);

inline int64_t round_budget(int64_t scratch_bytes) { return scratch_bytes / 2; }

// The most scratch that one pair of members may use in one round, when a member that allows `scratch_bytes` has
// `pairs` of them.
int64_t pair_budget(int64_t scratch_bytes, int pairs);

// A part of a Fetch that travels in one round.
struct Chunk {
  const Fetch* fetch;
  Extent block;
  int round;
  std::vector<int> requests;  // For each term, an index into its holder's.
};

struct Schedule {
  std::vector<Chunk> chunks;
  Requests requests;
};

// `budgets` is by member.
absl::StatusOr<Schedule> schedule_fetches(const Inventory& inventory, const Shopping& shopping, int self,
                                          const std::vector<int64_t>& budgets);

// A chunk may lose kChunkSlack bytes of scratch to alignment, for each of its terms.
inline constexpr int64_t kScratchAlignment = 16;
inline constexpr int64_t kChunkSlack = 4 * kScratchAlignment;

}  // namespace meshcomm::internal
