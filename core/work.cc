#include "meshcomm/core/work.h"

#include "meshcomm/core/errors.h"
#include "meshcomm/core/work_state.h"

namespace meshcomm {

bool Work::done() const { return !state_ || state_->done(); }

absl::Status Work::wait() const { return state_ ? state_->wait() : internal::empty_handle_error("Work"); }

absl::Status Work::wait_on(Stream stream) const {
  return state_ ? state_->wait_on(stream) : internal::empty_handle_error("Work");
}

namespace internal {

absl::Status forked_waiter_error() {
  return absl::FailedPreconditionError("a forked child cannot wait for its parent's work.");
}

Work finished_work() {
  struct Finished final : WorkState {
    bool done() override { return true; }
    absl::Status wait() override { return absl::OkStatus(); }
    absl::Status wait_on(Stream) override { return wait(); }
  };
  static auto* const finished = new Finished;  // Never freed, since a caller's static Work may outlive ours.
  return Work({std::shared_ptr<void>(), finished});
}

void HostWork::finish(absl::Status result) {
  const std::scoped_lock lock(mutex_);
  result_ = std::move(result);
  finished_.notify_all();
}

bool HostWork::done() {
  if (fork_.in_child()) return true;
  const std::scoped_lock lock(mutex_);
  return result_.has_value();
}

absl::Status HostWork::wait() {
  if (fork_.in_child()) return forked_waiter_error();
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [this] { return result_.has_value(); });
  if (!result_->ok()) *failure_seen_ = true;
  return *result_;
}

}  // namespace internal
}  // namespace meshcomm
