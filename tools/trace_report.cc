// The parties to one operation give it the same number on the same chain, which is how their files are merged.
#include "meshcomm/tools/trace_report.h"

#include <algorithm>
#include <optional>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "meshcomm/core/rank_lists.h"

namespace meshcomm::internal {
namespace {

constexpr size_t kMostLines = 8;

// One rank's part in an operation.
struct Part {
  int rank;
  const TracedCall* call;
  int64_t idle_before;  // How long the rank had been in no call.
};

// A group's collectives, or the messages from one member to another.
struct MergedChain {
  const TracedGroup* group = nullptr;
  std::vector<int> parties;
  bool is_pair = false;
  std::map<uint64_t, std::vector<Part>> operations;
  std::map<int, uint64_t> latest;  // For each party whose file tells how far it came.
};

// Ranks that have the same thing to show, in order of the first.
class Tally {
 public:
  void add(int rank, const std::string& text) {
    const auto [place, is_new] = places_.try_emplace(text, lines_.size());
    if (is_new) lines_.push_back({text, {}});
    lines_[place->second].ranks.emplace_back(rank);
  }

  std::string lines() const {
    std::string text;
    for (size_t index = 0; index < std::min(lines_.size(), kMostLines); ++index) {
      const Line& line = lines_[index];
      absl::StrAppend(&text, line.ranks.size() == 1 ? "  global rank " : "  global ranks ", list_ranks(line.ranks),
                      ": ", absl::StrReplaceAll(line.text, {{"\n", "\n    "}}), "\n");
    }
    if (lines_.size() > kMostLines) absl::StrAppend(&text, "  and ", lines_.size() - kMostLines, " more\n");
    return text;
  }

