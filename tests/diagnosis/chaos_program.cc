#include "tests/diagnosis/chaos_program.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace meshcomm::test {
namespace {

using Kind = ChaosStep::Kind;
using Fault = Chaos::Fault;
using Slip = Chaos::Slip;

class Runner {
 public:
  Runner(const Chaos& chaos, const World& world, DeviceMesh mesh)
      : chaos_(chaos), world_(world), mesh_(std::move(mesh)) {}

  absl::Status run(const ChaosStep& step, int index) {
    index_ = index;
    return step.kind == Kind::reshard ? reshard(step) : communicate(step);
  }

  absl::Status slip(ChaosStep step, int index) {
    if (chaos_.slip == Slip::skip) return absl::OkStatus();
    if (chaos_.slip == Slip::label) step.label += "'";
    if (chaos_.slip == Slip::count) ++step.count;
    if (chaos_.slip == Slip::kind) step.kind = step.kind == Kind::all_reduce ? Kind::broadcast : Kind::all_reduce;
    if (chaos_.slip == Slip::root) ++step.root;
    if (chaos_.slip == Slip::group) step.group = (step.group + 1) % (std::ssize(chaos_.dims) + 1);
    if (chaos_.slip == Slip::refused) EXPECT_ERROR(group_of(step).all_reduce(Tensor()), kInvalidArgument, "");
    return run(step, index);
  }

 private:
  ProcessGroup group_of(const ChaosStep& step) const {
    return step.group == std::ssize(chaos_.dims) ? world_.group() : VALUE(mesh_.group(chaos_.dims[step.group].name));
  }

  // No two ranks, steps or places have the same value.
  Ints input_of(GlobalRank rank, int64_t first, int64_t count) const {
    return iota(count, (int64_t{index_} << 40) + (int64_t{1} << (24 + rank.value())) + first);
  }

  Tensor tensor(const ChaosStep& step, const Ints& values) const {
    Tensor plain = tensor_of(world_, values, {std::ssize(values)});
    if (!step.in_world_memory) return plain;
    Tensor shared = VALUE(world_.empty(plain.shape(), DType::int64));
    EXPECT_OK(shared.copy_from(plain));
    return shared;
  }

  absl::Status communicate(const ChaosStep& step) const {
    const ProcessGroup group = group_of(step);
    const int size = group.size();
    const int rank = group.rank().value();
    const int64_t count = step.count;
    const bool deals = step.kind == Kind::reduce_scatter || step.kind == Kind::all_to_all;
    const bool collects = step.kind == Kind::all_gather || step.kind == Kind::all_to_all;
    const Tensor in = tensor(step, input_of(world_.rank(), 0, deals ? count * size : count));
    const bool is_in_place = step.kind == Kind::broadcast || step.kind == Kind::barrier;
    const Tensor out = is_in_place ? in : tensor(step, Ints(collects ? count * size : count));

    const GroupRank root(step.root % size);
    const GroupRank previous((rank + size - 1) % size);
    const std::vector<Op> choices[] = {
        {op::AllReduce{in, out}}, {op::Broadcast{in, root}},
        {op::AllGather{in, out}}, {op::ReduceScatter{in, out}},
        {op::AllToAll{in, out}},  {op::Send{in, GroupRank((rank + 1) % size)}, op::Recv{out, previous}},
        {op::Barrier{}}};
    const std::vector<Op>& ops = choices[static_cast<int>(step.kind)];
    const CallOptions options{.label = step.label};
    MESHCOMM_RETURN_IF_ERROR(step.started || ops.size() > 1 ? complete_batch(group, ops, options)
                                                            : complete(group, ops[0], options));

    Ints expected;
    for (int member = 0; member < size; ++member) {
      const Ints piece = input_of(group.members()[member], deals ? rank * count : 0, count);
      const GroupRank source = step.kind == Kind::broadcast ? root : step.kind == Kind::ring ? previous : group.rank();
      if (step.kind == Kind::all_reduce || step.kind == Kind::reduce_scatter) {
        expected.resize(count);
        std::transform(piece.begin(), piece.end(), expected.begin(), expected.begin(), std::plus());
      } else if (collects || GroupRank(member) == source) {
        expected.insert(expected.end(), piece.begin(), piece.end());
      }
    }
    EXPECT_EQ(values_of(out), expected);
    return absl::OkStatus();
  }

