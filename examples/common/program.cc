#include "common/program.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace examples {

using namespace meshcomm;

absl::StatusOr<std::vector<MeshDim>> pipeline_dims(const std::string& text, int world_size) {
  MESHCOMM_ASSIGN_OR_RETURN(std::vector<MeshDim> dims, parse_mesh(absl::AsciiStrToLower(text)));
  double ranks = 1;  // Negative if a size is left open.
  for (const MeshDim& dim : dims) {
    if (dim.name != "pp" && dim.name != "tp") {
      return absl::InvalidArgumentError(
          absl::StrCat("--mesh ", text, " has a dim \"", dim.name, "\". Name only pp and tp, as in pp=2,tp=4."));
    }
    ranks *= dim.size;
  }
  if (ranks > 0 && ranks != world_size) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the mesh %s has %.0f ranks, and this job has %d. Use `meshcomm run -n %.0f`, or another --mesh.", text, ranks,
        world_size, ranks));
  }
  for (const char* name : {"pp", "tp"}) {
    const auto named = [&](const MeshDim& dim) { return dim.name == name; };
    if (std::none_of(dims.begin(), dims.end(), named)) dims.push_back({name, 1});
  }
  return dims;
}

int run_on_every_rank(const char* name, const WorldOptions& options, const Body& body) {
  const auto print = [&](const absl::Status& failure) {
    std::cerr << absl::StrCat(name, ": ", failure.message(), "\n");
  };
  // Joining comes first, so that even a mistake in the flags is reported once.
  const absl::StatusOr<World> world = World::from_env(options);
  if (!world.ok()) {
    print(world.status());
    return 1;
  }
  const bool speaks = world->rank() == GlobalRank(0);
  std::ostream out(speaks ? std::cout.rdbuf() : nullptr);
  absl::Status status = body(*world, out);
  if (status.ok()) status = world->close();
  if (status.ok()) return 0;

  // Rank 0 speaks for all the ranks that have failed with it. They wait for it, because the first exit ends the job.
  if (speaks) print(status);
  if (world->group().barrier({.timeout = absl::Seconds(10), .label = "failed"}).ok()) return 1;
  if (!speaks) print(status);
  world->abort(status);
  return 1;
}

}  // namespace examples
