#include "meshcomm/collectives/flight_recorder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace meshcomm::internal {
namespace {

int64_t nanoseconds_since_1970() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

}  // namespace

FlightRecorder::FlightRecorder(bool is_timed) : is_timed_(is_timed) { remember_at_least(is_timed ? 4095 : 63); }

void FlightRecorder::remember_at_least(size_t operations) {
  const std::scoped_lock lock(mutex_);
  grow(operations);
}

// A reader cannot trust the place that is written next, so there is one to spare.
void FlightRecorder::grow(size_t operations) {
  if (operations < ring_.size()) return;
  std::vector<Entry> ring(std::bit_ceil(operations + 1));
  std::vector<Times> times(is_timed_ ? ring.size() : 0);
  const uint64_t mask = ring.size() - 1;
  oldest_ = std::max(oldest_, count() - std::min<uint64_t>(count(), ring_.size()));
  for (uint64_t index = oldest_; index < count(); ++index) {
    for (size_t word = 0; word < kWords; ++word)
      ring[index & mask].words[word] = ring_[index & mask_].words[word].load();
    if (is_timed_) times[index & mask] = times_[index & mask_];
  }
  ring_ = std::move(ring);
  times_ = std::move(times);
  mask_ = mask;
}

void FlightRecorder::begin(absl::Span<const CallRecord> batch) {
  if (batch.size() == 1 && !is_timed_) return note(batch[0]);
  const std::scoped_lock lock(mutex_);
  grow(2 * batch.size());  // A peer may ask about the batch before this one.
  batch_first_ = count();
  batch_end_ = batch_first_ + batch.size();
  for (const CallRecord& record : batch) note(record);
  if (!is_timed_) return;
  const int64_t now = nanoseconds_since_1970();
  for (uint64_t index = batch_first_; index < batch_end_; ++index) times_[index & mask_] = {now};
}

void FlightRecorder::join_latest(size_t operations) {
  const std::scoped_lock lock(mutex_);
  batch_end_ = count();
  batch_first_ = batch_end_ - operations;
}

void FlightRecorder::end(bool failed) {
  if (!is_timed_) return;
  const int64_t now = nanoseconds_since_1970();
  const std::scoped_lock lock(mutex_);
  for (uint64_t index = batch_first_; index < batch_end_; ++index) {
    times_[index & mask_].ended = now;
    times_[index & mask_].failed = failed;
  }
}

std::vector<CallRecord> FlightRecorder::read(uint64_t first, uint64_t end) const {
  std::vector<CallRecord> records;
  for (uint64_t index = std::max({first, oldest_, end - std::min(end, mask_)}); index < end; ++index) {
    std::array<uint64_t, kWords> words{};
    for (size_t word = 0; word < kWords; ++word) {
      words[word] = ring_[index & mask_].words[word].load(std::memory_order_acquire);
    }
    const bool intact = count() < index + ring_.size();
    if (intact) records.push_back(std::bit_cast<CallRecord>(words));
  }
  return records;
}

std::vector<CallRecord> FlightRecorder::records() const {
  const std::scoped_lock lock(mutex_);
  return read(0, count());
}

std::vector<CallRecord> FlightRecorder::latest_call() const {
  const std::scoped_lock lock(mutex_);
  const uint64_t end = count();
  return read(end == batch_end_ ? batch_first_ : end - 1, end);
}

std::vector<FlightRecorder::TimedRecord> FlightRecorder::timed_records() const {
  const std::scoped_lock lock(mutex_);
  const std::vector<CallRecord> records = read(0, count());
  std::vector<TimedRecord> timed;
  timed.reserve(records.size());
  uint64_t index = count() - records.size();
  for (const CallRecord& record : records) timed.push_back({record, times_[index++ & mask_]});
  return timed;
}

std::string describe(const CallRecord& record, const Roster& roster) {
  std::vector<std::string> details;
  if (record.kind != OpKind::barrier) {
    const Dims shape(record.shape, std::min<int>(record.dims, CallRecord::kDims));
    details.push_back(absl::StrCat(to_string(static_cast<DType>(record.dtype)), "[", absl::StrJoin(shape, ","),
                                   record.dims > CallRecord::kDims ? ",...]" : "]", record.on_cuda ? " on cuda" : ""));
  }
  if (record.uneven) details.emplace_back("uneven");
  if (is_reduction(record.kind)) details.push_back(to_string(static_cast<ReduceOp>(record.reduce)));
  if (has_root(record.kind) || is_point_to_point(record.kind)) {
    const char* const role = has_root(record.kind) ? "root " : record.kind == OpKind::send ? "to " : "from ";
    details.push_back(absl::StrCat(role, to_string(roster.member(GroupRank(record.peer)))));
  }
  if (record.label_bytes > 0) {
    const std::string label = absl::Utf8SafeCEscape(absl::string_view(record.label, record.label_bytes));
    details.push_back(absl::StrCat("label \"", record.label_is_cut ? "..." : "", label, "\""));
  }
  std::string text = absl::StrCat(name_of(record.kind), "(", absl::StrJoin(details, ", "), ")");
  if (record.origin != nullptr) absl::StrAppend(&text, " for ", record.origin);
  if (record.refusals > 0) {
    absl::StrAppend(&text, ", after ", record.refusals, record.refusals == 1 ? " refused call" : " refused calls");
  }
  return text;
}

}  // namespace meshcomm::internal
