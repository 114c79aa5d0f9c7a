// Saves that are killed, or whose disk fails, at each call that changes a file.
#include <csignal>
#include <future>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/checkpoint/file_calls.h"
#include "tests/checkpoint/states.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

using checkpoint::latest;
using checkpoint::save;
using checkpoint::start_save;

// For saves that are to run out of time. It also bounds their first rounds, which must not, even on a busy disk.
constexpr absl::Duration kPatience = absl::Seconds(6);

StateDict state_at(const World& world, int64_t step) {
  const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"dp", world.size()}}));
  return {{"w", spread(mesh, "S(0)", {6, 4096}, step)}, {"step", counted(world, {}, step)}};
}

void expect_holds_step(const World& world, const fs::path& path, int64_t step) {
  const StateDict state = load_whole(world.group(), path);
  EXPECT_EQ(values_at(state, "step"), Ints{step});
  EXPECT_EQ(values_at(state, "w"), iota(int64_t{6} * 4096, step));
}

absl::Status save_either_way(bool in_background, const World& world, const fs::path& path, const StateDict& state) {
  if (!in_background) return save(world.group(), path, state);
  MESHCOMM_ASSIGN_OR_RETURN(const Work work, start_save(world.group(), path, state));
  return work.wait();
}

long fail_with(int error) {
  errno = error;
  return -1;
}

TEST_CASE("a save that is killed at any step leaves the last checkpoint whole, and can be made again", "[cpu]") {
  const int victim = GENERATE(0, 1);
  const TemporaryDirectory directory;
  on_ranks(2, [&](const World& world) { EXPECT_OK(save(world.group(), directory / "old", state_at(world, 1))); });
  int kills = 0, torn = 0;
  for (bool killed = true; killed; kills += killed ? 1 : 0) {
    const Context context(absl::StrCat("rank ", victim, " was killed after call ", kills));
    write_file(directory / "new.partial/shard-00007-model-00001-of-00001.safetensors", "from an earlier crash");
    write_file(directory / "new.partial/0123456789abcdef.lock", "");
    const std::vector<Outcome> outcomes = run_ranks({2}, [&](const World& world) {
      const StateDict state = state_at(world, 2);
      if (world.rank() == GlobalRank(victim)) {
        intercept_file_calls(directory.path(), [left = kills](const FileCall& call) mutable {
          const long result = call.make();
          if (left-- == 0) raise(SIGKILL);
          return result;
        });
      }
      const absl::Status status = save_either_way(kills % 2 == 0, world, directory / "new", state);
      if (status.ok()) return EXPECT(fs::exists(directory / "new"));
      EXPECT_ERROR(status, kUnavailable, absl::StrCat("global rank ", victim));
    });
    killed = outcomes[victim].signal == SIGKILL;
    require_all_ok({outcomes[1 - victim]});
    const bool is_there = fs::exists(directory / "new");
    torn += is_there ? 0 : 1;
    REQUIRE((killed || (is_there && outcomes[victim].ok())));
    on_ranks(3, [&](const World& world) {
      EXPECT_EQ(VALUE(latest(world.group(), directory.path())), directory / (is_there ? "new" : "old"));
      expect_holds_step(world, directory / "old", 1);
      if (!is_there) EXPECT_OK(save(world.group(), directory / "new", state_at(world, 2)));
      expect_holds_step(world, directory / "new", 2);
    });
    CHECK(names_in(directory.path()) == NameSet{"new", "old"});
    fs::remove_all(directory / "new");
  }
  CHECK(torn >= (victim == 0 ? 10 : 4));
  CHECK(kills - torn == (victim == 0 ? 3 : 0));  // The rename, and the two calls after it.
}

TEST_CASE("a disk that is full or broken at any step fails the save on all, and the group goes on") {
  const TemporaryDirectory directory;
  on_ranks(2, [&](const World& world) {
    EXPECT_OK(save(world.group(), directory / "old", state_at(world, 1)));
    const StateDict state = state_at(world, 2);
    for (const int victim : {0, 1}) {
      int step = 0;
      for (;; ++step) {
        const Context context(absl::StrCat("call ", step, " failed on rank ", victim));
        const int error = step % 3 == 2 ? EIO : ENOSPC;
        int left = world.rank() == GlobalRank(victim) ? step : -1;
        intercept_file_calls(directory.path(), [&](const FileCall& call) {
          return call.name != "unlink" && left-- == 0 ? fail_with(error) : call.make();
        });
        const absl::Status status = save_either_way(step % 2 == 0, world, directory / "new", state);
        intercept_file_calls(directory.path(), [](const FileCall& call) { return call.make(); });
        if (!status.ok() && error == EIO) EXPECT_ERROR(status, kDataLoss, "Input/output error");
        if (!status.ok() && error == ENOSPC) EXPECT_ERROR(status, kResourceExhausted, "No space left");
        // Only the last sync can fail with the checkpoint in place.
        const bool is_there = fs::exists(directory / "new");
        EXPECT(is_there == status.ok() || (victim == 0 && is_there && absl::StrContains(status.message(), "sync")));
        EXPECT(!fs::exists(directory / "new.partial"));
        expect_holds_step(world, VALUE(latest(world.group(), directory.path())), is_there ? 2 : 1);
        if (world.rank() == GlobalRank(0)) fs::remove_all(directory / "new");
        EXPECT_OK(world.group().barrier());
        if (status.ok()) break;
      }
      EXPECT(step >= (victim == 0 ? 10 : 4));
    }
  });
}

