#include "meshcomm/collectives/side_work.h"

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/collectives/set_up.h"
#include "meshcomm/collectives/world_state.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/work_state.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {

SideWork& SideWork::of(const ProcessGroup& group) { return GroupAccess::channel(group)->owner().side_work(); }

absl::StatusOr<Work> SideWork::start(const ProcessGroup& group, std::function<absl::Status()> task) {
  const auto failure_seen = std::make_shared<std::atomic<bool>>(false);
  auto work = std::make_shared<HostWork>(failure_seen);
  auto run = [work, task = std::move(task)]() mutable {
    absl::Status result = std::exchange(task, nullptr)();  // What it holds is freed before anyone hears of its end.
    work->finish(result);
    return result;
  };
  const std::scoped_lock lock(mutex_);
  if (finished_) return absl::FailedPreconditionError("the world is closed.");
  tasks_.push_back({GroupAccess::channel(group)->id(), std::async(std::launch::async, std::move(run)), failure_seen});
  return Work(std::move(work));
}

void SideWork::await(const ProcessGroup& group) {
  const Channel& channel = *GroupAccess::channel(group);
  if (channel.world().fork.in_child()) return;  // The threads are the parent's.
  std::unique_lock lock(mutex_);
  const std::vector<Task> tasks = tasks_;
  lock.unlock();
  for (const Task& task : tasks) {
    if (task.channel == channel.id()) task.result.wait();
  }
  lock.lock();
  std::erase_if(failures_, [](const Task& task) { return task.failure_seen->load(); });
  std::erase_if(tasks_, [&](const Task& task) {
    if (task.result.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    if (task.result.get().ok() || *task.failure_seen) return true;
    channel.world().log.write(LogLevel::warning, task.result.get().ToString());
    failures_.push_back(task);
    return true;
  });
}

absl::Status SideWork::finish() {
  std::unique_lock lock(mutex_);
  finished_ = true;
  std::vector<Task> tasks = failures_;
  tasks.insert(tasks.end(), tasks_.begin(), tasks_.end());
  lock.unlock();
  absl::Status unseen;
  for (const Task& task : tasks) {
    const absl::Status& result = task.result.get();
    if (!*task.failure_seen) unseen.Update(result);
  }
  return unseen;
}

SideLink::SideLink(const ProcessGroup& group, uint64_t nonce, std::optional<absl::Duration> timeout)
    : world_(GroupAccess::channel(group)->world()),
      work_(SideWork::of(group)),
      members_(group.members().begin(), group.members().end()),
      is_first_(group.rank() == GroupRank(0)),
      topic_(absl::StrCat("side ", nonce)),
      timeout_(timeout.value_or(world_.timeout)) {}

std::string SideLink::name_of(int member) const { return world_.control->describe(members_[member]); }

absl::StatusOr<std::string> SideLink::consult(const absl::StatusOr<std::string>& mine,
                                              absl::FunctionRef<Texts(Texts)> decide) {
  const absl::Status own = with_context(mine.status(), world_.control->describe(world_.control->rank()));
  const absl::Time deadline = absl::Now() + timeout_;
  if (!is_first_) {
    send(0, own.ok() ? mine : own);
    absl::StatusOr<std::string> reply = receive(0, deadline + kCollectorGrace);
    if (absl::IsDeadlineExceeded(reply.status())) send(0, reply);
    return reply;
  }
  absl::Status failure = own;
  std::vector<std::string> texts = {mine.value_or("")};
  for (int member = 1; member < std::ssize(members_); ++member) {
    absl::StatusOr<std::string> text = receive(member, deadline);
    failure.Update(text.status());
    texts.push_back(std::move(text).value_or(""));
  }
  // If this member was the slow one, the others have given up since they reported, and must not be contradicted.
  for (int member = 1; member < std::ssize(members_) && failure.ok(); ++member) {
    const auto later = world_.control->receive(members_[member], topic_, absl::Now(), [] { return absl::OkStatus(); });
    if (later.ok()) failure = Decoder(later->payload).status();
  }
  Texts replies = decide(failure.ok() ? Texts(std::move(texts)) : failure);
  for (int member = 1; member < std::ssize(members_); ++member) {
    send(member, replies.ok() ? absl::StatusOr<std::string>(std::exchange((*replies)[member], {})) : replies.status());
  }
  if (!replies.ok()) return replies.status();
  return std::move(replies->front());
}

void SideLink::send(int member, const absl::StatusOr<std::string>& text) {
  world_.control->send(members_[member], topic_, {Encoder().status(text.status()).text(text.value_or("")).take()});
}

absl::StatusOr<std::string> SideLink::receive(int member, absl::Time deadline) {
  const absl::StatusOr<ControlPlane::Message> message =
      world_.control->receive(members_[member], topic_, deadline, [this] { return aborted(); });
  if (absl::IsDeadlineExceeded(message.status()) && aborted().ok()) {
    return absl::DeadlineExceededError(
        absl::StrCat(world_.control->describe(world_.control->rank()), " waited ", absl::FormatDuration(timeout_),
                     " for ", name_of(member),
                     " to do its part. If that rank or its disk is only slow, raise the timeout (MESHCOMM_TIMEOUT)."));
  }
  MESHCOMM_RETURN_IF_ERROR(message.status());
  Decoder decoder(message->payload);
  MESHCOMM_RETURN_IF_ERROR(decoder.status());
  return decoder.text();
}

}  // namespace meshcomm::internal
