// Creating a Transfer takes five exchanges, and an error in any of them reaches every member:
//  1. Each member lists its sources to all, and then chooses a holder for each box that it wants.
//  2. Each lists its stakes to all, and all find the tensors that can go by collectives.
//  3. Each names its remaining holders and its scratch bound to all, so that both ends of a pair know the pair's
//     budget. With them go the steps that it needs for each bundle.
//  4. Each sends its holders their requests.
//  5. Each says that it has its memory, with a random number that tells this Transfer from others like it.
#include "meshcomm/dtensor/transfer.h"

#include <random>
#include <set>

#include "meshcomm/core/errors.h"
#include "meshcomm/core/hash.h"
#include "meshcomm/dtensor/transfer_state.h"
#include "meshcomm/dtensor/verdict.h"

namespace meshcomm {
namespace internal {
namespace {

constexpr const char* kCreate = "Transfer::create";

template <typename T, typename Describe>
absl::StatusOr<std::vector<std::string>> share(const ProcessGroup& group, const absl::StatusOr<T>& mine,
                                               const Describe& describe) {
  const absl::StatusOr<std::string> text = mine.ok() ? absl::StatusOr<std::string>(describe(*mine)) : mine.status();
  return gather_or_fail(group, text, {.label = kCreate});
}

std::string list_holders(const Shopping& shopping, const Inventory& inventory, int self, int64_t scratch_bytes) {
  std::set<int64_t> holders;
  for (const Fetch& fetch : shopping.fetches) {
    if (is_local_copy(fetch, inventory, self)) continue;
    for (const Holder& holder : fetch.holders) holders.insert(holder.member);
  }
  Encoder encoder;
  encoder.number(scratch_bytes).number(holders.size());
  for (const int64_t member : holders) encoder.number(member);
  return encoder.take();
}

// For each bundle: whether it fits this member's scratch in one step, and how many it takes if it is cut.
std::string list_steps(const std::vector<Bundle>& bundles, const Inventory& inventory, Device device, int members,
                       int64_t scratch_bytes) {
  Encoder encoder;
  for (const Bundle& bundle : bundles) {
    encoder.number(Pipeline::scratch_for(bundle, device, inventory) <= round_budget(scratch_bytes) ? 1 : 0);
    encoder.number(bundle.steps_within(scratch_bytes, members));
  }
  return encoder.take();
}

void read_steps(std::vector<Decoder>& members, std::vector<Bundle>& bundles) {
  for (Bundle& bundle : bundles) {
    bool fits = true;
    for (Decoder& member : members) {
      fits &= member.number() != 0;
      bundle.steps = std::max(bundle.steps, static_cast<int64_t>(member.number(INT64_MAX)));
    }
    if (fits) bundle.steps = 1;
  }
}

struct Pairs {
  std::vector<int64_t> budgets;         // By member.
  std::vector<int> holders, receivers;  // This member's.
};

Pairs read_pairs(std::vector<Decoder>& lists, int self) {
  Pairs pairs;
  std::vector<int> counts(lists.size());
  for (int member = 0; member < std::ssize(lists); ++member) {
    Decoder& decoder = lists[member];
    pairs.budgets.push_back(static_cast<int64_t>(decoder.number(INT64_MAX)));
    for (uint64_t left = decoder.number(lists.size()); left > 0; --left) {
      const int holder = static_cast<int>(decoder.number(lists.size() - 1));
      ++counts[member];
      ++counts[holder];
      if (member == self) pairs.holders.push_back(holder);
      if (holder == self) pairs.receivers.push_back(member);
    }
  }
  for (size_t member = 0; member < lists.size(); ++member) {
    pairs.budgets[member] = pair_budget(pairs.budgets[member], counts[member]);
  }
  return pairs;
}

// Sends `outgoing[i]` to holder i, and gives what each receiver sent, whose lengths are `lengths`. The bytes go as
// tensors on `device`, which is the one way that the members are sure to be joined.
absl::StatusOr<std::vector<std::string>> swap_bytes(const ProcessGroup& group, const Pairs& pairs, Device device,
                                                    std::vector<std::string> outgoing, Dims lengths) {
  const auto on_host = [](std::string& bytes) {
    return *Tensor::view(bytes.data(), {std::ssize(bytes)}, DType::uint8, Device::cpu());
  };
  std::vector<Op> ops;
  for (size_t at = 0; at < lengths.size(); ++at) {
    MESHCOMM_ASSIGN_OR_RETURN(Tensor tensor, Tensor::empty({lengths[at]}, DType::uint8, device));
    ops.emplace_back(op::Recv{std::move(tensor), GroupRank(pairs.receivers[at])});
  }
  for (size_t at = 0; at < outgoing.size(); ++at) {
    MESHCOMM_ASSIGN_OR_RETURN(Tensor tensor, on_host(outgoing[at]).to(device));
    ops.emplace_back(op::Send{std::move(tensor), GroupRank(pairs.holders[at])});
  }
  MESHCOMM_RETURN_IF_ERROR(GroupAccess::run(group, ops, {}, {kCreate}));
  std::vector<std::string> incoming;
  for (size_t at = 0; at < lengths.size(); ++at) {
    MESHCOMM_RETURN_IF_ERROR(
        on_host(incoming.emplace_back(lengths[at], '\0')).copy_from(std::get<op::Recv>(ops[at]).tensor));
  }
  return incoming;
}

absl::StatusOr<Requests> swap_requests(const ProcessGroup& group, const Pairs& pairs, Device device, Requests mine) {
  std::vector<std::string> bodies, headers;
  for (const int holder : pairs.holders) {
    headers.push_back(Encoder().number(bodies.emplace_back(encode_requests(mine[holder])).size()).take());
    headers.back().resize(sizeof(uint64_t));
  }
  std::vector<int64_t> lengths(pairs.receivers.size(), sizeof(uint64_t));
  MESHCOMM_ASSIGN_OR_RETURN(headers, swap_bytes(group, pairs, device, std::move(headers), lengths));
  for (size_t at = 0; at < lengths.size(); ++at)
    lengths[at] = static_cast<int64_t>(Decoder(headers[at]).number(INT64_MAX));
  MESHCOMM_ASSIGN_OR_RETURN(bodies, swap_bytes(group, pairs, device, std::move(bodies), lengths));
  Requests asked;
  for (size_t at = 0; at < bodies.size(); ++at) asked[pairs.receivers[at]] = decode_requests(bodies[at]);
  return asked;
}

absl::StatusOr<std::shared_ptr<TransferState>> negotiate(const ProcessGroup& group, const StateDict& from,
                                                         const StateDict& to, const TransferOptions& options) {
  const World world = GroupAccess::world_of(group);
  const int self = group.rank().value();
  const absl::StatusOr<Inventory> inventory =
      options.scratch_bytes > 0 ? Inventory::take(world, from, to)
                                : absl::InvalidArgumentError("TransferOptions::scratch_bytes must be above zero.");
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> listings, share(group, inventory, list_holdings));

