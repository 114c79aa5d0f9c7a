#include "meshcomm/collectives/set_up.h"

#include <fcntl.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/backends/shm/shm_communicator.h"
#include "meshcomm/backends/tiered/tiered_communicator.h"
#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/core/errors.h"

namespace meshcomm::internal {
namespace {

absl::Status send_descriptor(ControlPlane& control, GlobalRank to, const std::string& topic,
                             const FileDescriptor& descriptor) {
  FileDescriptor copy(descriptor.valid() ? fcntl(descriptor.get(), F_DUPFD_CLOEXEC, 0) : -1);
  if (descriptor.valid() && !copy.valid()) return resource_error("pass on shared memory");
  control.send(to, topic, {"", std::move(copy)});
  return absl::OkStatus();
}

// Fails the group, so that the other members do not wait for this one.
absl::Status publish(Channel& channel, const absl::Status& status) {
  if (status.ok()) return status;
  const ControlPlane& control = *channel.world().control;
  return channel.health().fail(
      with_context(status, absl::StrCat(channel.health().current_call(), ": ", control.describe(control.rank()))));
}

// One descriptor goes out for each that comes in, because the kernel limits how many may be on their way.
absl::Status exchange_arenas(Channel& everyone) {
  WorldContext& world = everyone.world();
  const int count = static_cast<int>(world.local_ranks.size());
  MESHCOMM_ASSIGN_OR_RETURN(const FileDescriptor own,
                            shm::SharedMemory::create("meshcomm arena", shm::Arena::capacity_for(count)));
  world.arenas.resize(world.hosts.size());
  std::shared_ptr<shm::SharedMemory>& own_memory = world.arenas[world.control->rank().value()];
  MESHCOMM_ASSIGN_OR_RETURN(own_memory, shm::SharedMemory::map(own));
  world.arena = std::make_shared<shm::Arena>(own_memory);

  const absl::Time began = absl::Now();
  for (int distance = 1; distance < count; ++distance) {
    const GlobalRank to = world.local_ranks[(world.local_rank + distance) % count];
    const int from = world.local_ranks[(world.local_rank + count - distance) % count].value();
    MESHCOMM_RETURN_IF_ERROR(send_descriptor(*world.control, to, "arena", own));
    MESHCOMM_ASSIGN_OR_RETURN(const auto theirs,
                              receive_from(everyone, GroupRank(from), "arena", began, world.timeout));
    MESHCOMM_ASSIGN_OR_RETURN(world.arenas[from], shm::SharedMemory::map(theirs.descriptor));
  }
  return absl::OkStatus();
}

absl::Status collect_members(Channel& channel, const std::string& topic, const std::string& terms) {
  const Roster& roster = channel.roster();
  const absl::Time began = absl::Now();
  for (int member = 0; member < roster.size(); ++member) {
    if (GroupRank(member) == roster.rank()) continue;
    MESHCOMM_ASSIGN_OR_RETURN(const auto theirs,
                              receive_from(channel, GroupRank(member), topic, began, channel.world().timeout));
    if (theirs.payload == terms) continue;
    const ControlPlane& control = *channel.world().control;
    const auto shown = [](const std::string& text) { return text.substr(text.find(' ') + 1); };
    return channel.health().fail(absl::FailedPreconditionError(
        absl::StrCat("ranks disagree about a new group:\n  ", control.describe(control.rank()), ": ", shown(terms),
                     "\n  ", control.describe(roster.member(GroupRank(member))), ": ", shown(theirs.payload),
                     "\nEvery member must give the same ranks in the same order, and for a mesh the same dims. "
                     "All ranks must be on GPUs, or none.")));
  }
  return absl::OkStatus();
}

// The member with the lowest global rank.
GroupRank lowest_of(const Roster& roster) {
  const absl::Span<const GlobalRank> members = roster.members();
  return GroupRank(static_cast<int>(std::min_element(members.begin(), members.end()) - members.begin()));
}

// The lowest rank collects, since members who disagree about their order still agree on that. It returns the segment.
absl::StatusOr<FileDescriptor> gather_at_lowest(Channel& channel, uint64_t fingerprint) {
  const Roster& roster = channel.roster();
  ControlPlane& control = *channel.world().control;
  const std::string topic = absl::StrCat("meet ", channel.id());
  for (const GlobalRank member : roster.members()) fingerprint = mix(fingerprint, member.value());
  const std::string terms =
      absl::StrCat(fingerprint, " ", roster.describe(), channel.world().device.is_cuda() ? " on GPUs" : "");

  const GlobalRank lowest = roster.member(lowest_of(roster));
  if (lowest != control.rank()) {
    control.send(lowest, topic, {terms});
    MESHCOMM_ASSIGN_OR_RETURN(auto reply, receive_from(channel, lowest_of(roster), topic, absl::Now() + kCollectorGrace,
                                                       channel.world().timeout));
    if (const absl::Status verdict = decode_status(reply.payload); !verdict.ok()) {
      channel.health().adopt(verdict);
      return channel.health().status();
    }
    return std::move(reply.descriptor);
  }

  absl::StatusOr<FileDescriptor> segment = FileDescriptor();
  if (!channel.spans_hosts()) segment = shm::create_segment(roster.size());
  const absl::Status status =
      segment.ok() ? collect_members(channel, topic, terms) : publish(channel, segment.status());
  for (const GlobalRank member : roster.members()) {
    if (member == lowest) continue;
    if (status.ok()) {
      MESHCOMM_RETURN_IF_ERROR(send_descriptor(control, member, topic, *segment));
    } else {
      // A member that is late has missed the notice.
      control.send(member, topic, {encode_status(status)});
    }
  }
  MESHCOMM_RETURN_IF_ERROR(status);
  return segment;
}

// `members` are those that share the segment.
absl::StatusOr<shm::Membership> map_segment(const WorldContext& world, const FileDescriptor& segment, GroupRank rank,
                                            absl::Span<const GlobalRank> members) {
  shm::Membership membership{.rank = rank, .own_arena = world.arena, .crowded = world.crowded};
  MESHCOMM_ASSIGN_OR_RETURN(membership.segment, shm::SharedMemory::map(segment));
  for (const GlobalRank member : members) membership.arenas.push_back(world.arenas[member.value()]);
  return membership;
}

// A segment for the members on this host, which their leader makes.
absl::StatusOr<shm::Membership> share_local_segment(Channel& channel, const tiered::Topology& topology) {
  const WorldContext& world = channel.world();
  const std::string topic = absl::StrCat("segment ", channel.id());
  std::vector<GlobalRank> members;
  for (const int member : topology.local_members()) members.push_back(channel.roster().member(GroupRank(member)));
  const GroupRank leader(topology.leader_of(topology.own_host()));
  const GroupRank rank = topology.local_rank(topology.rank());

  if (channel.roster().rank() != leader) {
    MESHCOMM_ASSIGN_OR_RETURN(const auto message,
                              receive_from(channel, leader, topic, absl::Now() + kCollectorGrace, world.timeout));
    return map_segment(world, message.descriptor, rank, members);
  }
  MESHCOMM_ASSIGN_OR_RETURN(const FileDescriptor segment, shm::create_segment(static_cast<int>(members.size())));
  for (const GlobalRank member : absl::MakeSpan(members).subspan(1)) {
    MESHCOMM_RETURN_IF_ERROR(send_descriptor(*world.control, member, topic, segment));
  }
  return map_segment(world, segment, rank, members);
}

absl::StatusOr<std::unique_ptr<Communicator>> connect_across_hosts(Channel& channel, uint64_t fingerprint) {
  const Roster& roster = channel.roster();
  std::vector<int> hosts;
  for (const GlobalRank member : roster.members()) hosts.push_back(channel.world().hosts[member.value()]);
  const auto allocate_scratch = [&channel](int64_t bytes) -> absl::StatusOr<std::shared_ptr<void>> {
    absl::StatusOr<std::shared_ptr<void>> scratch = channel.world().allocate_shared(bytes);
    MESHCOMM_RETURN_IF_ERROR(publish(channel, scratch.status()));
    return scratch;
  };
  tiered::Membership membership{.topology = {roster.rank(), hosts},
                                .hub = lowest_of(roster),
                                .attachment = channel.world().post_office->attach(channel),
                                .allocate_scratch = allocate_scratch};
  MESHCOMM_RETURN_IF_ERROR(gather_at_lowest(channel, fingerprint).status());
  if (membership.topology.local_members().size() > 1) {
    MESHCOMM_ASSIGN_OR_RETURN(membership.for_collectives, share_local_segment(channel, membership.topology));
    MESHCOMM_ASSIGN_OR_RETURN(membership.for_sends, share_local_segment(channel, membership.topology));
  }
  return tiered::make_communicator(std::move(membership), channel.health());
}

absl::StatusOr<std::unique_ptr<Communicator>> connect(Channel& channel, uint64_t fingerprint) {
  const Roster& roster = channel.roster();
  if (roster.size() == 1) return nullptr;
  if (channel.spans_hosts()) return connect_across_hosts(channel, fingerprint);
  MESHCOMM_ASSIGN_OR_RETURN(const FileDescriptor segment, gather_at_lowest(channel, fingerprint));
  MESHCOMM_ASSIGN_OR_RETURN(shm::Membership membership,
                            map_segment(channel.world(), segment, roster.rank(), roster.members()));
  return shm::make_communicator(std::move(membership), channel.health());
}

}  // namespace

void survey_hosts(WorldContext& world) {
  const absl::Span<const Member> members = world.control->members();
  const int rank = world.control->rank().value();
  absl::flat_hash_map<std::string, int> lowest_on_host;
  std::set<int> cores;
  for (int member = 0; member < std::ssize(members); ++member) {
    world.hosts.push_back(lowest_on_host.try_emplace(members[member].host_id, member).first->second);
    if (members[member].host_id != members[rank].host_id) continue;
    if (member == rank) world.local_rank = static_cast<int>(world.local_ranks.size());
    world.local_ranks.emplace_back(member);
    cores.insert(members[member].cores.begin(), members[member].cores.end());
  }
  world.crowded = world.local_ranks.size() > cores.size();
}

absl::Status share_arenas(Channel& everyone) {
  return everyone.world().local_ranks.size() == 1 ? absl::OkStatus() : publish(everyone, exchange_arenas(everyone));
}

absl::Status meet(Channel& channel, uint64_t fingerprint) {
  absl::StatusOr<std::unique_ptr<Communicator>> communicator = connect(channel, fingerprint);
  if (!communicator.ok()) return publish(channel, communicator.status());
  if (channel.world().device.is_cuda()) MESHCOMM_RETURN_IF_ERROR(publish(channel, channel.connect_gpus()));
  channel.open(*std::move(communicator));
  return absl::OkStatus();
}

absl::StatusOr<ControlPlane::Message> receive_from(Channel& channel, GroupRank peer, const std::string& topic,
                                                   absl::Time began, absl::Duration timeout) {
  GroupHealth& health = channel.health();
  const absl::Time entered = absl::Now();
  absl::StatusOr<ControlPlane::Message> message;
  for (absl::Time until = absl::InfinitePast(); until < began + timeout;) {
    until = std::min(began + timeout, absl::Now() + absl::Milliseconds(50));
    message =
        channel.world().control->receive(channel.roster().member(peer), topic, until, [&] { return health.status(); });
    if (!absl::IsDeadlineExceeded(message.status()) || health.failed()) break;
    health.note_wait({{peer}, {}, absl::Now() - std::min(began, entered), timeout});
  }
  if (message.ok()) return message;
  if (health.failed()) return health.status();
  if (absl::IsDeadlineExceeded(message.status())) return health.report_timeout({peer}, timeout);
  return health.fail(with_context(message.status(), health.current_call()));
}

}  // namespace meshcomm::internal