TEST_CASE("a file that a slow member adds while a failed save is cleared away does not block the next", "[cpu]") {
  const std::string removed_meanwhile = GENERATE(".safetensors", ".lock");
  const TemporaryDirectory directory;
  on_ranks(1, [&](const World& world) {
    const StateDict state = state_at(world, 1);
    bool added = false;
    intercept_file_calls(directory.path(), [&](const FileCall& call) {
      if (call.name == "unlink" && call.path.extension() == removed_meanwhile && !added) {
        added = std::ofstream(call.path.parent_path() / "late.safetensors").good();
      }
      return call.name == "pwrite" && !added ? fail_with(ENOSPC) : call.make();
    });
    EXPECT_ERROR(save(world.group(), directory / "a", state), kResourceExhausted, "No space left");
    EXPECT(added && names_in(directory.path()).empty());
    EXPECT_OK(save(world.group(), directory / "a", state));
  });
}

TEST_CASE("latest neither goes back nor starts afresh when a checkpoint cannot be opened for a while", "[cpu]") {
  const TemporaryDirectory directory;
  const fs::path parent = fs::canonical(directory.path());
  on_ranks(2, [&](const World& world) {
    const ProcessGroup group = world.group();
    const StateDict state = state_at(world, 1);
    for (const char* name : {"old", "new"}) EXPECT_OK(save(group, parent / name, state));
    const auto fail_opening = [&](int rank, const fs::path& path, int error) {
      intercept_opens(parent, [path, error, fails = world.rank() == GlobalRank(rank)](const FileCall& call) {
        return fails && call.path == path ? fail_with(error) : call.make();
      });
    };
    const fs::path manifest = parent / "new/manifest.meshcomm.jsonl";
    for (const int rank : {0, 1}) {
      fail_opening(rank, manifest, ESTALE);
      EXPECT_ERROR(latest(group, parent), kUnavailable, absl::StrCat("global rank ", rank), "new/manifest");
    }
    fail_opening(0, parent / "new/shard-00002-model-00001-of-00001.safetensors", EMFILE);
    EXPECT_ERROR(latest(group, parent), kResourceExhausted, "new/shard-00002");

    // A save cannot number itself above a checkpoint that it cannot read.
    fail_opening(0, manifest, ESTALE);
    EXPECT_ERROR(save(group, parent / "newer", state), kUnavailable, "new/manifest");
    EXPECT_EQ(names_in(parent), NameSet{"new", "old"});

    // As when old checkpoints are being removed meanwhile.
    fail_opening(0, parent / "old/manifest.meshcomm.jsonl", ENOENT);
    EXPECT_EQ(VALUE(latest(group, parent)), parent / "new");
  });
}

TEST_CASE("nothing is published before it is synced, and OK comes only after the name is", "[cpu]") {
  const TemporaryDirectory directory;
  on_ranks(1, [&](const World& world) {
    std::set<fs::path> unsynced;  // What a power cut would lose: files' bytes, and directories' entries.
    const fs::path target = fs::canonical(directory.path()) / "run/steps/1";
    bool published = false;
    intercept_file_calls(directory.path(), [&](const FileCall& call) {
      if (call.name == "rename") published = unsynced == std::set{target.parent_path()};
      if (call.name == "fsync") {
        unsynced.erase(call.path);
      } else if (call.name != "unlink") {
        unsynced.insert(call.name == "pwrite" ? call.path : call.path.parent_path());
      }
      return call.make();
    });
    EXPECT_OK(save(world.group(), target, state_at(world, 1)));
    EXPECT(published && unsynced.empty());
  });
}

// Holds up this process's next fsync of a shard until it is opened.
class Gate {
 public:
  explicit Gate(const fs::path& root) {
    intercept_file_calls(root, [opened = opening_.get_future().share()](const FileCall& call) {
      if (call.name == "fsync" && call.path.extension() == ".safetensors") opened.wait();
      return call.make();
    });
  }
  void open() { opening_.set_value(); }

 private:
  std::promise<void> opening_;
};

