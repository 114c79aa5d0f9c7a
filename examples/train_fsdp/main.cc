// Fully sharded data-parallel training that can be killed at any moment, and resumed on any number of ranks:
//
//   meshcomm run -n 4 --max-restarts 3 train_fsdp run/ 1000
//
// Between steps each rank keeps only its shard of the parameters and of Adam's state. A step gathers the parameters,
// finds the gradient of this rank's samples, reduces the gradients into shards, and updates the shards.
#include <iostream>

#include "absl/strings/numbers.h"
#include "common/program.h"
#include "meshcomm/meshcomm.h"
#include "network.h"

namespace train_fsdp {
namespace {

using namespace meshcomm;
using std::filesystem::path;

constexpr int kStepsBetweenSaves = 100;

// This rank's part of an entry. Every rank is in the mesh, so it has one.
Tensor local(const StateDict& state, const std::string& name) { return *std::get<DTensor>(state.at(name)).to_local(); }

// All that a checkpoint holds. These are shapes with no storage, until they receive values.
absl::StatusOr<StateDict> describe_state(const DeviceMesh& mesh) {
  StateDict state;
  for (const auto& [name, shape] : parameter_shapes()) {
    for (const std::string& entry : {name, name + ".mean", name + ".square"}) {
      MESHCOMM_ASSIGN_OR_RETURN(state[entry], DTensor::meta(mesh, {Shard{0}}, shape, DType::float32));
    }
  }
  return state;
}

// Rank 0 makes the first values, and each rank receives its shards of them.
absl::Status initialise(const World& world, StateDict& state) {
  StateDict whole;
  if (world.rank() == GlobalRank(0)) {
    for (const auto& [name, shape] : parameter_shapes()) {
      const std::vector<float> values = initial_values(shape);
      MESHCOMM_ASSIGN_OR_RETURN(whole[name], Tensor::from_vector(values, shape));
      MESHCOMM_ASSIGN_OR_RETURN(whole[name + ".mean"], Tensor::from_vector(std::vector<float>(values.size()), shape));
      whole[name + ".square"] = whole[name + ".mean"];
    }
  }
  MESHCOMM_ASSIGN_OR_RETURN(const Transfer scatter, Transfer::create(world.group(), whole, state));
  return scatter.run();
}

// Fills `state` from the last checkpoint, whatever mesh saved it, or else anew. Gives the number of steps done.
absl::StatusOr<int> resume(const World& world, const path& directory, StateDict& state, std::ostream& out) {
  const absl::StatusOr<path> last = checkpoint::latest(world.group(), directory);
  if (absl::IsNotFound(last.status())) {
    MESHCOMM_RETURN_IF_ERROR(initialise(world, state));
    return 0;
  }
  MESHCOMM_RETURN_IF_ERROR(last.status());
  MESHCOMM_ASSIGN_OR_RETURN(checkpoint::Loaded loaded, checkpoint::load(world.group(), *last, state));
  int step = 0;
  if (!absl::SimpleAtoi(loaded.metadata["step"], &step)) return absl::DataLossError(last->string() + " has no step.");
  out << "resumed after step " << step << " on " << world.size() << " ranks\n" << std::flush;
  return step;
}

absl::Status train(const World& world, const path& directory, int steps, std::ostream& out) {
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, {{"fsdp", -1}}));
  MESHCOMM_ASSIGN_OR_RETURN(const ProcessGroup group, mesh.group("fsdp"));
  MESHCOMM_ASSIGN_OR_RETURN(StateDict state, describe_state(mesh));
  MESHCOMM_ASSIGN_OR_RETURN(const int steps_done, resume(world, directory, state, out));

  // A rank's gradient is one term of the batch's, which is what Partial says.
  StateDict gathered, terms, reduced;
  Tensors weights, gradients;
  for (const auto& [name, shape] : parameter_shapes()) {
    MESHCOMM_ASSIGN_OR_RETURN(gathered[name], DTensor::meta(mesh, {Replicate{}}, shape, DType::float32));
    MESHCOMM_ASSIGN_OR_RETURN(terms[name], DTensor::empty(mesh, {Partial{}}, shape, DType::float32));
    MESHCOMM_ASSIGN_OR_RETURN(reduced[name], DTensor::meta(mesh, {Shard{0}}, shape, DType::float32));
    weights[name] = local(gathered, name);
    gradients[name] = local(terms, name);
  }
  // Planned once, as one all-gather and one reduce-scatter. A larger model would have a pair for each layer.
  MESHCOMM_ASSIGN_OR_RETURN(const Transfer gather, Transfer::create(group, state, gathered));
  MESHCOMM_ASSIGN_OR_RETURN(const Transfer reduce, Transfer::create(group, terms, reduced));

  std::optional<Work> saving;
  for (int step = steps_done + 1; step <= steps; ++step) {
    MESHCOMM_RETURN_IF_ERROR(gather.run());
    float loss = backpropagate(weights, gradients, step, group.rank().value(), group.size());
    MESHCOMM_RETURN_IF_ERROR(reduce.run());
    for (const auto& [name, weight] : weights) {
      adam(local(state, name), local(reduced, name), local(state, name + ".mean"), local(state, name + ".square"),
           step);
    }
    if (step % kStepsBetweenSaves != 0 && step != steps) continue;

    MESHCOMM_ASSIGN_OR_RETURN(const Tensor total, Tensor::view(&loss, {}, DType::float32, Device::cpu()));
    MESHCOMM_RETURN_IF_ERROR(group.all_reduce(total));
    out << "step " << step << ": loss " << loss << '\n' << std::flush;
    // Training goes on while the files are written.
    if (saving) MESHCOMM_RETURN_IF_ERROR(saving->wait());
    const std::string number = std::to_string(step);
    MESHCOMM_ASSIGN_OR_RETURN(saving,
                              checkpoint::start_save(group, directory / ("step-" + number), state, {{"step", number}}));
  }
  return saving ? saving->wait() : absl::OkStatus();
}

}  // namespace
}  // namespace train_fsdp

int main(int argc, char** argv) {
  int steps = 0;
  if (argc != 3 || !absl::SimpleAtoi(argv[2], &steps) || steps < 1) {
    std::cerr << "usage: train_fsdp DIRECTORY STEPS\n"
                 "Trains until STEPS steps (1 or more) are done, going on from the last checkpoint in DIRECTORY.\n";
    return 2;
  }
  const auto body = [&](const meshcomm::World& world, std::ostream& out) {
    return train_fsdp::train(world, argv[1], steps, out);
  };
  // The arithmetic in network.cc is plain C++.
  return examples::run_on_every_rank("train_fsdp", {.device = meshcomm::Device::cpu()}, body);
}
