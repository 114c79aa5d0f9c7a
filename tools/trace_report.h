// What `meshcomm trace` makes of the ranks' files.
#pragma once

#include <iosfwd>
#include <map>
#include <string>
#include <vector>

#include "meshcomm/collectives/trace_file.h"

namespace meshcomm::internal {

// The files of one world, by global rank. There is at least one.
using WorldTrace = std::map<int, RankTrace>;

// Its failures, where its ranks diverged, which was slowest, and what each did last.
std::string report_trace(const WorldTrace& world);

// In Chrome's trace event format, which Perfetto opens: a process for each rank, with a thread for each group.
void write_timeline(const std::vector<WorldTrace>& worlds, std::ostream& out);

}  // namespace meshcomm::internal
