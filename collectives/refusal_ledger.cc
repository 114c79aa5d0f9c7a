#include "meshcomm/collectives/refusal_ledger.h"

#include <set>

#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {

RefusalLedger& RefusalLedger::of(const ProcessGroup& group) { return GroupAccess::channel(group)->refusals(); }

absl::StatusOr<uint64_t> RefusalLedger::note_call(uint64_t series) {
  const std::scoped_lock lock(mutex_);
  Series& state = series_[series];
  ++state.own.made;
  if (state.has_passed_refusal()) [[unlikely]]
    return state.cause;
  return state.own.refused;
}

std::string RefusalLedger::note_refusal(uint64_t series, const absl::Status& cause) {
  const std::scoped_lock lock(mutex_);
  Count& own = series_[series].own;
  ++own.refused;
  return Encoder().number(channel_).number(series).number(own.made).number(own.refused).status(cause).take();
}

void RefusalLedger::tell_peers(const ProcessGroup& group, absl::Span<const Op> ops, const std::string& notice) {
  // One member is enough to fail the group, and when all are refused they should not each link to all.
  constexpr int kMostTold = 32;
  Channel& channel = *GroupAccess::channel(group);
  const Roster& roster = channel.roster();
  std::set<GroupRank> peers;
  for (const Op& op : ops) {
    if (const OpView view = view_of(op); is_point_to_point(view.kind)) {
      if (peers.size() < kMostTold) peers.insert(roster.find(view.peer).value_or(roster.rank()));
      continue;
    }
    for (int step = 1; step <= kMostTold; ++step) peers.emplace((roster.rank().value() + step) % roster.size());
  }
  peers.erase(roster.rank());
  const std::string message = ControlMessage{Subject::call_refused, channel.id(), notice}.encode();
  for (const GroupRank peer : peers) channel.world().control->notify(roster.member(peer), message);
}

uint64_t RefusalLedger::channel_of(const std::string& notice) { return Decoder(notice).number(UINT64_MAX); }

absl::Status RefusalLedger::hear(const std::string& notice) {
  Decoder decoder(notice);
  decoder.number(UINT64_MAX);
  const std::scoped_lock lock(mutex_);
  Series& state = series_[decoder.number(UINT64_MAX)];
  if (const Count peer{decoder.number(UINT64_MAX), decoder.number(UINT64_MAX)}; peer.refused > state.peer.refused) {
    state.peer = peer;
    state.cause = decoder.status();
  }
  return state.has_passed_refusal() ? state.cause : absl::OkStatus();
}

}  // namespace meshcomm::internal
