#include "meshcomm/collectives/process_group.h"

#include <algorithm>
#include <numeric>

#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/collectives/direct_call.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/errors.h"

namespace meshcomm {
namespace {

using internal::Channel;
using internal::OpKind;
using internal::OpView;

constexpr internal::CallSource kFromUser;

[[gnu::cold, gnu::noinline]] absl::Status no_group() { return internal::empty_handle_error("ProcessGroup"); }

absl::Status run_one(const std::shared_ptr<Channel>& channel, const OpView& op, const CallOptions& options,
                     const internal::CallSource& source = kFromUser) {
  return channel ? channel->run(op, options, source) : no_group();
}

absl::Status run_inlined(const std::shared_ptr<Channel>& channel, const OpView& op, const CallOptions& options) {
  return channel ? channel->run_inlined(op, options) : no_group();
}

absl::StatusOr<std::vector<std::string>> gather_texts(const std::shared_ptr<Channel>& channel, std::string_view mine,
                                                      const CallOptions& options, internal::Origin origin) {
  if (!channel) return no_group();
  const int members = channel->roster().size();
  const auto gather = [&](const void* in, int64_t in_count, void* out, int64_t out_count, DType dtype, Dims rows) {
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor piece,
                              Tensor::view(const_cast<void*>(in), {in_count}, dtype, Device::cpu()));
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor whole, Tensor::view(out, {out_count}, dtype, Device::cpu()));
    return run_one(channel, {.kind = OpKind::all_gather, .in = &piece, .out = &whole, .out_rows = rows}, options,
                   {.origin = origin, .is_metadata = true});
  };
  const int64_t own_length = std::ssize(mine);
  std::vector<int64_t> lengths(members);
  MESHCOMM_RETURN_IF_ERROR(gather(&own_length, 1, lengths.data(), members, DType::int64, {}));
  std::string joined(std::accumulate(lengths.begin(), lengths.end(), int64_t{0}), '\0');
  if (!joined.empty()) {
    MESHCOMM_RETURN_IF_ERROR(gather(mine.data(), own_length, joined.data(), std::ssize(joined), DType::uint8, lengths));
  }

  std::vector<std::string> all;
  all.reserve(lengths.size());
  int64_t at = 0;
  for (const int64_t length : lengths) all.push_back(joined.substr(std::exchange(at, at + length), length));
  return all;
}

}  // namespace

GroupRank ProcessGroup::rank() const { return channel_ ? channel_->roster().rank() : GroupRank(-1); }
int ProcessGroup::size() const { return channel_ ? channel_->roster().size() : 0; }

absl::Span<const GlobalRank> ProcessGroup::members() const {
  return channel_ ? channel_->roster().members() : absl::Span<const GlobalRank>();
}

absl::StatusOr<GroupRank> ProcessGroup::to_group_rank(Rank rank) const {
  if (!channel_) return no_group();
  const internal::Roster& roster = channel_->roster();
  if (const std::optional<GroupRank> found = roster.find(rank)) return *found;
  return internal::with_context(roster.not_a_member(rank, "rank"), roster.describe());
}

absl::StatusOr<GlobalRank> ProcessGroup::to_global_rank(Rank rank) const {
  MESHCOMM_ASSIGN_OR_RETURN(const GroupRank found, to_group_rank(rank));
  return channel_->roster().member(found);
}

absl::Status ProcessGroup::status() const {
  return channel_ ? channel_->show(channel_->health().status()) : no_group();
}

// Past so many checks, GCC would take the path that passes them for a rare one, and make it small and slow.
[[gnu::flatten, gnu::hot]] absl::Status ProcessGroup::broadcast(const Tensor& tensor, Rank root,
                                                                const CallOptions& options) const {
  return run_inlined(channel_, {OpKind::broadcast, &tensor, &tensor, root}, options);
}

[[gnu::flatten, gnu::hot]] absl::Status ProcessGroup::all_reduce(const Tensor& tensor, ReduceOp reduce,
                                                                 const CallOptions& options) const {
  return run_inlined(channel_, {.kind = OpKind::all_reduce, .in = &tensor, .out = &tensor, .reduce = reduce}, options);
}

[[gnu::flatten, gnu::hot]] absl::Status ProcessGroup::all_gather(const Tensor& in, const Tensor& out,
                                                                 const CallOptions& options) const {
  return run_inlined(channel_, {OpKind::all_gather, &in, &out}, options);
}