  absl::Status reshard(const ChaosStep& step) {
    const Shape shape = {7, step.count / 7 + 1};
    const Ints values = input_of(GlobalRank(0), 0, shape[0] * shape[1]);
    const CallOptions options{.label = step.label};
    Placements placements(chaos_.dims.size(), Shard{0});
    MESHCOMM_ASSIGN_OR_RETURN(const DTensor rows,
                              DTensor::distribute(tensor_of(world_, values, shape), mesh_, placements,
                                                  GroupRank(step.root % chaos_.size), options));
    placements[step.group % placements.size()] = Shard{1};
    MESHCOMM_ASSIGN_OR_RETURN(const DTensor columns, rows.redistribute(placements, options));
    MESHCOMM_ASSIGN_OR_RETURN(const Tensor whole, columns.full_tensor(options));
    if (values_of(whole) == values) return absl::OkStatus();
    // On a GPU those calls were only queued, so close() must not vouch for them.
    EXPECT(world_.device().is_cuda());
    const absl::Status verdict = world_.close();
    EXPECT(!verdict.ok());
    return verdict;
  }

  const Chaos& chaos_;
  const World& world_;
  const DeviceMesh mesh_;
  int index_ = 0;
};

}  // namespace

Chaos::Chaos(int seed, bool can_cut) : seed(seed) {
  std::mt19937 random(seed);
  const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
  const auto pick = [&](const auto& choices) { return choices[below(std::size(choices))]; };

  // Consecutive seeds go through every fault on every backend.
  const int faults = std::size(kFaultNames);
  fault = static_cast<Fault>(seed % faults);
  backend = kBuiltBackends[seed / faults % std::size(kBuiltBackends)];
  if (fault == Fault::cut && !can_cut) fault = Fault::kill;
  // Neither shared memory nor the simulator has links.
  if (fault == Fault::cut) backend = seed % 2 == 0 ? Backend::gloo : Backend::tiered;
  dims = pick(std::vector<std::vector<MeshDim>>{
      {{"a", 2}}, {{"a", 3}}, {{"a", 5}}, {{"a", 2}, {"b", 2}}, {{"a", 2}, {"b", 2}}, {{"a", 3}, {"b", 2}}});
  size = dims[0].size * (dims.size() > 1 ? dims[1].size : 1);
  for (int rank = 0; rank < size; ++rank) ranks.insert(ranks.begin() + below(rank + 1), rank);
  steps.resize(3 + below(8));
  for (int index = 0; index < std::ssize(steps); ++index) {
    steps[index] = {static_cast<Kind>(below(8)),
                    below(dims.size() + 1),
                    1 + below(pick(std::array{6, 6, 400, 12'000})),
                    below(60),
                    below(2) == 0,
                    below(3) == 0,
                    absl::StrCat("step ", index)};
  }

  victim = below(size);
  slip = static_cast<Slip>(below(7));
  at_step = fault == Fault::misdirect ? below(steps.size()) : below(steps.size() + 2) - 1;
  offset = absl::Microseconds(1 + below(pick(std::array{30, 300, 3000})));
  pause = absl::Milliseconds(1 + below(pick(std::array{10, 600})));
  others_stay = below(2) == 0;
  if (fault != Fault::misdirect) return;
  // The slip must be one that the step can have.
  Kind& kind = steps[at_step].kind;
  const bool suits_any = slip == Slip::label || slip == Slip::kind || slip == Slip::skip;
  if (slip == Slip::root || (!suits_any && kind >= Kind::ring)) kind = Kind::broadcast;
}

std::string Chaos::describe() const {
  const auto add_step = [](std::string* out, const ChaosStep& step) {
    absl::StrAppend(out, "kind ", static_cast<int>(step.kind), " on ", step.group, " of ", step.count);
  };
  return absl::StrCat("seed ", seed, " on ", name_of(backend), ": ", kFaultNames[static_cast<int>(fault)], " of rank ",
                      victim, " at step ", at_step, ", slip ", static_cast<int>(slip), ", mesh of ranks ",
                      absl::StrJoin(ranks, ","), ", steps ", absl::StrJoin(steps, "; ", add_step));
}

absl::Status run_chaos(const Chaos& chaos, const World& world, const std::function<absl::Status()>& strike) {
  const auto is_struck = [&](int step) { return rank_of(world) == chaos.victim && step == chaos.at_step; };
  if (is_struck(-1)) MESHCOMM_RETURN_IF_ERROR(strike());
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, chaos.dims, global_ranks(chaos.ranks)));
  Runner runner(chaos, world, mesh);
  int index = 0;
  for (const ChaosStep& step : chaos.steps) {
    const Context context(step.label);
    if (is_struck(index)) MESHCOMM_RETURN_IF_ERROR(strike());
    const bool slips = is_struck(index) && chaos.fault == Fault::misdirect;
    MESHCOMM_RETURN_IF_ERROR(slips ? runner.slip(step, index) : runner.run(step, index));
    ++index;
  }
  if (is_struck(index)) MESHCOMM_RETURN_IF_ERROR(strike());
  return world.group().barrier({.label = "the end"});
}

}  // namespace meshcomm::test
