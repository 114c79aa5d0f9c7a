// Times meshcomm and MPI in the same processes, turn about, so that both see the same cores in the same state.
//
//   mpirun -n N beside_mpi ROUNDS OPERATION,... BYTES,... [reading]
//
// For each cell rank 0 prints the operation, the bytes in the larger buffer, and the median microseconds a call of
// MPI, of meshcomm on the same plain buffers, and of meshcomm on tensors from World::empty. At 2 ranks the
// floors on those two kinds of memory follow, for an operation that has them. With `reading`, each rank reads its
// output after every call, and there are no floors.
#include <meshcomm/meshcomm.h>
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>

#include "absl/strings/str_split.h"
#include "bench/peers/floor.h"
#include "bench/peers/operations.h"
#include "bench/timing.h"

namespace {

using meshcomm::DType;
using meshcomm::GroupRank;
using meshcomm::Tensor;
namespace bench = meshcomm::bench;
using bench::kOperations;
using bench::Operation;

void require(bool condition, const std::string& problem) {
  if (condition) return;
  std::fprintf(stderr, "beside_mpi: %s\n", problem.c_str());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

void require(const absl::Status& status) {
  if (!status.ok()) require(false, status.ToString());
}

template <typename T>
T value_of(absl::StatusOr<T> result) {
  require(result.status());
  return *std::move(result);
}

// An input up to this size that never changed would stay in its reader's cache, and no call would have to move it.
constexpr int64_t kStaysInCacheBytes = 8 << 20;

struct Contender {
  Tensor in, out;
  std::function<void(int root)> call;
  bool only_root_writes = false;
  bool reads_output = false;
};

// Of the slowest rank.
template <class Step>
double microseconds_each(int iterations, Step step) {
  MPI_Barrier(MPI_COMM_WORLD);
  const auto began = bench::Clock::now();
  for (int iteration = 0; iteration < iterations; ++iteration) step(iteration);
  double each = 1e6 * bench::seconds_since(began) / iterations;
  MPI_Allreduce(MPI_IN_PLACE, &each, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return each;
}

void read_each_line(const Tensor& tensor) {
  const auto* const bytes = static_cast<const volatile char*>(tensor.data());
  const int64_t length = tensor.nbytes();
  for (int64_t at = 0; at < length; at += meshcomm::internal::kLine) bytes[at];
}

// The root rotates, or it would run ahead. An input that fits a cache is written anew before each call, as a real one
// would be, and the time that this takes with no call in between is subtracted. So is that of any reading.
double time_round(const meshcomm::World& world, const Contender& contender, int iterations) {
  void* const input = contender.in.data();
  const int64_t rewritten = contender.in.nbytes() <= kStaysInCacheBytes ? contender.in.nbytes() : 0;
  const int size = world.size();
  const int rank = world.rank().value();
  const auto rewrite = [&](int) {
    std::memset(input, bench::kFillByte, rewritten);
    asm volatile("" ::: "memory");
  };
  const auto step = [&](int iteration) {
    if (!contender.only_root_writes || iteration % size == rank) rewrite(iteration);
    contender.call(iteration % size);
    if (contender.reads_output) read_each_line(contender.out);
  };
  // Caches take several calls to favour these buffers, which would tell against whoever first uses them in a round.
  microseconds_each(std::max(iterations, 4 * size), step);
  const auto step_without_call = [&](int iteration) {
    if (!contender.only_root_writes || rank == 0) rewrite(iteration);  // All at once could outnumber the cores.
    if (contender.reads_output) read_each_line(contender.out);
  };
  return microseconds_each(iterations, step) - microseconds_each(iterations, step_without_call);
}

double time_floor(const meshcomm::World& world, bench::Floor& floor, const Operation& operation,
                  const Contender& contender, int iterations) {
  const double fetch = floor.microseconds_to_fetch_line([] { MPI_Barrier(MPI_COMM_WORLD); });
  double quickest = std::numeric_limits<double>::infinity();
  for (const bench::Floor::Stores stores : bench::Floor::ways_of(operation.name)) {
    const auto move = [&](int root) { floor.move_share(operation.name, contender.in, contender.out, root, stores); };
    quickest = std::min(quickest, time_round(world, {contender.in, contender.out, move}, iterations));
  }
  return std::max(fetch, quickest);
}

std::vector<float> result_of(const meshcomm::World& world, const Contender& contender) {
  std::memset(contender.out.data(), 0, contender.out.nbytes());  // A call with a root may leave it as it is.
  auto* const input = static_cast<float*>(contender.in.data());
  for (int64_t at = 0; at < contender.in.numel(); ++at)
    input[at] = static_cast<float>(at % 1021 + world.rank().value());
  contender.call(world.size() - 1);
  return value_of(contender.out.to_vector<float>());
}

void time_cell(const meshcomm::World& world, bench::Floor& floor, const Operation& operation, int64_t bytes, int rounds,
               bool reads_output) {
  const int piece = static_cast<int>(std::max<int64_t>(bytes / 4 / world.size(), 1));
  const int whole = piece * world.size();
  const meshcomm::ProcessGroup group = world.group();
  const auto make = [&](bool shared, bool is_piece) {
    const int64_t count = is_piece ? piece : whole;
    return value_of(shared ? world.empty({count}, DType::float32) : Tensor::empty({count}, DType::float32));
  };
  std::vector<Contender> contenders;
  for (const bool shared : {false, true}) {
    const Tensor in = make(shared, operation.buffers == Operation::Buffers::piece_in);
    const Tensor out = operation.buffers == Operation::Buffers::one
                           ? in
                           : make(shared, operation.buffers == Operation::Buffers::piece_out);
    const auto by_mpi = [&, call = bench::MpiCall{in.data(), out.data(), piece, whole, 0, world.rank().value(),
                                                  world.size()}](int root) mutable {
      call.root = root;
      operation.by_mpi(call);
    };
    if (!shared) contenders.push_back({in, out, by_mpi, operation.only_root_has_input, reads_output});
    contenders.push_back({in, out,
                          [&, in, out](int root) { require(operation.by_meshcomm(group, in, out, GroupRank(root))); },
                          operation.only_root_has_input, reads_output});
  }

  const std::vector<float> expected = result_of(world, contenders[0]);
  for (const Contender& contender : contenders) {
    require(result_of(world, contender) == expected, std::string(operation.name) + " differs from MPI's");
  }
  // A few milliseconds a turn, which is short beside the time that a virtual machine leaves its cores in one place.
  const int iterations = world.size() * static_cast<int>(1 + (4 << 20) / (bytes + 2048));
  // A floor for each kind of memory, since only plain tensors get huge pages.
  const auto time_turn = [&](size_t index) {
    if (index < contenders.size()) return time_round(world, contenders[index], iterations);
    return time_floor(world, floor, operation, contenders[index - 2], iterations);
  };
  const bool has_floors = world.size() == 2 && !reads_output && !bench::Floor::ways_of(operation.name).empty();
  const size_t turns = contenders.size() + (has_floors ? 2 : 0);
  const std::vector<double> medians = value_of(bench::medians_in_turn({turns, rounds}, time_turn));
  if (world.rank().value() != 0) return;
  std::printf("%s %d", operation.name, whole * 4);
  for (const double microseconds : medians) std::printf(" %.4f", microseconds);
  std::printf("\n");
  std::fflush(stdout);
}

// It serves until `window` is freed.
bench::Floor make_floor(int rank, int size, MPI_Win& window) {
  using Trail = bench::Floor::Trail;
  void* base = nullptr;
  MPI_Win_allocate_shared(2 * sizeof(Trail), 1, MPI_INFO_NULL, MPI_COMM_WORLD, static_cast<void*>(&base), &window);
  const auto trail_of = [&](int member) -> Trail& {
    MPI_Aint bytes = 0;
    int unit = 0;
    MPI_Win_shared_query(window, member, &bytes, &unit, static_cast<void*>(&base));
    auto room = static_cast<size_t>(bytes);
    return *static_cast<Trail*>(std::align(alignof(Trail), sizeof(Trail), base, room));
  };
  return {trail_of(rank), trail_of((rank + 1) % size)};
}

absl::StatusOr<std::string> share_by_mpi(std::string text) {
  int length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, 0, MPI_COMM_WORLD);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_CHAR, 0, MPI_COMM_WORLD);
  return text;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  require(argc == 4 || argc == 5, "run this through bench/compare");
  int rank = 0, size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const meshcomm::World world =
      value_of(meshcomm::World::connect(share_by_mpi, meshcomm::GlobalRank(rank), size, {meshcomm::Device::cpu()}));
  MPI_Win window = MPI_WIN_NULL;
  bench::Floor floor = make_floor(rank, size, window);
  for (const absl::string_view name : absl::StrSplit(argv[2], ',')) {
    const auto* const operation = std::find_if(std::begin(kOperations), std::end(kOperations),
                                               [&](const Operation& known) { return name == known.name; });
    require(operation != std::end(kOperations), std::string(name) + " is not an operation");
    for (const absl::string_view bytes : absl::StrSplit(argv[3], ',')) {
      time_cell(world, floor, *operation, std::stoll(std::string(bytes)), std::stoi(argv[1]), argc == 5);
    }
  }
  require(world.close());
  MPI_Win_free(&window);
  MPI_Finalize();
}
