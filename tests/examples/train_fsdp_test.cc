#include <csignal>
#include <future>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/checkpoint/checkpoint.h"
#include "tests/checkpoint/files.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

// One training run, over as many jobs as it takes.
class Training {
 public:
  // Each rank notes its pid, and reads the number of steps when it starts.
  Outcome run(int ranks, int steps, int restarts = 0) const {
    write_file(files_ / "steps", absl::StrCat(steps));
    return run_program({MESHCOMM_COMMAND, "run", "-n", absl::StrCat(ranks), "--max-restarts", absl::StrCat(restarts),
                        "sh", "-c", R"sh(echo $$ > "$1/pid$RANK"; exec "$0" "$1/saved" "$(cat "$1/steps")")sh",
                        TRAIN_FSDP, files_.path()});
  }

  // Runs four ranks with no end in sight, and kills one once there is a checkpoint. Sets `steps` to a number that no
  // checkpoint has reached, and at which a restarted job ends.
  Outcome run_and_kill(int victim, int restarts, int& steps) const {
    std::future<void> killer = std::async(std::launch::async, [&] {
      const absl::Time deadline = absl::Now() + kProcessDeadline;
      while (!fs::exists(checkpoint(100)) && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
      EXPECT(fs::exists(checkpoint(100)));
      const pid_t pid = std::stoi(read_file(files_ / absl::StrCat("pid", victim)));
      EXPECT(pid > 1 && kill(pid, SIGSTOP) == 0);
      // Without that rank, only the save that is under way can still end.
      for (steps = 100; fs::exists(checkpoint(steps));) steps += 100;
      write_file(files_ / "steps", absl::StrCat(steps += 150));
      kill(pid, SIGKILL);
    });
    Outcome outcome = run(4, INT32_MAX - 1, restarts);
    killer.get();
    return outcome;
  }

  fs::path checkpoint(int step) const { return files_ / "saved" / absl::StrCat("step-", step); }

 private:
  TemporaryDirectory files_;
};

// Compares the parameters and Adam's state, bit for bit if `tolerance` is 0.
void expect_alike(const fs::path& first, const fs::path& second, float tolerance) {
  on_ranks(1, [&](const World& world) {
    StateDict one = VALUE(checkpoint::describe(first)), other = VALUE(checkpoint::describe(second));
    EXPECT_OK(checkpoint::load(world.group(), first, one));
    EXPECT_OK(checkpoint::load(world.group(), second, other));
    EXPECT_EQ(one.size(), 9);
    for (const auto& [name, entry] : one) {
      const Context context(name);
      const Tensor a = std::get<Tensor>(entry), b = std::get<Tensor>(other.at(name));
      if (tolerance == 0) EXPECT_EQ(bytes_of(a), bytes_of(b));
      const std::vector<float> x = values_of<float>(a), y = values_of<float>(b);
      for (size_t at = 0; at < x.size(); ++at) EXPECT(std::abs(x[at] - y[at]) <= tolerance);
    }
  });
}

void expect_like_unbroken(const Training& training, int steps, float tolerance) {
  const Training unbroken;
  require_all_ok({unbroken.run(4, steps)});
  expect_alike(unbroken.checkpoint(steps), training.checkpoint(steps), tolerance);
}

TEST_CASE("training that is killed resumes to the same bits on its mesh, and within rounding on another", "[cpu]") {
  const int ranks = GENERATE(4, 3);
  const Training training;
  int steps = 0;
  CHECK(training.run_and_kill(ranks == 4 ? 0 : 3, 0, steps).exit_code == 128 + SIGKILL);
  const Outcome resumed = training.run(ranks, steps);
  require_all_ok({resumed});
  CHECK(resumed.output.find("resumed after step") != std::string::npos);
  expect_like_unbroken(training, steps, ranks == 4 ? 0 : 1e-4F);
}

TEST_CASE("training that loses a rank is restarted, and finishes from its last checkpoint", "[cpu]") {
  const Training training;
  int steps = 0;
  const Outcome outcome = training.run_and_kill(2, 1, steps);
  require_all_ok({outcome});
  INFO(outcome.output);
  CHECK(outcome.output.find("global rank 2") != std::string::npos);
  CHECK(outcome.output.find("resumed after step") != std::string::npos);
  expect_like_unbroken(training, steps, 0);
}

TEST_CASE("a failure that all ranks share is reported once", "[cpu]") {
  const TemporaryDirectory directory;
  write_file(directory / "step-1" / "notes.txt", "in the way");
  const Outcome outcome = run_program({MESHCOMM_COMMAND, "run", "-n", "3", TRAIN_FSDP, directory.path(), "1"});
  INFO(outcome.output);
  CHECK(outcome.exit_code == 1);
  CHECK(outcome.output.find("train_fsdp: ") != std::string::npos);
  CHECK(outcome.output.find("train_fsdp: ") == outcome.output.rfind("train_fsdp: "));
}

TEST_CASE("training learns, with no launcher too", "[cpu]") {
  const TemporaryDirectory directory;
  const Outcome outcome = run_program({TRAIN_FSDP, directory / "new", "600"});
  require_all_ok({outcome});
  const auto loss_at = [&](int step) {
    const std::string label = absl::StrCat("step ", step, ": loss ");
    return std::stod(outcome.output.substr(outcome.output.find(label) + label.size()));
  };
  CHECK(loss_at(600) < loss_at(100) / 4);
  CHECK(run_program({TRAIN_FSDP, directory / "new", "many"}).exit_code == 2);
}

}  // namespace
}  // namespace meshcomm::test
