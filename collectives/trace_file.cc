#include "meshcomm/collectives/trace_file.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "meshcomm/core/errors.h"

namespace meshcomm::internal {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TracedCall, op, peer, number, fingerprint, text, on_cuda, failed, began, ended)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TracedGroup, id, name, members, calls)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankTrace, world, rank, size, host, written, closed, failure, groups)

namespace {

using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr char kSuffix[] = ".meshcomm-trace.json";
constexpr uintmax_t kLargestFile = 256 << 20;

std::string dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

bool is_consistent(const RankTrace& trace) {
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < trace.size; };
  const auto is_sound = [&](const TracedCall& call) {
    const bool has_peer = call.op == "send" || call.op == "recv";
    return (!has_peer || is_rank(call.peer)) && call.began >= 0 && call.ended >= 0;
  };
  return is_rank(trace.rank) && trace.written >= 0 &&
         std::all_of(trace.groups.begin(), trace.groups.end(), [&](const TracedGroup& group) {
           return std::all_of(group.members.begin(), group.members.end(), is_rank) &&
                  std::all_of(group.calls.begin(), group.calls.end(), is_sound);
         });
}

}  // namespace

bool is_trace_file_name(const std::string& name) { return name.ends_with(kSuffix); }

absl::Status write_trace(const RankTrace& trace, const std::filesystem::path& directory) {
  Json document = trace;
  document["version"] = kVersion;
  const std::string file = directory / absl::StrCat(trace.world, "-rank", trace.rank, kSuffix);
  const std::string partial = file + ".partial";
  if (std::ofstream(partial) << dump(document) << '\n'
                             << std::flush &&
      std::rename(partial.c_str(), file.c_str()) == 0) {
    return absl::OkStatus();
  }
  absl::Status error = resource_error("write " + file);
  std::remove(partial.c_str());
  return error;
}

absl::StatusOr<RankTrace> read_trace(const std::filesystem::path& file) {
  const auto damaged = [&](const std::string& how) {
    return absl::DataLossError(absl::StrCat(file.string(), " is damaged: ", how, "."));
  };
  std::error_code error;
  const uintmax_t bytes = std::filesystem::file_size(file, error);
  if (error) return resource_error("read " + file.string(), error.value());
  if (bytes > kLargestFile) return absl::ResourceExhaustedError(file.string() + " is past the limit of 256 MiB.");
  std::ifstream in(file);
  if (!in) return resource_error("read " + file.string());
  try {
    const Json document = Json::parse(in);
    if (const int version = document.at("version").get<int>(); version != kVersion) {
      return absl::FailedPreconditionError(absl::StrCat(file.string(), " has format version ", version,
                                                        ", and this meshcomm reads version ", kVersion, "."));
    }
    RankTrace trace = document.get<RankTrace>();
    if (!is_consistent(trace)) return damaged("a rank or a time is out of range");
    return trace;
  } catch (const Json::exception& problem) {
    return damaged(problem.what());
  }
}

}  // namespace meshcomm::internal
