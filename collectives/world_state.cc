#include "meshcomm/collectives/world_state.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "meshcomm/collectives/closing.h"
#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/collectives/nvtx_range.h"
#include "meshcomm/collectives/set_up.h"
#include "meshcomm/collectives/trace_writer.h"
#include "meshcomm/core/cuda/device_choice.h"
#include "meshcomm/core/errors.h"

namespace meshcomm::internal {
namespace {

// How long a program that was told of a loss has to make another call.
constexpr std::chrono::milliseconds kStrandedAfter(300);
constexpr char kStranded[] = " has made no call since a failure: ";

constexpr char kAborted[] = " aborted the world";

bool is_abort(const absl::Status& cause) {
  return absl::EndsWith(cause.message().substr(0, cause.message().find(": ")), kAborted);
}

std::string notice_of_abort(const absl::Status& cause) {
  return ControlMessage{Subject::world_aborted, 0, encode_status(cause)}.encode();
}

void add(Traffic& total, const Traffic& more) {
  total.bytes_sent += more.bytes_sent;
  total.bytes_received += more.bytes_received;
  total.collectives += more.collectives;
  total.point_to_point += more.point_to_point;
}

}  // namespace

absl::Status forked_child_error(const char* action) {
  return absl::FailedPreconditionError(absl::StrCat("a forked child cannot ", action, " its parent's world."));
}

WorldState::WorldState(std::unique_ptr<ControlPlane> control, const Settings& settings)
    : context_{.settings = settings,
               .timeout = settings.timeout,
               .log = Log(control->rank(), settings.log),
               .control = std::move(control)} {
  survey_hosts(context_);
  if (!settings.trace_directory.empty()) context_.trace = std::make_shared<TraceWriter>(context_);
  context_.marks_for_nsight = NvtxRange::is_wanted();
}

absl::StatusOr<std::shared_ptr<WorldState>> WorldState::create(std::unique_ptr<ControlPlane> control,
                                                               const Settings& settings, const WorldOptions& options) {
  const auto destroy = [](WorldState* state) {
    if (state->context_.fork.in_child()) return;
    // A tensor's owner may hold the last handle, and a task cannot wait for itself.
    if (TaskQueue::is_in_task()) return std::thread([state] { delete state; }).detach();
    delete state;
  };
  std::shared_ptr<WorldState> state(new WorldState(std::move(control), settings), destroy);
  if (options.allocator != nullptr) state->allocator_ = *options.allocator;
  WorldContext& world = state->context_;
  std::vector<GlobalRank> all;
  all.reserve(world.hosts.size());
  for (int rank = 0; rank < std::ssize(world.hosts); ++rank) all.emplace_back(rank);
  MESHCOMM_ASSIGN_OR_RETURN(state->everyone_, state->add_channel(all, "the world group"));
  MESHCOMM_ASSIGN_OR_RETURN(state->transfers_, state->add_channel(all, "the channel between meshes"));

  WorldState* const self = state.get();  // The handlers end in its destructor.
  world.control->start(
      {[self](GlobalRank from, const std::string& notice) { self->on_notice(from, notice); },
       [self](GlobalRank from, const std::string& question) { return self->on_question(from, question); }});

  Channel& everyone = *state->everyone_;
  const absl::StatusOr<Device> device = choose_device(options.device, world.settings, world.local_rank,
                                                      static_cast<int>(world.local_ranks.size()), world.log);
  if (const absl::Status status = device.ok() && world.trace ? world.trace->prepare() : device.status(); !status.ok()) {
    return everyone.show(everyone.health().fail(with_context(status, world.control->describe(world.control->rank()))));
  }
  world.device = *device;
  MESHCOMM_RETURN_IF_ERROR(everyone.show(share_arenas(everyone)));
  MESHCOMM_RETURN_IF_ERROR(everyone.show(meet(everyone, 0)));
  MESHCOMM_RETURN_IF_ERROR(state->transfers_->show(meet(*state->transfers_, 0)));
  world.log.write(LogLevel::info, absl::StrCat("joined a world of ", all.size(), ", ", world.local_ranks.size(),
                                               " on this host, using ", to_string(world.device)));
  return state;
}

// A failure was logged when it struck.
WorldState::~WorldState() { close().IgnoreError(); }

absl::StatusOr<Channel*> WorldState::add_channel(std::vector<GlobalRank> members, std::string name) {
  if (context_.fork.in_child()) return forked_child_error("make a group in");
  MESHCOMM_ASSIGN_OR_RETURN(Roster roster, Roster::create(std::move(members), context_.control->rank(),
                                                          static_cast<int>(context_.hosts.size()), std::move(name)));
  // A sum ignores the order, so that members who disagree about it still meet and are told.
  uint64_t set = 0;
  for (const GlobalRank member : roster.members()) set += mix(mix(0, member.value()), 0);

  const std::scoped_lock lock(mutex_);
  if (context_.closed) {
    return absl::FailedPreconditionError(absl::StrCat("making ", roster.describe(), ": the world is closed."));
  }
  MESHCOMM_RETURN_IF_ERROR(aborted_);
  ++other_calls_;
  const uint64_t id = mix(set, groups_made_[set]++);
  return (channels_[id] = std::make_shared<Channel>(*this, context_, std::move(roster), id)).get();
}

absl::StatusOr<std::shared_ptr<Channel>> WorldState::new_channel(std::vector<GlobalRank> members, std::string name,
                                                                 uint64_t fingerprint) {
  MESHCOMM_ASSIGN_OR_RETURN(Channel* const channel, add_channel(std::move(members), std::move(name)));
  std::shared_ptr<Channel> handle(channel, [world = shared_from_this()](Channel* dropped) { world->drop(dropped); });
  MESHCOMM_RETURN_IF_ERROR(channel->show(meet(*channel, fingerprint)));
  return handle;
}

void WorldState::keep_failure(Channel& channel) {
  if (channel.health().failed())
    failures_.push_back({channel.id(), channel.health().status(), channel.health().seen()});
}

void WorldState::drop(Channel* channel) {
  if (context_.fork.in_child()) return;
  std::vector<std::shared_ptr<Channel>> finished;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  if (context_.closed) return;
  channel->retire_after_started_work();
  dropped_.push_back(channel);
  std::erase_if(dropped_, [&](Channel* dropped) {
    if (!dropped->try_retire()) return false;
    keep_failure(*dropped);
    add(traffic_of_dropped_, dropped->traffic());
    other_calls_ += dropped->recorder().count();
    finished.push_back(std::move(channels_.extract(dropped->id()).mapped()));
    return true;
  });
}

std::vector<std::shared_ptr<Channel>> WorldState::all_channels() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Channel>> channels;
  channels.reserve(channels_.size());
  for (const auto& entry : channels_) channels.push_back(entry.second);
  return channels;
}

