// A plain model of every operation. Inputs come from a seed, so each rank can work out what it must receive.
#pragma once

#include <random>

#include "meshcomm/backends/flat_op.h"
#include "meshcomm/collectives/world.h"

namespace meshcomm::test {

using internal::OpKind;

// `send` stands for a ring of sends and recvs in one batch.
inline constexpr OpKind kDataOps[] = {OpKind::broadcast,  OpKind::all_reduce,     OpKind::reduce,
                                      OpKind::all_gather, OpKind::reduce_scatter, OpKind::all_to_all,
                                      OpKind::gather,     OpKind::scatter,        OpKind::send};

enum class Memory { plain, world, mixed };
enum class Strides { row_major, transposed, narrowed, mixed };

struct Trial {
  OpKind kind = OpKind::broadcast;
  int64_t rows = 1, columns = 1;  // Of one piece. Uneven pieces have up to `rows`.
  DType dtype = DType::int32;     // Reductions take int32, int64, uint8, float32 or float64.
  ReduceOp reduce = ReduceOp::sum;
  Memory memory = Memory::plain;
  Strides strides = Strides::row_major;
  bool uneven = false, in_place = false, started = false;
  uint64_t seed = 0;  // Also picks the root, and which kind of rank names it.
};

// Runs it on `group` and checks the output, and that the input and the memory around the output are untouched.
void check_trial(const World& world, const ProcessGroup& group, const Trial& trial);

Trial random_trial(std::mt19937_64& random);

}  // namespace meshcomm::test
