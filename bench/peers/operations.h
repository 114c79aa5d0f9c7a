// Each operation that bench/compare times, as a user of MPI and a user of meshcomm would write it.
#pragma once

#include <meshcomm/meshcomm.h>
#include <mpi.h>

#include "meshcomm/core/status_macros.h"

namespace meshcomm::bench {

// Counts are of floats.
struct MpiCall {
  void *in, *out;
  int piece, whole, root, rank, size;
};

struct Operation {
  enum class Buffers { one, two, piece_in, piece_out };

  const char* name;
  Buffers buffers;
  bool only_root_has_input;
  void (*by_mpi)(const MpiCall&);
  absl::Status (*by_meshcomm)(const ProcessGroup&, const Tensor& in, const Tensor& out, GroupRank root);
};

// Round a ring of `size`, with no division to be timed along with the call.
constexpr int after(int rank, int size) { return rank + 1 == size ? 0 : rank + 1; }
constexpr int before(int rank, int size) { return (rank == 0 ? size : rank) - 1; }

// The root sends to the next rank, which is the next root. At 2 ranks a call is half a round trip.
inline void send_by_mpi(const MpiCall& call) {
  const int next = after(call.root, call.size);
  if (call.rank == call.root) MPI_Send(call.in, call.whole, MPI_FLOAT, next, 0, MPI_COMM_WORLD);
  if (call.rank == next) MPI_Recv(call.out, call.whole, MPI_FLOAT, call.root, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

inline absl::Status send_by_meshcomm(const ProcessGroup& group, const Tensor& in, const Tensor& out, GroupRank root) {
  const GroupRank rank = group.rank(), next(after(root.value(), group.size()));
  if (rank == root) return group.send(in, next);
  return rank == next ? group.recv(out, root) : absl::OkStatus();
}

// Every rank sends to the next and receives from the one before.
inline void sendrecv_by_mpi(const MpiCall& call) {
  MPI_Sendrecv(call.in, call.whole, MPI_FLOAT, after(call.rank, call.size), 0, call.out, call.whole, MPI_FLOAT,
               before(call.rank, call.size), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

inline absl::Status sendrecv_by_meshcomm(const ProcessGroup& group, const Tensor& in, const Tensor& out, GroupRank) {
  const int rank = group.rank().value(), size = group.size();
  MESHCOMM_ASSIGN_OR_RETURN(const Work work, group.start({op::Send{in, GroupRank(after(rank, size))},
                                                          op::Recv{out, GroupRank(before(rank, size))}}));
  return work.wait();
}

inline constexpr Operation kOperations[] = {
    {"broadcast", Operation::Buffers::one, true,
     [](const MpiCall& call) { MPI_Bcast(call.in, call.whole, MPI_FLOAT, call.root, MPI_COMM_WORLD); },
     [](const auto& group, const auto& in, const auto&, auto root) { return group.broadcast(in, root); }},
    {"all_gather", Operation::Buffers::piece_in, false,
     [](const MpiCall& call) {
       MPI_Allgather(call.in, call.piece, MPI_FLOAT, call.out, call.piece, MPI_FLOAT, MPI_COMM_WORLD);
     },
     [](const auto& group, const auto& in, const auto& out, auto) { return group.all_gather(in, out); }},
    {"all_reduce", Operation::Buffers::one, false,
     [](const MpiCall& call) { MPI_Allreduce(MPI_IN_PLACE, call.in, call.whole, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); },
     [](const auto& group, const auto& in, const auto&, auto) { return group.all_reduce(in); }},
    {"reduce_scatter", Operation::Buffers::piece_out, false,
     [](const MpiCall& call) {
       MPI_Reduce_scatter_block(call.in, call.out, call.piece, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
     },
     [](const auto& group, const auto& in, const auto& out, auto) { return group.reduce_scatter(in, out); }},
    {"all_to_all", Operation::Buffers::two, false,
     [](const MpiCall& call) {
       MPI_Alltoall(call.in, call.piece, MPI_FLOAT, call.out, call.piece, MPI_FLOAT, MPI_COMM_WORLD);
     },
     [](const auto& group, const auto& in, const auto& out, auto) { return group.all_to_all(in, out); }},
    {"reduce", Operation::Buffers::two, false,
     [](const MpiCall& call) {
       MPI_Reduce(call.in, call.out, call.whole, MPI_FLOAT, MPI_SUM, call.root, MPI_COMM_WORLD);
     },
     [](const auto& group, const auto& in, const auto& out, auto root) {
       return group.run(op::Reduce{in, out, root});
     }},
    {"gather", Operation::Buffers::piece_in, false,
     [](const MpiCall& call) {
       MPI_Gather(call.in, call.piece, MPI_FLOAT, call.out, call.piece, MPI_FLOAT, call.root, MPI_COMM_WORLD);
     },
     [](const auto& group, const auto& in, const auto& out, auto root) {
       return group.run(op::Gather{in, out, root});
     }},
    {"scatter", Operation::Buffers::piece_out, true,
     [](const MpiCall& call) {
       MPI_Scatter(call.in, call.piece, MPI_FLOAT, call.out, call.piece, MPI_FLOAT, call.root, MPI_COMM_WORLD);
     },
     [](const auto& group, const auto& in, const auto& out, auto root) {
       return group.run(op::Scatter{in, out, root});
     }},
    {"send", Operation::Buffers::one, true, send_by_mpi, send_by_meshcomm},
    {"sendrecv", Operation::Buffers::two, false, sendrecv_by_mpi, sendrecv_by_meshcomm},
};

}  // namespace meshcomm::bench
