#include "meshcomm/collectives/wait_graph.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "meshcomm/collectives/control_messages.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {
namespace {

// Every rank of a large job may be asking at once, and each that is asked costs a link.
constexpr size_t kMostAskedAtOnce = 8, kMostAsked = 256;
constexpr size_t kMostLines = 12;

class WaitGraph {
 public:
  WaitGraph(ControlPlane& control, const Activity& own) : control_(control) { answers_.emplace(control.rank(), own); }

  // Goes one wait further, and returns those that it asked.
  std::vector<GlobalRank> follow(absl::Span<const GlobalRank> waiters, absl::Duration patience) {
    std::vector<GlobalRank> asked;
    for (const GlobalRank waiter : waiters) {
      if (!answers_.at(waiter).ok()) return {};  // It is the one to blame, and has cost enough time.
      for (const Activity::Need& need : answers_.at(waiter)->needs) {
        const bool is_new = !answers_.contains(need.rank) && std::count(asked.begin(), asked.end(), need.rank) == 0;
        if (is_new && asked.size() < kMostAskedAtOnce && answers_.size() < kMostAsked) asked.push_back(need.rank);
      }
    }
    const std::vector<absl::StatusOr<std::string>> answers =
        control_.ask(asked, ControlMessage{Subject::activity}.encode(), absl::Now() + patience);
    for (size_t index = 0; index < asked.size(); ++index) {
      if (answers[index].ok()) {
        answers_.emplace(asked[index], Activity::decode(*answers[index], std::ssize(control_.members())));
      } else {
        answers_.emplace(asked[index], answers[index].status());
      }
    }
    return asked;
  }

  std::string line_about(GlobalRank rank) const {
    const absl::StatusOr<Activity>& answer = answers_.at(rank);
    if (absl::IsUnavailable(answer.status())) return std::string(answer.status().message());
    const std::string name = control_.describe(rank);
    if (!answer.ok()) return name + ", which does not answer: it may be stopped, or its host cut off";
    std::string line = answer->calls.empty()
                           ? name + ", which is not in any call"
                           : absl::StrCat(name, ", which is in ", absl::StrJoin(answer->calls, " and in "));
    if (answer->needs.empty() && !answer->failure.empty())
      absl::StrAppend(&line, ", after a failure: ", answer->failure);
    return line;
  }

  // A line for each wait of a cycle, starting with the lowest rank. Empty if there is no deadlock.
  std::vector<std::string> deadlock() const {
    for (const auto& [waiter, answer] : answers_) {
      if (!answer.ok()) continue;
      for (const Activity::Need& need : answer->needs) {
        const Activity* const other = activity_of(need.rank);
        if (other == nullptr || std::count(other->tickets.begin(), other->tickets.end(), need.ticket) > 0) continue;
        if (std::vector<std::string> lines = cycle_through({waiter, &need}); !lines.empty()) return lines;
      }
    }
    return {};
  }

 private:
  struct Edge {
    GlobalRank waiter;
    const Activity::Need* need;
  };

  const Activity* activity_of(GlobalRank rank) const {
    const auto found = answers_.find(rank);
    return found != answers_.end() && found->second.ok() ? &*found->second : nullptr;
  }

  // The shortest, by a breadth-first search.
  std::vector<std::string> cycle_through(Edge first) const {
    std::map<GlobalRank, Edge> reached_by = {{first.need->rank, first}};
    std::vector<GlobalRank> queue = {first.need->rank};
    for (size_t next = 0; next < queue.size() && !reached_by.contains(first.waiter); ++next) {
      const Activity* const activity = activity_of(queue[next]);
      if (activity == nullptr) continue;
      for (const Activity::Need& need : activity->needs) {
        if (reached_by.try_emplace(need.rank, Edge{queue[next], &need}).second) queue.push_back(need.rank);
      }
    }
    if (!reached_by.contains(first.waiter)) return {};

    std::vector<std::string> lines;
    GlobalRank awaited = first.waiter;
    do {
      const Edge edge = reached_by.at(awaited);
      lines.push_back(absl::StrCat(control_.describe(edge.waiter), " waits for global rank ", awaited.value(), " in ",
                                   edge.need->call));
      awaited = edge.waiter;
    } while (awaited != first.waiter);
    std::reverse(lines.begin(), lines.end());
    return lines;
  }

  ControlPlane& control_;
  std::map<GlobalRank, absl::StatusOr<Activity>> answers_;
};

// The end of a long list stays, since that is where the culprit is.
void append_lines(std::string& text, std::vector<std::string> lines) {
  if (const size_t count = lines.size(); count > kMostLines) {
    lines.erase(lines.begin() + 3, lines.end() - kMostAskedAtOnce);
    lines.insert(lines.begin() + 3, absl::StrCat("... ", count - lines.size(), " more ..."));
  }
  for (const std::string& line : lines) absl::StrAppend(&text, "\n  ", absl::StrReplaceAll(line, {{"\n", "\n    "}}));
}

}  // namespace

std::string Activity::encode() const {
  Encoder fields;
  fields.text(failure).number(calls.size()).number(tickets.size()).number(needs.size());
  for (const std::string& call : calls) fields.text(call);
  for (const uint64_t ticket : tickets) fields.number(ticket);
  for (const Need& need : needs) fields.number(need.rank.value()).number(need.ticket).text(need.call);
  return fields.take();
}

Activity Activity::decode(const std::string& bytes, int world_size) {
  Decoder fields(bytes);
  Activity activity{.failure = fields.text()};
  activity.calls.resize(fields.number(bytes.size()));
  activity.tickets.resize(fields.number(bytes.size()));
  const size_t needs = fields.number(bytes.size());
  for (std::string& call : activity.calls) call = fields.text();
  for (uint64_t& ticket : activity.tickets) ticket = fields.number(UINT64_MAX);
  while (activity.needs.size() < needs) {
    activity.needs.push_back({GlobalRank(fields.number(world_size - 1)), fields.number(UINT64_MAX), fields.text()});
  }
  return activity;
}

WaitReport explain_wait(ControlPlane& control, const Activity& own, size_t unlisted, absl::Duration patience) {
  WaitGraph graph(control, own);
  std::vector<std::string> direct, indirect;
  for (std::vector<GlobalRank> ranks = {control.rank()}; !ranks.empty();) {
    std::vector<std::string>& lines = direct.empty() ? direct : indirect;
    ranks = graph.follow(ranks, patience);
    for (const GlobalRank rank : ranks) lines.push_back(graph.line_about(rank));
  }
  if (unlisted > 0) direct.push_back(absl::StrCat("and ", unlisted, " more"));

  WaitReport report;
  append_lines(report.lines, std::move(direct));
  if (!indirect.empty()) report.lines += "\nand through them for";
  append_lines(report.lines, std::move(indirect));
  std::vector<std::string> cycle = graph.deadlock();
  report.is_deadlock = !cycle.empty();
  if (report.is_deadlock) report.lines += "\nThis is a deadlock:";
  append_lines(report.lines, std::move(cycle));
  return report;
}

}  // namespace meshcomm::internal
