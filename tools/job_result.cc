#include "meshcomm/tools/job_result.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "meshcomm/rendezvous/wire.h"

namespace meshcomm::internal {
namespace {

std::string describe_exit(const Exit& exit) {
  return exit.signal == 0 ? absl::StrCat("exited with code ", exit.code) : "was killed by " + name_signal(exit.signal);
}

std::string count_ranks(size_t count) { return absl::StrCat(count, count == 1 ? " rank" : " ranks"); }

}  // namespace

std::string name_signal(int signal) {
  const char* const name = sigabbrev_np(signal);
  return name == nullptr ? absl::StrCat("signal ", signal) : absl::StrCat("SIG", name);
}

const RankFailure& JobResult::first_failure() const {
  return *std::min_element(failures.begin(), failures.end(), [&](const RankFailure& left, const RankFailure& right) {
    return dropped_at.at(left.rank) < dropped_at.at(right.rank);
  });
}

int JobResult::exit_code() const {
  if (!failures.empty()) {
    const Exit& exit = first_failure().exit;
    return exit.signal == 0 ? exit.code : 128 + exit.signal;
  }
  if (stopped_ranks == 0 && interruption.empty()) return 0;
  return signal == 0 ? 1 : 128 + signal;
}

std::string JobResult::describe() const {
  if (failures.empty() && interruption.empty()) {
    return absl::StrCat("got ", name_signal(signal), ", and stopped ", count_ranks(stopped_ranks), ".");
  }
  std::vector<std::string> sentences;
  if (!interruption.empty()) sentences.push_back(interruption);
  if (!failures.empty()) {
    const RankFailure& first = first_failure();
    sentences.push_back(absl::StrCat(interruption.empty() ? "" : "Here, ", "rank ", first.rank, " (pid ", first.pid,
                                     first.host_name.empty() ? "" : " on ", first.host_name, ") failed first: it ",
                                     describe_exit(first.exit), "."));
  }
  if (failures.size() > 1) sentences.push_back(count_ranks(failures.size() - 1) + " failed after it.");
  if (stopped_ranks > 0) sentences.push_back("Stopped " + count_ranks(stopped_ranks) + ".");
  return absl::StrJoin(sentences, " ");
}

std::string JobResult::encode() const {
  Encoder fields;
  fields.number(stopped_ranks).number(failures.size());
  for (const auto& [rank, pid, exit, host_name] : failures) {
    fields.number(rank).number(pid).number(exit.code).number(exit.signal).text(host_name);
  }
  fields.number(dropped_at.size());
  for (const auto& [rank, time] : dropped_at) fields.number(rank).number(time);
  return fields.take();
}

void JobResult::add_encoded(std::string_view bytes) {
  Decoder fields(bytes);
  const auto next = [&] { return static_cast<int>(fields.number()); };
  stopped_ranks += next();
  for (int left = next(); left > 0 && fields.ok(); --left) {
    failures.push_back({next(), next(), {next(), next()}, fields.text()});
  }
  for (int left = next(); left > 0 && fields.ok(); --left) {
    int64_t& earliest = dropped_at.try_emplace(next(), INT64_MAX).first->second;
    earliest = std::min<int64_t>(earliest, fields.number(INT64_MAX));
  }
}

}  // namespace meshcomm::internal