 private:
  struct Line {
    std::string text;
    std::vector<GlobalRank> ranks;
  };
  std::vector<Line> lines_;
  std::map<std::string, size_t> places_;
};

bool is_unfinished(const TracedCall& call) { return call.failed || call.ended == 0; }
int64_t end_of(const TracedCall& call, const RankTrace& trace) { return call.ended != 0 ? call.ended : trace.written; }

std::map<const TracedCall*, int64_t> idle_times(const RankTrace& trace) {
  std::vector<const TracedCall*> calls;
  for (const TracedGroup& group : trace.groups) {
    for (const TracedCall& call : group.calls) calls.push_back(&call);
  }
  std::stable_sort(calls.begin(), calls.end(), [](const auto* a, const auto* b) { return a->began < b->began; });
  std::map<const TracedCall*, int64_t> idle;
  int64_t busy_until = 0;
  for (const TracedCall* const call : calls) {
    idle[call] = std::max<int64_t>(call->began - busy_until, 0);
    busy_until = std::max(busy_until, end_of(*call, trace));
  }
  return idle;
}

std::vector<MergedChain> merge(const WorldTrace& world) {
  constexpr int kAll = -1;
  std::map<std::tuple<std::string, int, int>, MergedChain> chains;
  std::set<std::pair<std::string, int>> whole;  // The groups of which a rank's file has every call.
  for (const auto& [rank, trace] : world) {
    const std::map<const TracedCall*, int64_t> idle = idle_times(trace);
    for (const TracedGroup& group : trace.groups) {
      bool is_whole = true;
      for (const TracedCall& call : group.calls) {
        const int sender = call.op == "send" ? rank : call.op == "recv" ? call.peer : kAll;
        const int receiver = call.op == "send" ? call.peer : call.op == "recv" ? rank : kAll;
        if (sender != kAll && sender == receiver) continue;
        MergedChain& chain = chains[{group.id, sender, receiver}];
        if (chain.group == nullptr) {
          chain = {&group, sender == kAll ? group.members : std::vector{sender, receiver}, sender != kAll};
        }
        if (!chain.latest.contains(rank) && call.number > 1) is_whole = false;
        chain.latest[rank] = call.number;
        chain.operations[call.number].push_back({rank, &call, idle.at(&call)});
      }
      if (is_whole) whole.emplace(group.id, rank);
    }
  }
  std::vector<MergedChain> merged;
  for (auto& entry : chains) {
    MergedChain& chain = merged.emplace_back(std::move(entry.second));
    for (const int party : chain.parties) {
      if (whole.contains({chain.group->id, party})) chain.latest.try_emplace(party, 0);
    }
  }
  return merged;
}

// ---- where ranks diverged ----

// A rank that is absent from one call may only be held up by another, so the kinds are in order of blame.
enum class Split { different_calls, no_file, absent };

// The files were written at different moments, so being behind is a fault only if someone is held up or it is final.
std::optional<Split> split_at(const WorldTrace& world, const MergedChain& chain, uint64_t number) {
  const std::vector<Part>& parts = chain.operations.at(number);
  bool is_held_up = false;
  for (const Part& part : parts) {
    if (part.call->fingerprint != parts[0].call->fingerprint) return Split::different_calls;
    is_held_up |= is_unfinished(*part.call) || (part.call->on_cuda && !world.at(part.rank).failure.empty());
  }
  if (parts.size() == chain.parties.size()) return std::nullopt;
  std::optional<Split> split;
  for (const int party : chain.parties) {
    if (!world.contains(party)) {
      // Whether a GPU has finished a call is not recorded.
      const bool may_be_stuck = std::any_of(parts.begin(), parts.end(), [&](const Part& part) {
        return is_unfinished(*part.call) || (is_held_up && number == chain.operations.rbegin()->first);
      });
      if (may_be_stuck) return Split::no_file;
    } else if (const auto latest = chain.latest.find(party); latest != chain.latest.end() && latest->second < number) {
      if (is_held_up || world.at(party).closed) split = Split::absent;
    }
  }
  return split;
}

std::string report_divergence(const WorldTrace& world, const std::vector<MergedChain>& chains) {
  const MergedChain* first = nullptr;
  std::tuple<Split, int64_t, uint64_t> earliest;
  for (const MergedChain& chain : chains) {
    for (const auto& [number, parts] : chain.operations) {
      const std::optional<Split> split = split_at(world, chain, number);
      if (!split) continue;
      const std::tuple found(*split, parts[0].call->began, number);
      if (first == nullptr || found < earliest) std::tie(first, earliest) = std::pair(&chain, found);
      break;
    }
  }
  if (first == nullptr) return "The ranks agree on every call that the files hold.\n";

  const uint64_t number = std::get<2>(earliest);
  std::map<int, const TracedCall*> calls;
  for (const Part& part : first->operations.at(number)) calls[part.rank] = part.call;
  Tally tally;
  std::map<std::string, std::string> fingerprints;  // The first for each text.
  for (const int party : first->parties) {
    const auto latest = first->latest.find(party);
    if (const auto found = calls.find(party); found != calls.end()) {
      const TracedCall& call = *found->second;
      const bool only_looks_alike =
          fingerprints.try_emplace(call.text, call.fingerprint).first->second != call.fingerprint;
      tally.add(party, call.text + (only_looks_alike ? ", but for what is not shown or an earlier call" : ""));
    } else if (!world.contains(party)) {
      tally.add(party, "left no file");
    } else {
      tally.add(party, latest != first->latest.end() && latest->second < number ? "did not make it" : "not recorded");
    }
  }
  return absl::StrCat("The ranks first diverge at ", first->is_pair ? "message " : "collective ", number, " on ",
                      first->group->name, ":\n", tally.lines());
}

// ---- the slowest rank ----

// The last to arrive is charged with its lead over the one before. That is capped by how long it had been in no call,
// since it may have been waiting itself, and by how long anyone waited, since the clocks of hosts differ.
std::string report_slowest(const WorldTrace& world, const std::vector<MergedChain>& chains) {
  struct Charge {
    absl::Duration time;
    int64_t calls = 0;
  };
  std::map<int, Charge> charges;
  for (const MergedChain& chain : chains) {
    for (auto [number, parts] : chain.operations) {
      if (parts.size() < 2 || parts.size() != chain.parties.size()) continue;
      std::sort(parts.begin(), parts.end(), [](const Part& a, const Part& b) { return a.call->began > b.call->began; });
      int64_t waited = parts[0].call->on_cuda ? INT64_MAX : 0;
      for (const Part& part : absl::MakeSpan(parts).subspan(1)) {
        waited = std::max(waited, end_of(*part.call, world.at(part.rank)) - part.call->began);
      }
      const int64_t delay = std::min({parts[0].call->began - parts[1].call->began, parts[0].idle_before, waited});
      if (delay <= 0) continue;
      charges[parts[0].rank].time += absl::Nanoseconds(delay);
      ++charges[parts[0].rank].calls;
    }
  }
  const auto slowest = std::max_element(charges.begin(), charges.end(),
                                        [](const auto& a, const auto& b) { return a.second.time < b.second.time; });
  if (slowest == charges.end()) return "No rank kept another waiting in a call that both made.\n";
  absl::Duration total;
  for (const auto& entry : charges) total += entry.second.time;
  const auto shown = [](absl::Duration time) { return absl::FormatDuration(absl::Ceil(time, absl::Microseconds(1))); };
  return absl::StrCat("The slowest is global rank ", slowest->first, " on ", world.at(slowest->first).host,
                      ". It came last to ", slowest->second.calls, slowest->second.calls == 1 ? " call" : " calls",
                      ", and caused ", shown(slowest->second.time), " of the ", shown(total), " of delay.\n");
}

std::string last_call_of(const RankTrace& trace) {
  std::string text = "none";
  int64_t latest = -1;
  for (const TracedGroup& group : trace.groups) {
    if (group.calls.empty() || group.calls.back().began < latest) continue;
    const TracedCall& call = group.calls.back();
    latest = call.began;
    text = absl::StrCat(call.failed       ? "failed in "
                        : call.ended == 0 ? "still in "
                        : call.on_cuda    ? "queued "
                                          : "finished ",
                        call.text, " on ", group.name);
  }
  return text;
}

}  // namespace

std::string report_trace(const WorldTrace& world) {
  const RankTrace& any = world.begin()->second;
  std::string text =
      absl::StrCat("World ", any.world, " of ", any.size, any.size == 1 ? " rank" : " ranks", ", written ",
                   absl::FormatTime("%F %T %Z", absl::FromUnixNanos(any.written), absl::UTCTimeZone()), "\n");
  std::vector<GlobalRank> missing;
  for (int rank = 0; rank < any.size && missing.size() < kMostLines; ++rank) {
    if (!world.contains(rank)) missing.emplace_back(rank);
  }
  if (const size_t count = any.size - world.size(); count > 0) {
    absl::StrAppend(&text, "No file from global rank", count == 1 ? " " : "s ", list_ranks(missing),
                    count > missing.size() ? absl::StrCat(" and ", count - missing.size(), " more") : "",
                    ". A rank that is killed or stopped writes none.\n");
  }

  Tally failures;
  Tally last_calls;
  for (const auto& [rank, trace] : world) {
    if (!trace.failure.empty()) failures.add(rank, trace.failure);
    last_calls.add(rank, last_call_of(trace));
  }
  if (const std::string lines = failures.lines(); !lines.empty()) absl::StrAppend(&text, "\nFailures:\n", lines);
  const std::vector<MergedChain> chains = merge(world);
  return absl::StrCat(text, "\n", report_divergence(world, chains), "\n", report_slowest(world, chains),
                      "\nLast calls:\n", last_calls.lines());
}

}  // namespace meshcomm::internal
