// What a rank keeps and tells of its waits. The cases reach into a group, to make moments that calls meet only by
// chance.
#include <csignal>
#include <fstream>
#include <future>

#include "meshcomm/collectives/channel.h"
#include "meshcomm/collectives/control_messages.h"
#include "tests/diagnosis/backends.h"

namespace meshcomm::test {
namespace {

using internal::Activity;
using internal::ControlMessage;
using internal::Subject;

internal::ControlPlane& control_of(const World& world) { return *channel_of(world.group()).world().control; }

// By its answer, `rank` has also dealt with all that this one sent it before.
Activity activity_of(const World& world, int rank) {
  const std::string question = ControlMessage{Subject::activity}.encode();
  return Activity::decode(VALUE(control_of(world).ask({GlobalRank(rank)}, question, absl::InfiniteFuture())[0]),
                          world.size());
}

bool is_stopped(pid_t process) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), line);
  return contains(line, ") T ");
}

TEST_CASE("after a death, a knock fails an idle group and spares one whose call is under way") {
  const Gate ready;
  const auto body = [&](const World& world) {
    if (rank_of(world) == 0) {
      ready.meet(world);
      raise(SIGKILL);
    }
    const ProcessGroup idle = warm_group(world, {1, 2});
    const ProcessGroup busy = warm_group(world, {1, 2});
    const Tensor message = tensor_of(world, {rank_of(world)}, {1});
    if (rank_of(world) == 1) {
      const Work work = VALUE(busy.start({op::Recv{message, GlobalRank(2)}}));
      ready.meet(world);
      EXPECT_ERROR(world.group().barrier(), kUnavailable, culprit(0));
      EXPECT_OK(work.wait());
      return EXPECT_EQ(values_of(message), Ints{2});
    }
    eventually([&] {
      const std::vector<std::string> calls = activity_of(world, 1).calls;
      return calls.size() == 1 && contains(calls[0], "recv(");
    });
    ready.meet(world);
    EXPECT_ERROR(idle.barrier(), kUnavailable, culprit(1), "has made no call since a failure", culprit(0));
    control_of(world).notify(GlobalRank(1), ControlMessage{Subject::knock, channel_of(busy).id()}.encode());
    EXPECT_EQ(activity_of(world, 1).calls.size(), 1);
    EXPECT_OK(busy.send(message, GlobalRank(1)));
  };
  require_ok_but(0, run_ranks(job_on(Backend::shared_memory, 3), body));
}

TEST_CASE("a rank that leaves after an abort passes it on, in case the aborter has not told everyone yet",
          "[hardware]") {
  EVERY_BACKEND(backend);
  const bool failed_before = GENERATE(false, true);
  const Gate ready, done;
  on_ranks(job_on(backend, 3), [&](const World& world) {
    const int rank = rank_of(world);
    const ProcessGroup alone = warm_group(world, {rank});
    if (failed_before)
      channel_of(alone).show(channel_of(alone).health().fail(absl::DataLossError("old"))).IgnoreError();
    const ProcessGroup pair = rank == 1 ? alone : warm_group(world, {0, 2});
    ready.meet(world);
    const absl::Status abort =
        absl::CancelledError(control_of(world).describe(GlobalRank(1)) + " aborted the world: NaN");
    if (rank == 1) {
      // As if it stalled after its first notice.
      control_of(world).notify(GlobalRank(0),
                               ControlMessage{Subject::world_aborted, 0, internal::encode_status(abort)}.encode());
      done.await(1);
      return EXPECT_EQ(world.group().barrier(), abort);
    }
    if (rank == 0) {
      eventually([&] { return pair.status() == abort; });
      return EXPECT_EQ(pair.barrier(), abort);
    }
    eventually([&] { return !control_of(world).peer_status(GlobalRank(0)).ok(); });
    const absl::Status result = complete(pair, sum_of_ones(world));
    done.arrive();
    EXPECT_EQ(result, abort);
    EXPECT_EQ(world.group().status(), abort);
  });
}

TEST_CASE("long waits on the host and on the GPU that are noted in turn are each warned of once") {
  const std::vector<Outcome> outcomes = run_ranks(job_on(Backend::shared_memory, 2), [](const World& world) {
    internal::WaitWatch& waits = channel_of(world.group()).health().waits();
    const GroupRank peer(1);
    const internal::Wait wait{{&peer, 1}, {}, absl::Seconds(40), absl::Seconds(60)};
    internal::CallRecord launch{};
    launch.kind = internal::OpKind::barrier;
    launch.fingerprint = 7;
    for (int turn = 0; turn < 3 && rank_of(world) == 0; ++turn) {
      waits.note(wait);
      waits.note(wait, {launch});
    }
    EXPECT_OK(world.group().barrier());
  });
  require_all_ok(outcomes);
  const std::string& log = outcomes[0].output;
  INFO(log);
  int warnings = 0;
  for (size_t at = log.find("[warning]"); at != std::string::npos; at = log.find("[warning]", at + 1)) ++warnings;
  CHECK(warnings == 2);
}

TEST_CASE("a wait is still shown to others while its rank waits for a stopped one to answer") {
  const Gate ready;
  const auto body = [&](const World& world) {
    ready.meet(world);
    if (rank_of(world) == 1) raise(SIGSTOP);
    const pid_t stopped = control_of(world).members()[1].process_id;
    eventually([&] { return is_stopped(stopped); });

    internal::WaitWatch& waits = channel_of(world.group()).health().waits();
    const auto is_shown = [&] {
      Activity activity;
      waits.add_to(activity, false);
      return !activity.needs.empty();
    };
    const std::vector<GroupRank> awaited = {GroupRank(1)};
    waits.note({awaited, {}, absl::ZeroDuration(), absl::Minutes(1)});
    eventually([&] { return !is_shown(); });  // It lapses when it is not noted again.

    auto report = std::async(std::launch::async,
                             [&] { return waits.explain("a call", awaited, absl::Seconds(1), absl::Seconds(90)); });
    eventually(is_shown);
    kill(stopped, SIGKILL);
    EXPECT(contains(report.get().lines, culprit(1)));
    EXPECT(!is_shown());
  };
  require_ok_but(1, run_ranks(job_on(Backend::shared_memory, 2), body));
}

}  // namespace
}  // namespace meshcomm::test
