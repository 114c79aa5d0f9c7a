#include "meshcomm/collectives/flight_recorder.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace meshcomm::internal {

std::vector<CallRecord> FlightRecorder::records() const {
  const uint64_t end = noted_.load(std::memory_order_acquire);
  std::vector<CallRecord> records;
  for (uint64_t index = end - std::min<uint64_t>(end, kRecords); index < end; ++index) {
    std::array<uint64_t, kWords> words{};
    for (size_t word = 0; word < kWords; ++word)
      words[word] = ring_[index % kRecords][word].load(std::memory_order_acquire);
    const bool intact = noted_.load(std::memory_order_acquire) < index + kRecords;
    if (intact) records.push_back(std::bit_cast<CallRecord>(words));
  }
  return records;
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
