// Ranks that disagree, on every backend. Each gets an error that shows both calls, and never a hang or wrong data.
#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/group_access.h"
#include "meshcomm/core/steady_clock.h"
#include "tests/diagnosis/backends.h"

namespace meshcomm::test {
namespace {

Tensor zeros(const World& world, int64_t count) { return tensor_of(world, Ints(count), {count}); }

// Rank 1 makes the second call. A rank that only sent hears of it in the barrier.
void expect_disagreement(const World& world, const Op& usual, const Op& odd, std::string_view first,
                         std::string_view second, const std::vector<std::string>& labels = {"", ""}) {
  const Context context{std::string(first)};
  const bool is_odd = rank_of(world) == 1;
  const ProcessGroup group = warm_group(world, {0, 1, 2});
  EXPECT_OK(world.group().barrier());
  absl::Status status = complete(group, is_odd ? odd : usual, {.label = labels[is_odd]});
  status.Update(group.barrier());
  EXPECT_ERROR(status, kFailedPrecondition, "ranks disagree about collective 2 on", first, second, culprit(1));
  EXPECT_EQ(group.barrier(), status);
  EXPECT_EQ(group.status(), status);
}

TEST_CASE("ranks that disagree are shown both calls", "[hardware]") {
  EVERY_BACKEND(backend);
  const int64_t count = GENERATE(4, 20'000);
  on_ranks(job_on(backend, 3), [&](const World& world) {
    const Tensor tensor = zeros(world, count);
    const auto sum_of = [](const Tensor& summed) { return op::AllReduce{summed, summed}; };
    const Op sum = sum_of(tensor);
    const Op from_0 = op::Broadcast{tensor, GroupRank(0)};
    const Op from_1 = op::Broadcast{tensor, GroupRank(1)};
    expect_disagreement(world, sum, op::Barrier{}, "all_reduce(", "barrier()");
    expect_disagreement(world, sum, from_0, "all_reduce(", "broadcast(");
    expect_disagreement(world, from_0, from_1, "root GlobalRank(0)", "root GlobalRank(1)");
    expect_disagreement(world, from_1, from_0, "root GlobalRank(1)", "root GlobalRank(0)");
    expect_disagreement(world, sum, sum_of(VALUE(world.empty({count}, DType::float64))), "int64[", "float64[");
    expect_disagreement(world, sum, sum_of(VALUE(tensor.reshape({2, -1}))), "int64" + to_string(tensor.shape()),
                        "int64[2,");
    expect_disagreement(world, sum, sum_of(zeros(world, 3)), "int64" + to_string(tensor.shape()), "int64[3]");
    expect_disagreement(world, sum, op::AllReduce{tensor, tensor, ReduceOp::max}, "sum", "max");
    expect_disagreement(world, sum, sum, "label \"b\\n2\"", "label \"bucket 1\"", {"b\n2", "bucket 1"});
    const auto gather = [&](const op::Rows& rows) {
      return op::AllGather{zeros(world, rows[rank_of(world)]), zeros(world, count + 3), rows};
    };
    expect_disagreement(world, gather({1, count, 2}), gather({2, count, 1}), "uneven", "all_gather(");
    if (backend == Backend::nccl) {
      expect_disagreement(world, sum, sum_of(VALUE(tensor.to(Device::cpu()))), " on cuda, sum", "], sum");
    }
  });
}

// A third member's notice, which shows both calls, may have reached the peer first.
TEST_CASE("a rank gives a notice time to come when the peer that it disagrees with has dropped the group") {
  const Gate dropped;
  on_ranks(job_on(Backend::shared_memory, 2), [&](const World& world) {
    ProcessGroup group = warm_group(world, {0, 1});
    if (rank_of(world) == 1) group = ProcessGroup();
    dropped.meet(world);
    if (rank_of(world) == 0) {
      internal::GroupHealth& health = internal::GroupAccess::channel(group)->health();
      const absl::Duration began = internal::steady_now();
      EXPECT_ERROR(health.report_disagreement(GroupRank(1), internal::Chain::collectives), kFailedPrecondition,
                   "disagree about this call or an earlier one");
      EXPECT(internal::steady_now() - began >= internal::kNoticeTime);
      EXPECT_ERROR(group.barrier(), kFailedPrecondition, "disagree");
    }
    EXPECT_OK(world.group().barrier());
  });
}

TEST_CASE("a refused call is not made up for by the next, which has the same shape", "[hardware]") {
  EVERY_BACKEND(backend);
  on_ranks(job_on(backend, 3), [](const World& world) {
    if (rank_of(world) == 1) EXPECT_ERROR(world.group().all_reduce(Tensor()), kInvalidArgument, "");
    EXPECT_ERROR(complete(world.group(), sum_of_ones(world)), kFailedPrecondition, "after 1 refused call", culprit(1));
  });
}

TEST_CASE("a full_tensor on one rank alone is named, whether the others go on or leave", "[hardware]") {
  EVERY_BACKEND(backend);
  const bool others_leave = GENERATE(false, true);
  require_all_ok(run_ranks(job_on(backend, 3), [&](const World& world) {
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 3}}));
    const ProcessGroup group = VALUE(mesh.group("tp"));
    const DTensor weight = VALUE(DTensor::from_local(zeros(world, 2), mesh, {Shard{0}}, {6}));
    if (rank_of(world) != 0 && others_leave) return;
    absl::Status status = rank_of(world) == 0 ? weight.full_tensor().status() : group.barrier();
    status.Update(world.close());
    if (others_leave) return EXPECT_ERROR(status, kUnavailable, "for DTensor::full_tensor", " left ");
    EXPECT_ERROR(status, kFailedPrecondition, "all_gather(", "for DTensor::full_tensor", "barrier()");
  }));
}

TEST_CASE("a recv of another size than its send fails on both sides", "[hardware]") {
  EVERY_BACKEND(backend);
  on_ranks(job_on(backend, 2), [](const World& world) {
    for (const int64_t sent : {4, 20'000}) {
      for (const int64_t expected : {3, 40'000}) {
        const ProcessGroup pair = VALUE(world.new_group(global_ranks({0, 1})));
        absl::Status status = rank_of(world) == 0 ? complete(pair, op::Send{zeros(world, sent), GlobalRank(1)})
                                                  : complete(pair, op::Recv{zeros(world, expected), GlobalRank(0)});
        status.Update(pair.barrier());
        EXPECT_ERROR(status, kFailedPrecondition, "message 1", "send(int64[" + std::to_string(sent),
                     "recv(int64[" + std::to_string(expected));
      }
    }
  });
}

TEST_CASE("a disagreement early in a long batch is shown", "[hardware]") {
  EVERY_BACKEND(backend);
  on_ranks(job_on(backend, 2), [](const World& world) {
    std::vector<Op> ops;
    for (int index = 0; index < 300; ++index) {
      const std::string label = std::to_string(index == 2 ? 1000 * rank_of(world) : index);
      ops.push_back(rank_of(world) == 0 ? Op(op::Send{zeros(world, 1), GlobalRank(1), label})
                                        : Op(op::Recv{zeros(world, 1), GlobalRank(0), label}));
    }
    EXPECT_ERROR(complete_batch(world.group(), ops), kFailedPrecondition, "message 3 ", "label \"0\"",
                 "label \"1000\"");
  });
}

}  // namespace
}  // namespace meshcomm::test