  absl::StatusOr<Shopping> shopping = find_sources(group, *inventory, listings, options.cast);
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> stakes, share(group, shopping, [&](const Shopping& mine) {
                              return list_stakes(*inventory, mine, options.scratch_bytes);
                            }));
  const Device device = inventory->device.value_or(shopping->is_on_cpu ? Device::cpu() : world.device());
  std::vector<Bundle> bundles = make_bundles(*inventory, *shopping, self, stakes);

  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> needs, share(group, shopping, [&](const Shopping& mine) {
                              return list_holders(mine, *inventory, self, options.scratch_bytes) +
                                     list_steps(bundles, *inventory, device, group.size(), options.scratch_bytes);
                            }));
  std::vector<Decoder> decoders(needs.begin(), needs.end());
  const Pairs pairs = read_pairs(decoders, self);
  read_steps(decoders, bundles);

  const absl::StatusOr<Schedule> schedule = schedule_fetches(*inventory, *shopping, self, pairs.budgets);
  const absl::StatusOr<Requests> asked =
      swap_requests(group, pairs, device, schedule.ok() ? schedule->requests : Requests());
  if (!asked.ok()) return GroupAccess::fail(group, asked.status());

  absl::StatusOr<Pipeline> pipeline =
      schedule.ok() ? Pipeline::build(group, device, *inventory, *shopping, *schedule, *asked, bundles)
                    : schedule.status();
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> nonces, share(group, pipeline, [&](const Pipeline&) {
                              return Encoder().number(std::random_device()()).take();
                            }));
  inventory->commit();
  uint64_t fingerprint = 0;
  for (const std::string& nonce : nonces) fingerprint = mix(fingerprint, hash_text(nonce));
  return std::make_shared<TransferState>(group, *std::move(pipeline), fingerprint);
}

}  // namespace
}  // namespace internal

absl::StatusOr<Transfer> Transfer::create(const ProcessGroup& group, const StateDict& from, StateDict& to,
                                          const TransferOptions& options) {
  if (internal::GroupAccess::channel(group) == nullptr) return internal::empty_handle_error("ProcessGroup");
  absl::StatusOr<std::shared_ptr<internal::TransferState>> state = internal::negotiate(group, from, to, options);
  if (!state.ok()) return internal::with_context(state.status(), internal::kCreate);
  Transfer transfer;
  transfer.state_ = *std::move(state);
  return transfer;
}

absl::Status Transfer::run(const CallOptions& options) const {
  return state_ ? state_->run(options) : internal::empty_handle_error("Transfer");
}

absl::StatusOr<Work> Transfer::start(const CallOptions& options) const {
  if (!state_) return internal::empty_handle_error("Transfer");
  return state_->start(options);
}

int64_t Transfer::bytes_received() const { return state_ ? state_->pipeline().bytes_received : 0; }

}  // namespace meshcomm