Traffic WorldState::traffic() {
  Traffic total;
  for (const auto& channel : all_channels()) add(total, channel->traffic());
  const std::scoped_lock lock(mutex_);
  add(total, traffic_of_dropped_);
  return total;
}

void WorldState::fail_all(const absl::Status& cause) {
  {
    const std::scoped_lock lock(mutex_);
    aborted_.Update(cause);
    for (const auto& entry : channels_) entry.second->health().adopt(cause);
  }
  side_work_.abort(cause);
  context_.control->interrupt();
}

void WorldState::abort(const absl::Status& cause) {
  if (context_.fork.in_child()) return;
  if (context_.closed) return fail_all(cause);
  ControlPlane& control = *context_.control;
  control.note_failure();
  const absl::Status named = with_context(cause, control.describe(control.rank()) + kAborted);
  const std::string notice = notice_of_abort(named);
  for (const GlobalRank member : everyone_->roster().members()) {
    if (member != control.rank()) control.notify(member, notice);
  }
  fail_all(named);
  everyone_->show(named).IgnoreError();
}

absl::Status WorldState::close() {
  if (context_.fork.in_child()) return forked_child_error("close");
  absl::Status unseen;
  std::call_once(closing_, [&] {
    unseen = side_work_.finish();
    if (!unseen.ok()) context_.log.write(LogLevel::error, unseen.ToString());
    {
      const std::scoped_lock lock(mutex_);
      context_.closed = true;
    }
    const std::vector<std::shared_ptr<Channel>> channels = all_channels();
    const Closing closing(channels, context_.timeout);
    std::vector<Channel*> undecided;
    for (const auto& channel : channels) {
      channel->await_calls();
      // A peer may fail because this rank leaves. The lock keeps that news from changing a result that is known.
      const std::scoped_lock lock(mutex_);
      const bool is_settled = channel->retire();
      // Freeing a communicator on a GPU can still fail.
      if (!is_settled || channel->cuda_path() != nullptr) undecided.push_back(channel.get());
    }
    for (const auto& channel : channels) closing.finish(*channel);
    for (const auto step : {&CudaPath::disconnect, &CudaPath::free_resources}) {
      for (const auto& channel : channels) {
        if (CudaPath* const path = channel->cuda_path()) (path->*step)();
      }
    }
    if (context_.trace) {
      context_.trace->write_soon();
      context_.trace->flush();
    }
    // The goodbye could overtake an aborter's own notice, and a peer would then report a lost rank in its place.
    context_.control->leave(context_.first_cause.get(), abort_to_pass_on());
    if (context_.trace) context_.trace->flush();  // A peer may have asked for another write until now.

    const std::scoped_lock lock(mutex_);
    for (Channel* const channel : undecided) keep_failure(*channel);
    // One cause, an abort for instance, may have struck several groups.
    for (const Failure& failure : failures_) {
      const auto showed_it = [&](const Failure& other) { return *other.seen && other.cause == failure.cause; };
      if (std::none_of(failures_.begin(), failures_.end(), showed_it)) unseen.Update(failure.cause);
    }
  });
  return unseen;
}

