// What the examples share: the --mesh flag, and one error message for a whole job.
#pragma once

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "meshcomm/meshcomm.h"

namespace examples {

// The dims pp and tp, in the order given. One that is left out has size 1.
absl::StatusOr<std::vector<meshcomm::MeshDim>> pipeline_dims(const std::string& text, int world_size);

// Joins the job, calls `body` and returns the exit code. `out` is standard output on rank 0, and goes nowhere on the
// others. A failure that all ranks return is printed once.
using Body = std::function<absl::Status(const meshcomm::World& world, std::ostream& out)>;
int run_on_every_rank(const char* name, const meshcomm::WorldOptions& options, const Body& body);

}  // namespace examples
