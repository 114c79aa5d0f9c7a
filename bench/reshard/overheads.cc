#include <numeric>

#include "absl/strings/str_format.h"
#include "bench/reshard/measurements.h"

namespace meshcomm::bench {
namespace {

struct Side {
  const char* mesh;
  const char* placements;
  int first_rank = 0;
};

absl::StatusOr<Layout> layout_of(const Side& side) {
  MESHCOMM_ASSIGN_OR_RETURN(const std::vector<MeshDim> dims, parse_mesh(side.mesh));
  int count = 1;
  for (const MeshDim& dim : dims) count *= dim.size;
  std::vector<GlobalRank> ranks;
  ranks.reserve(count);
  for (int rank = 0; rank < count; ++rank) ranks.emplace_back(side.first_rank + rank);
  MESHCOMM_ASSIGN_OR_RETURN(const RankGrid grid, RankGrid::create(dims, ranks));
  MESHCOMM_ASSIGN_OR_RETURN(const Placements placements, parse_placements(side.placements));
  return Layout::create(grid, placements, {65536, 65536});
}

// The slowest of ranks picked from all over the two grids.
absl::Status time_plan(const Side& from, const Side& to, int rounds) {
  MESHCOMM_ASSIGN_OR_RETURN(const Layout source, layout_of(from));
  MESHCOMM_ASSIGN_OR_RETURN(const Layout target, layout_of(to));
  const int last = std::max(source.grid().ranks().back(), target.grid().ranks().back()).value();
  double slowest = 0;
  for (int step = 0; step <= 7; ++step) {
    std::vector<double> times;
    for (int round = 0; round < rounds; ++round) {
      const auto start = Clock::now();
      MESHCOMM_RETURN_IF_ERROR(Plan::create(source, target, DType::bfloat16, GlobalRank(last * step / 7)).status());
      times.push_back(seconds_since(start));
    }
    slowest = std::max(slowest, median(times));
  }
  const auto describe = [](const Side& side) { return absl::StrFormat("%s on %s", side.placements, side.mesh); };
  absl::PrintF("%-42s %-42s %10.1f\n", describe(from), describe(to), slowest * 1e6);
  return absl::OkStatus();
}

// `bare` makes the collective that the two placements come to, on the DTensors' own local tensors.
template <typename Bare>
absl::Status time_copy(const DeviceMesh& mesh, const char* name, const Placement& from, const Placement& to,
                       int64_t columns, int rounds, const Bare& bare) {
  constexpr int kCalls = 2000;
  const World& world = mesh.world();
  const Shape shape = {world.size(), columns};
  std::vector<float> values(world.size() * columns);
  std::iota(values.begin(), values.end(), 0.0F);
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor whole, Tensor::from_vector(values, shape));
  MESHCOMM_ASSIGN_OR_RETURN(const DTensor source, DTensor::distribute(whole, mesh, {from}));
  MESHCOMM_ASSIGN_OR_RETURN(const DTensor target, DTensor::empty(mesh, {to}, shape, DType::float32));
  MESHCOMM_RETURN_IF_ERROR(target.copy_from(source));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor result, target.full_tensor());
  if (result.to_vector<float>().value_or(std::vector<float>()) != values) {
    return absl::DataLossError("copy_from gave wrong values.");
  }

  MESHCOMM_ASSIGN_OR_RETURN(const ProcessGroup group, mesh.group("tp"));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor in, source.to_local());
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor out, target.to_local());
  const auto microseconds = [&](const auto& call) -> absl::StatusOr<double> {
    MESHCOMM_ASSIGN_OR_RETURN(const double seconds, time_on_all(world, [&] {
                                for (int at = 0; at < kCalls; ++at) MESHCOMM_RETURN_IF_ERROR(call());
                                return absl::OkStatus();
                              }));
    return seconds * 1e6 / kCalls;
  };
  std::vector<double> plain, planned;
  for (int round = 0; round < rounds; ++round) {
    MESHCOMM_ASSIGN_OR_RETURN(plain.emplace_back(), microseconds([&] { return bare(group, in, out); }));
    MESHCOMM_ASSIGN_OR_RETURN(planned.emplace_back(), microseconds([&] { return target.copy_from(source); }));
  }
  if (world.rank() == GlobalRank(0)) {
    absl::PrintF("%-16s %10d %10.2f %14.2f %+10.2f\n", name, whole.nbytes(), median(plain), median(planned),
                 median(planned) - median(plain));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status time_plans(int rounds) {
  const char* const square = "dp=2048,tp=8";
  const std::pair<Side, Side> few_peers[] = {
      {{square, "S(0),S(1)"}, {square, "S(0),R"}},
      {{square, "R,S(0)"}, {square, "S(1),S(1)"}},
      {{square, "S(0),S(0)"}, {square, "S(0,order=1),S(0)"}},
      {{square, "S(0),P"}, {square, "S(0,block=48),R"}},
      {{"dp=16384", "S(0)"}, {"dp=16384", "P"}},
      {{"dp=8192", "R"}, {"tp=8192", "S(0)", 8192}},
      {{"dp=8192", "S(0)"}, {"pp=2,dp=8192", "R,S(0)"}},
      {{"dp=1024,tp=8", "S(0),S(1)"}, {"dp=2048,tp=4", "S(0),S(1)", 8192}},
  };
  absl::PrintF("%-42s %-42s %10s\n", "from", "to", "plan (us)");
  for (const auto& [from, to] : few_peers) MESHCOMM_RETURN_IF_ERROR(time_plan(from, to, rounds));
  absl::PrintF("With all of tp as peers:\n");
  for (const char* mesh : {"dp=256,tp=64", "dp=64,tp=256", "dp=16,tp=1024", "dp=4,tp=4096", "dp=1,tp=16384"}) {
    MESHCOMM_RETURN_IF_ERROR(time_plan({mesh, "R,S(0)"}, {mesh, "R,S(1)"}, rounds));
  }
  return absl::OkStatus();
}

absl::Status time_copies(int rounds) {
  MESHCOMM_ASSIGN_OR_RETURN(const World world, World::from_env());
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, {{"tp", -1}}));
  if (world.rank() == GlobalRank(0)) {
    absl::PrintF("%-16s %10s %10s %14s %10s\n", "collective", "bytes", "bare (us)", "copy_from (us)", "extra");
  }
  for (const int64_t columns : {1, 128, 4096}) {
    MESHCOMM_RETURN_IF_ERROR(time_copy(mesh, "all_gather", Shard{0}, Replicate{}, columns, rounds,
                                       [](auto& group, auto& in, auto& out) { return group.all_gather(in, out); }));
    MESHCOMM_RETURN_IF_ERROR(time_copy(mesh, "reduce_scatter", Partial{}, Shard{0}, columns, rounds,
                                       [](auto& group, auto& in, auto& out) { return group.reduce_scatter(in, out); }));
  }
  return world.close();
}

}  // namespace meshcomm::bench