std::string WorldState::abort_to_pass_on() {
  const std::scoped_lock lock(mutex_);
  return is_abort(aborted_) ? notice_of_abort(aborted_) : "";
}

uint64_t WorldState::calls_made() const {
  uint64_t calls = other_calls_;
  for (const auto& entry : channels_) calls += entry.second->recorder().count();
  return calls;
}

void WorldState::note_failed_call(const absl::Status& failure) {
  // An abort reaches the groups one by one, and a peer may pass it on first. The caller's next call must find it too.
  if (is_abort(failure)) fail_all(failure);
  if (context_.trace) context_.trace->flush();
  if (!is_loss_of_rank(failure)) return;
  context_.was_shown_a_loss = true;
  // The first rank in a chain of waits has had its time, and the others' must not add up.
  const bool is_relayed = absl::StrContains(failure.message(), kStranded);
  const std::string self = context_.control->describe(context_.control->rank());
  const std::scoped_lock lock(mutex_);
  if (stranding_ && stranding_->calls == calls_made()) return;
  stranding_ = {is_relayed ? failure : absl::UnavailableError(absl::StrCat(self, kStranded, failure.message())),
                calls_made(),
                std::chrono::steady_clock::now() + (is_relayed ? std::chrono::milliseconds(0) : kStrandedAfter)};
}

void WorldState::answer_knock(GlobalRank from, uint64_t channel) {
  if (!stranding_ || stranding_->calls != calls_made() || std::chrono::steady_clock::now() < stranding_->from) return;
  const auto found = channels_.find(channel);
  if (found == channels_.end()) {
    return context_.control->notify(
        from, ControlMessage{Subject::group_failed, channel, encode_status(stranding_->cause)}.encode());
  }
  // A call that began before the failure may still be under way.
  CudaPath* const path = found->second->cuda_path();
  if (found->second->is_executing() || (path != nullptr && !path->activity().empty())) return;
  GroupHealth& health = found->second->health();
  if (health.fail(stranding_->cause) == stranding_->cause) health.seen()->store(true);
}

void WorldState::on_notice(GlobalRank from, const std::string& bytes) {
  const ControlMessage notice = ControlMessage::decode(bytes);
  if (notice.subject == Subject::letter) return context_.post_office->deliver(from, notice.channel, notice.body);
  if (notice.subject == Subject::world_aborted) return fail_all(decode_status(notice.body));
  if (notice.subject == Subject::write_trace) return context_.trace ? context_.trace->write_soon() : void();
  const std::scoped_lock lock(mutex_);
  if (notice.subject == Subject::knock) return answer_knock(from, notice.channel);
  const auto found = channels_.find(notice.channel);
  if (found == channels_.end()) return;
  GroupHealth& health = found->second->health();
  if (notice.subject != Subject::call_refused) {
    health.adopt(decode_status(notice.body));
  } else if (const auto home = channels_.find(RefusalLedger::channel_of(notice.body)); home != channels_.end()) {
    const absl::Status cause = home->second->refusals().hear(notice.body);
    if (!cause.ok()) health.fail(cause).IgnoreError();
  }
}

std::string WorldState::on_question(GlobalRank from, const std::string& bytes) {
  const ControlMessage question = ControlMessage::decode(bytes);
  const std::scoped_lock lock(mutex_);
  if (question.subject == Subject::activity) {
    Activity activity{.failure = std::string(context_.first_cause.get().message())};
    for (const auto& entry : channels_) entry.second->add_to(activity);
    return activity.encode();
  }
  const auto found = channels_.find(question.channel);
  if (question.subject == Subject::group_status) {
    if (found != channels_.end() && found->second->health().failed())
      return encode_status(found->second->health().status());
    // The asker may not yet have had the notice that made this rank drop the group.
    for (const Failure& failure : failures_) {
      if (failure.channel == question.channel) return encode_status(failure.cause);
    }
    // A rank that leaves a sound group after a failure in another is not the culprit.
    if (!context_.first_cause.is_set()) return "";
    return encode_status(
        absl::UnavailableError(absl::StrCat(context_.control->describe(context_.control->rank()),
                                            " left after an earlier failure: ", context_.first_cause.get().message())));
  }
  if (found == channels_.end()) return "";
  Channel& channel = *found->second;
  if (question.subject == Subject::audit) {
    CudaPath* const path = channel.cuda_path();
    return path ? path->answer(channel.roster().find(from).value_or(GroupRank(0)), question.body) : "";
  }
  const Chain paired = question.subject == Subject::sends_to_asker ? Chain::sends : Chain::receives;
  return channel.health().history(question.subject == Subject::collectives ? Chain::collectives : paired,
                                  channel.roster().find(from).value_or(GroupRank(0)));
}

}  // namespace meshcomm::internal
