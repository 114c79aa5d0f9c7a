// DTensors of float64 whose values are known, for property tests. All ranks draw alike from `shared`, and each draws
// what concerns it alone from `own`.
#pragma once

#include "meshcomm/collectives/group_access.h"
#include "meshcomm/dtensor/transfer.h"
#include "tests/dtensor/reference.h"

namespace meshcomm::test {

// A simulated call is slow, and the plans are the same.
inline int rounds_on(const World& world, int on_cpu) { return world.device().is_cpu() ? on_cpu : on_cpu / 10; }

// Sometimes a slice, whose dims are out of order.
DeviceMesh random_mesh(const World& world, Random& shared);
// Ops that may share a layout. Often none.
std::vector<ReduceOp> random_ops(Random& shared);
bool has_partial(const Layout& layout);

// Of stale values, and often transposed or narrowed.
Tensor blank_tensor(const World& world, Dims shape, Random& own);
DTensor blank_dtensor(const DeviceMesh& mesh, const Layout& layout, Random& own);

struct Sample {
  DTensor tensor;
  std::vector<double> whole;
};
// Every reduction of its terms is exact.
Sample sample_of(const DeviceMesh& mesh, const Layout& layout, Random& own);

// Collective over the tensor's mesh.
void expect_values(const DTensor& tensor, const std::vector<double>& whole);

inline Tensor meta_of(Dims shape, DType dtype = DType::int64) {
  return VALUE(Tensor::empty(shape, dtype, Device::meta()));
}

int64_t scratch_of(const Transfer& transfer);
// Runs it one way or the other, checks what it says of its bytes against the seam, and gives what crossed there.
internal::Traffic run_counted(const World& world, const Transfer& transfer, bool started = false);

}  // namespace meshcomm::test
