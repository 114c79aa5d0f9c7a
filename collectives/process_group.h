#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "meshcomm/collectives/op.h"
#include "meshcomm/core/call_options.h"
#include "meshcomm/core/work.h"

namespace meshcomm {
namespace internal {
class Channel;
struct GroupAccess;
}  // namespace internal

// An ordered set of ranks, the caller among them. Its calls are collective over it, except that a send or recv
// involves only its peer and is matched first in, first out. A call returns when CPU tensors are done, and when the
// work on CUDA tensors is queued on the stream; a peer's first use may block the host.
//
// Calls on one group run in issue order, started or not, so sends and recvs that depend on each other go in one
// batch. On CUDA, ranks must also issue their calls on different groups in one order. One thread at a time may make
// calls on a group.
//
// A call that is refused for its arguments sends nothing. After any other error the outputs are undefined, and every
// later call gives the same cause.
class ProcessGroup {
 public:
  ProcessGroup() = default;

  GroupRank rank() const;
  int size() const;
  absl::Span<const GlobalRank> members() const;
  absl::StatusOr<GroupRank> to_group_rank(Rank rank) const;
  absl::StatusOr<GlobalRank> to_global_rank(Rank rank) const;
  absl::Status status() const;  // The group's first failure, asynchronous ones included.

  absl::Status broadcast(const Tensor& tensor, Rank root, const CallOptions& options = {}) const;
  absl::Status all_reduce(const Tensor& tensor, ReduceOp reduce = ReduceOp::sum, const CallOptions& options = {}) const;
  absl::Status all_gather(const Tensor& in, const Tensor& out, const CallOptions& options = {}) const;
  absl::Status reduce_scatter(const Tensor& in, const Tensor& out, ReduceOp reduce = ReduceOp::sum,
                              const CallOptions& options = {}) const;
  absl::Status all_to_all(const Tensor& in, const Tensor& out, const CallOptions& options = {}) const;
  absl::Status send(const Tensor& tensor, Rank to, const CallOptions& options = {}) const;
  absl::Status recv(const Tensor& tensor, Rank from, const CallOptions& options = {}) const;
  absl::Status barrier(const CallOptions& options = {}) const;  // Of the hosts; it does not wait for any stream.
  absl::StatusOr<std::vector<std::string>> all_gather_bytes(std::string_view mine,
                                                            const CallOptions& options = {}) const;

  // Collective. Gives every member the first failure among their `mine`, with its rank named unless all had that very
  // one. The group stays sound.
  absl::Status agree(const absl::Status& mine, const CallOptions& options = {}) const;

  // Any operation; the methods above are its shorthands.
  absl::Status run(const Op& op, const CallOptions& options = {}) const;
  // Starts independent operations as one batch, after the work now on the stream and beside what follows.
  // Its collectives run first, in order, and then all its sends and recvs, which cannot deadlock on their order.
  absl::StatusOr<Work> start(absl::Span<const Op> ops, const CallOptions& options = {}) const;

 private:
  friend struct internal::GroupAccess;
  std::shared_ptr<internal::Channel> channel_;
};

}  // namespace meshcomm