[[gnu::flatten, gnu::hot]] absl::Status ProcessGroup::reduce_scatter(const Tensor& in, const Tensor& out,
                                                                     ReduceOp reduce,
                                                                     const CallOptions& options) const {
  return run_inlined(channel_, {.kind = OpKind::reduce_scatter, .in = &in, .out = &out, .reduce = reduce}, options);
}

[[gnu::flatten, gnu::hot]] absl::Status ProcessGroup::all_to_all(const Tensor& in, const Tensor& out,
                                                                 const CallOptions& options) const {
  return run_inlined(channel_, {OpKind::all_to_all, &in, &out}, options);
}

[[gnu::flatten, gnu::hot]] absl::Status ProcessGroup::send(const Tensor& tensor, Rank to,
                                                           const CallOptions& options) const {
  return run_inlined(channel_, {OpKind::send, &tensor, nullptr, to}, options);
}

[[gnu::flatten, gnu::hot]] absl::Status ProcessGroup::recv(const Tensor& tensor, Rank from,
                                                           const CallOptions& options) const {
  return run_inlined(channel_, {OpKind::recv, nullptr, &tensor, from}, options);
}

[[gnu::flatten, gnu::hot]] absl::Status ProcessGroup::barrier(const CallOptions& options) const {
  return run_inlined(channel_, {}, options);
}

absl::StatusOr<std::vector<std::string>> ProcessGroup::all_gather_bytes(std::string_view mine,
                                                                        const CallOptions& options) const {
  return gather_texts(channel_, mine, options, {"all_gather_bytes", 1});
}

absl::Status ProcessGroup::agree(const absl::Status& mine, const CallOptions& options) const {
  const std::string own = mine.ok() ? "" : internal::encode_status(mine);
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> all, gather_texts(channel_, own, options, {"agree", 2}));
  const auto first = std::find_if(all.begin(), all.end(), [](const std::string& report) { return !report.empty(); });
  if (first == all.end() || std::count(all.begin(), all.end(), own) == size()) return mine;
  return internal::with_context(internal::decode_status(*first),
                                channel_->world().control->describe(members()[first - all.begin()]));
}

absl::Status ProcessGroup::run(const Op& op, const CallOptions& options) const {
  return run_one(channel_, internal::view_of(op), options);
}

absl::StatusOr<Work> ProcessGroup::start(absl::Span<const Op> ops, const CallOptions& options) const {
  return channel_ ? channel_->start(ops, options, {}) : no_group();
}

absl::StatusOr<ncclComm*> nccl_communicator(const ProcessGroup& group) {
  internal::Channel* const channel = internal::GroupAccess::channel(group);
  if (channel == nullptr) return no_group();
  MESHCOMM_RETURN_IF_ERROR(group.status());
  const char* const lack = channel->world().closed ? "its world is closed."
                           : !channel->cuda_path() ? "its world is on the CPU."
                           : group.size() == 1     ? "it has one member."
                                                   : nullptr;
  if (lack == nullptr) return channel->cuda_path()->handle();
  return absl::FailedPreconditionError(channel->roster().describe() + " has no NCCL communicator: " + lack);
}

namespace internal {

ProcessGroup GroupAccess::wrap(std::shared_ptr<Channel> channel) {
  ProcessGroup group;
  group.channel_ = std::move(channel);
  return group;
}

absl::Status GroupAccess::run(const ProcessGroup& group, absl::Span<const Op> ops, const CallOptions& options,
                              Origin origin) {
  return group.channel_ ? group.channel_->run(ops, options, {origin, false}) : no_group();
}

absl::StatusOr<Work> GroupAccess::start(const ProcessGroup& group, absl::Span<const Op> ops, const CallOptions& options,
                                        Origin origin) {
  return group.channel_ ? group.channel_->start(ops, options, {origin, false}) : no_group();
}

absl::StatusOr<Work> GroupAccess::start_task(const ProcessGroup& group, std::function<absl::Status()> task) {
  return group.channel_ ? group.channel_->start_task(std::move(task)) : no_group();
}

absl::Status GroupAccess::fail(const ProcessGroup& group, absl::Status cause) {
  return group.channel_ ? group.channel_->show(group.channel_->health().fail(std::move(cause))) : no_group();
}

Traffic GroupAccess::traffic(const ProcessGroup& group) { return group.channel_->traffic(); }

}  // namespace internal
}  // namespace meshcomm
