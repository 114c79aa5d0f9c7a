#include "meshcomm/collectives/trace_writer.h"

#include <unistd.h>

#include "absl/time/clock.h"
#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/collectives/trace_file.h"
#include "meshcomm/collectives/world_context.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/hash.h"

namespace meshcomm::internal {
namespace {

constexpr size_t kRemovedGroupsKept = 16;

std::string hex(uint64_t value) { return absl::StrCat(absl::Hex(value, absl::kZeroPad16)); }

// Rank 0's socket has a random name, but a world of one has no socket.
std::string name_of_world(const ControlPlane& control) {
  const uint64_t alone = control.members().size() == 1 ? mix(getpid(), absl::GetCurrentTimeNanos()) : 0;
  return hex(hash_text(control.members()[0].socket_name) + alone);
}

// The program may change its working directory later.
std::string absolute_path(const std::string& path) {
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(path, error);
  return error ? path : absolute.string();
}

TracedCall traced(const FlightRecorder::TimedRecord& timed, const Roster& roster) {
  const CallRecord& record = timed.record;
  return {.op = name_of(record.kind),
          .peer = is_point_to_point(record.kind) ? roster.member(GroupRank(record.peer)).value() : -1,
          .number = record.number,
          .fingerprint = hex(record.fingerprint),
          .text = describe(record, roster),
          .on_cuda = record.on_cuda,
          .failed = timed.times.failed,
          .began = timed.times.began,
          .ended = timed.times.ended};
}

}  // namespace

TraceWriter::TraceWriter(const WorldContext& world)
    : world_(world),
      directory_(absolute_path(world.settings.trace_directory)),
      world_name_(name_of_world(*world.control)) {}

absl::Status TraceWriter::prepare() const {
  std::error_code error;
  std::filesystem::create_directories(directory_, error);
  if (!error && access(directory_.c_str(), W_OK | X_OK) != 0) error.assign(errno, std::generic_category());
  if (!error) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("MESHCOMM_TRACE is \"", world_.settings.trace_directory,
                                                 "\", where no file can be written: ", error.message(), "."));
}

void TraceWriter::add_group(uint64_t id, const Roster& roster, const FlightRecorder& recorder) {
  const std::scoped_lock lock(mutex_);
  live_[id] = {&roster, &recorder};
}

void TraceWriter::remove_group(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  const LiveGroup group = live_.extract(id).mapped();
  removed_.push_back({id, *group.roster, group.recorder->timed_records()});
  if (removed_.size() > kRemovedGroupsKept) removed_.pop_front();
}

void TraceWriter::write_soon() {
  const std::scoped_lock lock(mutex_);  // So that a flush() which follows finds the task.
  if (!std::exchange(is_due_, true))
    thread_.push([this] {
      write();
      return absl::OkStatus();
    });
}

void TraceWriter::alert_all_ranks() {
  if (has_alerted_.exchange(true)) return;
  ControlPlane& control = *world_.control;
  for (int rank = 0; rank < std::ssize(control.members()); ++rank) {
    if (GlobalRank(rank) != control.rank())
      control.notify(GlobalRank(rank), ControlMessage{Subject::write_trace}.encode());
  }
}

void TraceWriter::write() {
  const ControlPlane& control = *world_.control;
  std::unique_lock lock(mutex_);
  is_due_ = false;
  RankTrace trace{.world = world_name_,
                  .rank = control.rank().value(),
                  .size = static_cast<int>(control.members().size()),
                  .host = control.members()[control.rank().value()].host_name,
                  .closed = world_.closed,
                  .failure = std::string(world_.first_cause.get().message())};
  std::deque<GroupCopy> groups = removed_;
  for (const auto& [id, group] : live_) groups.push_back({id, *group.roster, group.recorder->timed_records()});
  lock.unlock();

  trace.written = absl::GetCurrentTimeNanos();
  for (const GroupCopy& copy : groups) {
    TracedGroup& group = trace.groups.emplace_back(TracedGroup{hex(copy.id), copy.roster.describe()});
    for (const GlobalRank member : copy.roster.members()) group.members.push_back(member.value());
    for (const FlightRecorder::TimedRecord& record : copy.records) group.calls.push_back(traced(record, copy.roster));
  }
  if (const absl::Status status = write_trace(trace, directory_); !status.ok()) {
    world_.log.write(LogLevel::warning, absl::StrCat("MESHCOMM_TRACE: ", status.message()));
  }
}

}  // namespace meshcomm::internal
