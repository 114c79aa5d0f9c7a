// Holds the shared-memory algorithms to the costs in docs/performance.md, at more members than there are cores to time.
#include "tests/collectives/shm_costs.h"

#include "meshcomm/backends/shm/segment.h"
#include "meshcomm/core/shape_math.h"
#include "tests/support/catch.h"

namespace meshcomm::internal::shm {
namespace {

void check_cost(OpKind kind, int members, int64_t piece, bool in_arenas, int64_t steps, int64_t bytes_read) {
  INFO(name_of(kind) << " on " << members);
  const Cost cost = cost_of(kind, members, piece, in_arenas);
  CHECK(static_cast<int64_t>(cost.steps) == steps);
  CHECK(cost.bytes_read == bytes_read);
}

TEST_CASE("a small collective is one step at any number of members") {
  const int n = GENERATE(2, 5, 64);
  constexpr int64_t kPiece = 256;
  check_cost(OpKind::broadcast, n, kPiece, false, 1, kPiece);
  for (const OpKind kind : {OpKind::reduce, OpKind::gather, OpKind::scatter}) {
    check_cost(kind, n, kPiece, false, 1, n * kPiece);
  }
  for (const OpKind kind : {OpKind::all_reduce, OpKind::all_gather}) {
    check_cost(kind, n, kPiece, false, 1, (n + 1) * kPiece);
  }
  for (const OpKind kind : {OpKind::reduce_scatter, OpKind::all_to_all}) {
    check_cost(kind, n, kPiece, false, 1, (2 * n - 1) * kPiece);
  }
}

// Or a member could run further ahead than its peers remember, and would not notice that they made another call.
TEST_CASE("a collective with nothing to move still takes a step") {
  const int n = GENERATE(2, 5);
  const std::vector<int64_t> zeros(n);
  for (const OpKind kind : {OpKind::broadcast, OpKind::all_reduce, OpKind::reduce, OpKind::all_gather,
                            OpKind::reduce_scatter, OpKind::all_to_all, OpKind::gather, OpKind::scatter}) {
    INFO(name_of(kind) << " on " << n);
    CHECK(cost_of(kind, n, 0, false).steps >= 1);
    CHECK(cost_of(kind, n, 0, false, zeros).steps >= 1);
  }
}

TEST_CASE("on arena tensors a collective is two steps, and the root does no more than its share") {
  const int n = GENERATE(2, 5, 64);
  constexpr int64_t kPiece = 8 << 10;
  const int64_t whole = n * kPiece;
  check_cost(OpKind::broadcast, n, whole, true, 2, whole - kPiece);
  for (const OpKind kind : {OpKind::all_reduce, OpKind::reduce}) check_cost(kind, n, whole, true, 2, whole);
  for (const OpKind kind : {OpKind::gather, OpKind::scatter}) check_cost(kind, n, kPiece, true, 2, kPiece);
  for (const OpKind kind : {OpKind::all_gather, OpKind::reduce_scatter, OpKind::all_to_all}) {
    check_cost(kind, n, kPiece, true, 2, whole);
  }
}

TEST_CASE("on plain memory no member reads a buffer more than three times, and steps follow the bytes") {
  const int n = GENERATE(2, 5, 64);
  const int64_t piece = n == 64 ? 8 << 10 : 512 << 10;
  const int64_t whole = n * piece;
  const int64_t dealt_steps = ceil_div(piece, kSlotBytes / (n - 1) / kLine * kLine);
  const int64_t piece_steps = ceil_div(piece, kSlotBytes);
  check_cost(OpKind::broadcast, n, whole, false, 1 + whole / kSlotBytes, whole);
  check_cost(OpKind::all_gather, n, piece, false, 1 + piece_steps, whole + piece);
  check_cost(OpKind::gather, n, piece, false, 1 + piece_steps, whole);
  check_cost(OpKind::scatter, n, piece, false, 1 + dealt_steps, whole);
  for (const OpKind kind : {OpKind::reduce_scatter, OpKind::all_to_all}) {
    check_cost(kind, n, piece, false, 1 + dealt_steps, 2 * whole - piece);
  }
  check_cost(OpKind::all_reduce, n, whole, false, 1 + 2 * dealt_steps, 3 * whole - 2 * piece);
  check_cost(OpKind::reduce, n, whole, false, 1 + 2 * dealt_steps, 3 * whole - 2 * piece);
}

}  // namespace
}  // namespace meshcomm::internal::shm
