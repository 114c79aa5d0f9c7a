// One side of the tests that exchange checkpoints with other programs, under a launcher.
//
//   checkpoint_exchange FROM TO PLACEMENTS [NAME=OTHER...]
//
// It loads FROM with every matrix placed as PLACEMENTS over all ranks, ties each NAME to OTHER, and saves it as TO.
#include <iostream>

#include "meshcomm/meshcomm.h"

namespace meshcomm {
namespace {

absl::Status exchange(const std::vector<std::string>& arguments) {
  MESHCOMM_ASSIGN_OR_RETURN(const World world, World::from_env());
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, {{"all", world.size()}}));
  MESHCOMM_ASSIGN_OR_RETURN(const Placements placements, parse_placements(arguments.at(2)));
  MESHCOMM_ASSIGN_OR_RETURN(StateDict state, checkpoint::describe(arguments.at(0)));
  for (auto& [name, entry] : state) {
    const Tensor whole = std::get<Tensor>(entry);
    if (whole.shape().size() != 2) continue;
    MESHCOMM_ASSIGN_OR_RETURN(entry, DTensor::meta(mesh, placements, whole.shape(), whole.dtype()));
  }
  MESHCOMM_RETURN_IF_ERROR(checkpoint::load(world.group(), arguments.at(0), state).status());
  for (const std::string& tie : absl::MakeSpan(arguments).subspan(3)) {
    state[tie.substr(0, tie.find('='))] = state.at(tie.substr(tie.find('=') + 1));
  }
  MESHCOMM_RETURN_IF_ERROR(checkpoint::save(world.group(), arguments.at(1), state, {{"step", "7"}}));
  return world.close();
}

}  // namespace
}  // namespace meshcomm

int main(int argc, char** argv) {
  const absl::Status status = meshcomm::exchange({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
