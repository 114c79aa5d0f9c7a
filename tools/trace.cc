// `meshcomm trace`: its flags, and finding the files.
#include <algorithm>
#include <fstream>
#include <iostream>

#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/tools/flags.h"
#include "meshcomm/tools/trace_report.h"

namespace meshcomm::internal {
namespace {

void complain(const absl::Status& problem) { std::cerr << "meshcomm trace: " << problem.message() << "\n"; }

// Oldest first. A file that cannot be read is named and left out, since the others still tell much.
absl::StatusOr<std::vector<WorldTrace>> read_worlds(const std::string& directory, bool& all_were_read) {
  std::map<std::pair<std::string, int>, WorldTrace> by_name;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator file(directory, error), end; !error && file != end;
       file.increment(error)) {
    if (!is_trace_file_name(file->path().filename())) continue;
    absl::StatusOr<RankTrace> trace = read_trace(file->path());
    if (!trace.ok()) {
      complain(trace.status());
      all_were_read = false;
    } else if (RankTrace& kept = by_name[{trace->world, trace->size}][trace->rank]; trace->written >= kept.written) {
      kept = *std::move(trace);
    }
  }
  if (error) return resource_error("read the directory " + directory, error.value());
  if (by_name.empty()) {
    return absl::NotFoundError(directory + " holds no trace. Ranks write theirs to the directory in MESHCOMM_TRACE.");
  }
  std::vector<WorldTrace> worlds;
  worlds.reserve(by_name.size());
  for (auto& entry : by_name) worlds.push_back(std::move(entry.second));
  std::stable_sort(worlds.begin(), worlds.end(), [](const WorldTrace& a, const WorldTrace& b) {
    return a.begin()->second.written < b.begin()->second.written;
  });
  return worlds;
}

absl::Status show_trace(const std::string& directory, const std::optional<std::string>& timeline, bool& all_were_read) {
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<WorldTrace> worlds, read_worlds(directory, all_were_read));
  for (const WorldTrace& world : worlds) std::cout << (&world == worlds.data() ? "" : "\n") << report_trace(world);
  std::cout << std::flush;
  if (!timeline) return absl::OkStatus();
  std::ofstream out(*timeline);
  if (out) write_timeline(worlds, out);
  return out.flush() ? absl::OkStatus() : resource_error("write " + *timeline);
}

}  // namespace

int trace_main(int argc, char** argv) {
  CLI::App app(
      "Merges the files that ranks wrote under MESHCOMM_TRACE, and says where they diverged and which was slowest.",
      "meshcomm trace");
  std::string directory;
  std::optional<std::string> timeline;
  app.add_option("DIR", directory, "The directory, which is searched with those below it")->required();
  app.add_option("--perfetto", timeline, "Also write a timeline that Perfetto opens")->type_name("FILE");
  if (const std::optional<int> exit_code = parse_flags(app, argc, argv)) return *exit_code;

  bool all_were_read = true;
  const absl::Status shown = show_trace(directory, timeline, all_were_read);
  if (!shown.ok()) complain(shown);
  return shown.ok() && all_were_read ? 0 : 1;
}

}  // namespace meshcomm::internal