TEST_CASE("a background save on a slow disk holds up neither collectives nor changes to the state") {
  const TemporaryDirectory directory;
  on_ranks(2, [&](const World& world) {
    const StateDict state = state_at(world, 1);
    Gate gate(directory.path());
    const Work work = VALUE(start_save(world.group(), directory / "a", state));
    const Tensor local = VALUE(std::get<DTensor>(state.at("w")).to_local());
    EXPECT_OK(world.group().all_reduce(local));
    EXPECT_OK(VALUE(world.group().start({op::AllReduce{local, local}})).wait());
    EXPECT(!work.done() && !fs::exists(directory / "a"));
    if (world.rank() == GlobalRank(1)) {
      const ProcessGroup rival = VALUE(world.new_group({world.rank()}));
      EXPECT_ERROR(save(rival, directory / "a", {}), kAlreadyExists, "another process is now writing");
    }
    EXPECT_OK(world.group().barrier());
    gate.open();
    EXPECT_OK(work.wait());
    expect_holds_step(world, directory / "a", 1);
  });
}

TEST_CASE("a member that never finishes writing is named at the deadline, and an abort ends the wait at once",
          "[cpu]") {
  const bool aborts = GENERATE(false, true);
  const TemporaryDirectory directory, signs;
  require_all_ok(run_ranks({2}, [&](const World& world) {
    const StateDict state = state_at(world, 1);
    const bool is_slow = world.rank() == GlobalRank(1);
    Gate gate(directory.path());
    if (!is_slow) gate.open();
    const Work work = VALUE(
        start_save(world.group(), directory / "a", state, {}, {.timeout = aborts ? absl::Minutes(10) : kPatience}));
    // Not a barrier, which the abort could fail on the rank that leaves it last.
    if (!is_slow) write_file(signs / "started", "");
    if (is_slow) {
      while (!fs::exists(signs / "started")) absl::SleepFor(absl::Milliseconds(5));
      if (aborts) world.abort(absl::CancelledError("preempted"));
      while (fs::exists(directory / "a.partial")) absl::SleepFor(absl::Milliseconds(5));
      gate.open();
    }
    if (aborts) EXPECT_ERROR(work.wait(), kCancelled, "preempted");
    if (!aborts) EXPECT_ERROR(work.wait(), kDeadlineExceeded, "for global rank 1");
    EXPECT(names_in(directory.path()).empty());
  }));
}

TEST_CASE("a first member whose disk outlasts the others' patience does not publish", "[cpu]") {
  const TemporaryDirectory directory;
  on_ranks(2, [&](const World& world) {
    const StateDict state = state_at(world, 1);
    const bool is_slow = world.rank() == GlobalRank(0);
    Gate gate(directory.path());
    if (!is_slow) gate.open();
    const Work work = VALUE(start_save(world.group(), directory / "a", state, {}, {.timeout = kPatience}));
    if (!is_slow) EXPECT_ERROR(work.wait(), kDeadlineExceeded, "for global rank 0");
    EXPECT_OK(world.new_group(global_ranks({0, 1})));  // On the control link, so after the word that rank 1 gave up.
    if (!is_slow) return;
    gate.open();
    EXPECT_ERROR(work.wait(), kDeadlineExceeded, "for global rank 0");
    EXPECT(names_in(directory.path()).empty());
  });
}

TEST_CASE("a background save that fails after the last handle is dropped is logged", "[cpu]") {
  const TemporaryDirectory directory;
  const std::vector<Outcome> outcomes = run_ranks({1}, [&](const World& world) {
    intercept_file_calls(directory.path(),
                         [](const FileCall& call) { return call.name == "pwrite" ? fail_with(ENOSPC) : call.make(); });
    EXPECT_OK(start_save(world.group(), directory / "a", state_at(world, 1)));
  });
  require_all_ok(outcomes);
  CHECK(outcomes[0].output.find("No space left") != std::string::npos);
}

TEST_CASE("a forked child is refused at once while its parent saves", "[cpu]") {
  const TemporaryDirectory directory;
  on_ranks(1, [&](const World& world) {
    const StateDict state = state_at(world, 1);
    Gate gate(directory.path());
    const Work work = VALUE(start_save(world.group(), directory / "a", state));
    const std::vector<Outcome> child = run_processes(
        1, [&](int) { EXPECT_ERROR(latest(world.group(), directory.path()), kFailedPrecondition, "forked child"); });
    gate.open();
    require_all_ok(child);
    EXPECT_OK(work.wait());
  });
}

TEST_CASE("closing the world reports a background save whose failure nobody has seen", "[cpu]") {
  const TemporaryDirectory directory;
  require_all_ok(run_ranks({2}, [&](const World& world) {
    intercept_file_calls(directory.path(),
                         [](const FileCall& call) { return call.name == "pwrite" ? fail_with(EDQUOT) : call.make(); });
    EXPECT_OK(start_save(world.group(), directory / "a", state_at(world, 1)));
    EXPECT_ERROR(world.close(), kResourceExhausted, "start_save", "quota");
    EXPECT_ERROR(start_save(world.group(), directory / "a", {}), kFailedPrecondition, "closed");
  }));
}

}  // namespace
}  // namespace meshcomm::test
