#include <algorithm>
#include <ostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/json_text.h"
#include "meshcomm/tools/trace_report.h"

namespace meshcomm::internal {
namespace {

std::string microseconds(int64_t nanoseconds) {
  return absl::StrCat(nanoseconds / 1000, ".", absl::Dec(nanoseconds % 1000, absl::kZeroPad3));
}

int64_t first_moment(const std::vector<WorldTrace>& worlds) {
  int64_t first = INT64_MAX;
  for (const WorldTrace& world : worlds) {
    for (const auto& [rank, trace] : world) {
      for (const TracedGroup& group : trace.groups) {
        for (const TracedCall& call : group.calls) first = std::min(first, call.began);
      }
    }
  }
  return first;
}

class TimelineWriter {
 public:
  TimelineWriter(std::ostream& out, int64_t origin) : out_(out), origin_(origin) {}

  void add_rank(const RankTrace& trace, bool names_world) {
    process_ = ++thread_;
    add_name("process_name", absl::StrCat("global rank ", trace.rank, " on ", trace.host,
                                          names_world ? " in world " + trace.world : ""));
    for (const TracedGroup& group : trace.groups) {
      if (group.calls.empty()) continue;
      ++thread_;
      add_name("thread_name", group.name);
      // The operations of a batch have the same times, and make one slice.
      for (auto first = group.calls.begin(); first != group.calls.end();) {
        const auto end =
            std::find_if(first, group.calls.end(), [&](const TracedCall& call) { return call.began != first->began; });
        add_slice(*first, end - first - 1, trace.written);
        first = end;
      }
    }
  }

 private:
  std::ostream& begin_event(const char* phase, const std::string& name) {
    return out_ << std::exchange(separator_, ",\n") << R"({"ph":")" << phase << R"(","name":)" << json_string(name)
                << R"(,"pid":)" << process_ << R"(,"tid":)" << thread_;
  }

  void add_name(const char* kind, const std::string& name) {
    begin_event("M", kind) << R"(,"args":{"name":)" << json_string(name) << "}}";
  }

  void add_slice(const TracedCall& call, int64_t more, int64_t written) {
    const int64_t end = std::max(call.began, call.ended != 0 ? call.ended : written);
    const char* const outcome = call.failed       ? "failed"
                                : call.ended == 0 ? "unfinished"
                                : call.on_cuda    ? "queued"
                                                  : "done";
    begin_event("X", more > 0 ? absl::StrCat(call.text, " and ", more, " more") : call.text)
        << R"(,"ts":)" << microseconds(call.began - origin_) << R"(,"dur":)" << microseconds(end - call.began)
        << R"(,"args":{"number":)" << call.number << R"(,"outcome":")" << outcome << R"("}})";
  }

  std::ostream& out_;
  const int64_t origin_;
  int64_t process_ = 0, thread_ = 0;  // From one count, as a kernel gives them.
  const char* separator_ = "\n";
};

}  // namespace

void write_timeline(const std::vector<WorldTrace>& worlds, std::ostream& out) {
  out << R"({"displayTimeUnit":"ns","traceEvents":[)";
  TimelineWriter writer(out, first_moment(worlds));
  for (const WorldTrace& world : worlds) {
    for (const auto& [rank, trace] : world) writer.add_rank(trace, worlds.size() > 1);
  }
  out << "\n]}\n";
}

}  // namespace meshcomm::internal
