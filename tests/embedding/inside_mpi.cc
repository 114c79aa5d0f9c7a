// An MPI program that makes a world of each half of its ranks, numbered backwards, and goes on using MPI beside it.
#include <mpi.h>

#include <iostream>

#include "meshcomm/meshcomm.h"

namespace {

using namespace meshcomm;

absl::Status sum_both_ways(MPI_Comm team, float mine) {
  int rank = 0, size = 0;
  MPI_Comm_rank(team, &rank);
  MPI_Comm_size(team, &size);
  const auto share = [&](std::string text) {
    int length = static_cast<int>(text.size());
    MPI_Bcast(&length, 1, MPI_INT, 0, team);
    text.resize(length);
    MPI_Bcast(text.data(), length, MPI_CHAR, 0, team);
    return text;
  };
  MESHCOMM_ASSIGN_OR_RETURN(const World world,
                            World::connect(share, GlobalRank(rank), size, {.device = Device::cpu()}));

  float by_mpi = 0;
  MPI_Allreduce(&mine, &by_mpi, 1, MPI_FLOAT, MPI_SUM, team);
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor sum, Tensor::view(&mine, {}, DType::float32, Device::cpu()));
  MESHCOMM_RETURN_IF_ERROR(world.group().all_reduce(sum));
  if (mine != by_mpi || world.rank() != GlobalRank(rank)) return absl::InternalError("the world is not MPI's team.");
  return world.close();
}

}  // namespace

int main(int argc, char** argv) {
  int level = 0, rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm team = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &team);
  if (const absl::Status status = sum_both_ways(team, static_cast<float>(1 << rank)); !status.ok()) {
    std::cerr << status << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
