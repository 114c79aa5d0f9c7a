#include <meshcomm/meshcomm.h>

#include <iostream>

namespace {

using namespace meshcomm;

absl::Status shard_and_gather() {
  MESHCOMM_ASSIGN_OR_RETURN(const World world, World::from_env());
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, {{"tp", -1}}));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor values, Tensor::from_vector<int>({0, 1, 2, 3, 4}, {5}));
  MESHCOMM_ASSIGN_OR_RETURN(const DTensor shards, DTensor::distribute(values, mesh, {Shard{0}}));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor whole, shards.full_tensor());
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<int> gathered, whole.to_vector<int>());
  if (world.rank() == GlobalRank(world.size() - 1)) {
    std::cout << world.size() << " ranks:";
    for (const int value : gathered) std::cout << " " << value;
    std::cout << "\n";
  }
  return world.close();
}

}  // namespace

int main() {
  const absl::Status status = shard_and_gather();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
