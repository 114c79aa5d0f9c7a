// Random programs with a random fault. There must be no hang, no wrong data with an OK status, no wrong culprit, and
// nothing left behind. MESHCOMM_CHAOS_SEEDS=FIRST,COUNT picks other runs than the short slice.
#include <sys/time.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <set>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tests/diagnosis/chaos_program.h"
#include "tests/support/hosts.h"

namespace meshcomm::test {
namespace {

using Fault = Chaos::Fault;

// Most of a run's time is spent asleep.
constexpr int kRunsAtOnce = 16;

// Shared by the processes of one run.
struct Board {
  std::atomic<int64_t> struck_at;
  std::atomic<int> failures;
};

// Shared by all runs.
struct Totals {
  std::atomic<int> next_seed, runs, runs_with_errors, cuts, wrong_runs;
  std::atomic<int64_t> slowest_news[2];  // Of a kill, and of a cut.
};

// The ranks of which the message says `what`.
std::set<int> accused(const std::string& message, std::string_view what) {
  constexpr std::string_view kRank = "global rank ";
  std::set<int> ranks;
  for (size_t at = message.find(what); at != std::string::npos; at = message.find(what, at + 1)) {
    ranks.insert(std::stoi(message.substr(message.rfind(kRank, at) + kRank.size())));
  }
  return ranks;
}

class Run {
 public:
  Run(int seed, const std::optional<Hosts>& hosts, Totals& totals)
      : chaos_(seed, hosts.has_value()), hosts_(chaos_.fault == Fault::cut ? &*hosts : nullptr), totals_(totals) {}

  // What went wrong; empty if nothing did.
  std::string play() {
    const bool may_stall = chaos_.fault == Fault::stop || chaos_.fault == Fault::misdirect;
    const Job job{chaos_.size, {.timeout = absl::Seconds(may_stall ? 3 : 40)}, [this](int rank) {
                    if (hosts_ != nullptr) hosts_->enter(host_of(rank));
                    choose_backend(chaos_.backend, rank, chaos_.seed);
                    held_before_ = holdings();
                  }};
    const std::vector<Outcome> outcomes = run_ranks(job, [this](const World& world) { play_rank(world); });
    if (hosts_ != nullptr) hosts_->mend(host_of(chaos_.victim));

    bool is_right = chaos_.fault != Fault::misdirect || board_->failures > 0;
    std::string outputs;
    for (int rank = 0; rank < chaos_.size; ++rank) {
      const Outcome& outcome = outcomes[rank];
      const bool was_killed = rank == chaos_.victim && (chaos_.fault == Fault::kill || chaos_.fault == Fault::stop) &&
                              outcome.signal == SIGKILL && !contains(outcome.output, "still running");
      is_right &= outcome.ok() || was_killed;
      absl::StrAppend(&outputs, "-- rank ", rank, ", exit code ", outcome.exit_code, ", signal ", outcome.signal, "\n",
                      outcome.output);
    }
    ++totals_.runs;
    totals_.wrong_runs += !is_right;
    totals_.cuts += hosts_ != nullptr;
    totals_.runs_with_errors += board_->failures > 0;
    return is_right ? "" : absl::StrCat("== ", chaos_.describe(), "\n", outputs);
  }

 private:
  int host_of(int rank) const { return chaos_.size == 2 ? rank : rank / 2; }

  void play_rank(const World& world) {
    const int rank = rank_of(world);
    joined_.meet(world);
    absl::Status status = run_chaos(chaos_, world, [this] { return strike(); });
    if (absl::IsCancelled(status)) status = absl::OkStatus();  // The victim leaves.
    if (!status.ok()) note_news();
    if (rank != chaos_.victim) {
      ended_.arrive();
      // Only a death is passed on by a rank that stays.
      const bool is_death = chaos_.fault == Fault::kill || chaos_.fault == Fault::exit;
      if (chaos_.others_stay && is_death && !status.ok() && !world.device().is_cuda()) ended_.await(chaos_.size - 1);
    }
    if (cutter_.joinable()) cutter_.join();
    status.Update(world.close());
    const_cast<World&>(world) = {};
    if (!status.ok()) judge(status, rank);
    // CUDA keeps threads and descriptors of its own.
    if (chaos_.backend == Backend::nccl) return EXPECT_EQ(holdings().shared_mappings, 0);
    expect_holdings(held_before_);
  }

  void note_news() const {
    const bool is_cut = chaos_.fault == Fault::cut;
    if ((chaos_.fault != Fault::kill && !is_cut) || board_->struck_at == 0) return;
    const int64_t time = absl::GetCurrentTimeNanos() - board_->struck_at;
    std::atomic<int64_t>& slowest = totals_.slowest_news[is_cut];
    for (int64_t known = slowest; known < time && !slowest.compare_exchange_weak(known, time);) {
    }
  }

  // A timer's signal finds the victim at any instruction of any thread.
  absl::Status strike() {
    if (chaos_.fault == Fault::leave) return absl::CancelledError("");
    if (chaos_.fault == Fault::misdirect) return absl::OkStatus();
    if (chaos_.fault == Fault::cut) {
      cutter_ = std::thread([this] {
        hosts_->cut(host_of(chaos_.victim));
        board_->struck_at = absl::GetCurrentTimeNanos();
      });
      // The cut takes some milliseconds to come, in which the program could end.
      if (chaos_.others_stay) cutter_.join();
      return absl::OkStatus();
    }
    static const Run* struck = nullptr;
    struck = this;
    struct sigaction action = {};
    action.sa_handler = [](int) {
      const Chaos& chaos = struck->chaos_;
      struck->board_->struck_at = std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
      if (chaos.fault == Fault::exit) _exit(0);
      if (chaos.fault == Fault::delay) return absl::SleepFor(chaos.pause);
      raise(chaos.fault == Fault::kill ? SIGKILL : SIGSTOP);
    };
    sigaction(SIGALRM, &action, nullptr);
    const itimerval timer{.it_value = absl::ToTimeval(chaos_.offset)};
    setitimer(ITIMER_REAL, &timer, nullptr);
    return absl::OkStatus();
  }

  void judge(const absl::Status& status, int rank) const {
    ++board_->failures;
    const Context context(status.ToString());
    std::string message(status.message());
    // A leaver can say no goodbye to a rank on another host that has not linked to it yet.
    if (chaos_.fault == Fault::leave) {
      absl::StrReplaceAll({{" died or left before this rank first reached it", " left the world."}}, &message);
    }
    const std::set<int> victim = {chaos_.victim};
    EXPECT(chaos_.fault != Fault::delay);
    if (chaos_.fault == Fault::cut) return judge_cut(status, rank);
    const bool has_died = chaos_.fault == Fault::kill || chaos_.fault == Fault::exit;
    EXPECT_EQ(accused(message, " died"), has_died ? victim : std::set<int>());
    EXPECT_EQ(accused(message, "does not answer"), chaos_.fault == Fault::stop ? victim : std::set<int>());
    if (has_died || chaos_.fault == Fault::leave) EXPECT(absl::IsUnavailable(status));
    // Others that left must be said to have done so after a failure.
    std::set<int> leavers = accused(message, " left the world.");
    leavers.merge(accused(message, " left without"));
    if (chaos_.fault == Fault::leave) EXPECT_EQ(leavers, victim);
    EXPECT(contains(message, culprit(chaos_.victim)));
  }

  // Each side blames the other.
  void judge_cut(const absl::Status& status, int rank) const {
    EXPECT_ERROR(status, kUnavailable, "cannot be reached");
    const auto is_cut_off = [&](int some) { return host_of(some) == host_of(chaos_.victim); };
    for (const int blamed : accused(status.ToString(), "cannot be reached"))
      EXPECT(is_cut_off(blamed) != is_cut_off(rank));
  }

  const Chaos chaos_;
  const Hosts* const hosts_;
  Totals& totals_;
  const std::shared_ptr<Board> board_ = shared_with_forks<Board>();
  const Gate joined_, ended_;
  Holdings held_before_{};
  std::thread cutter_;
};

TEST_CASE("a random fault in a random program is blamed on its rank") {
  int first = 0;
  int count = 28;
  if (const char* const seeds = std::getenv("MESHCOMM_CHAOS_SEEDS")) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(seeds, ',');
    REQUIRE((absl::SimpleAtoi(parts.first, &first) && absl::SimpleAtoi(parts.second, &count)));
  }
  const std::shared_ptr<Totals> totals = shared_with_forks<Totals>();
  totals->next_seed = first;
  const auto work = [&](int) {
    const bool has_gloo = std::count(std::begin(kBuiltBackends), std::end(kBuiltBackends), Backend::gloo) > 0;
    const std::optional<Hosts> hosts = has_gloo ? Hosts::create(3) : std::nullopt;
    for (int seed = totals->next_seed++; seed < first + count; seed = totals->next_seed++) {
      std::cout << Run(seed, hosts, *totals).play() << std::flush;
    }
  };
  const std::vector<Outcome> outcomes = run_processes(kRunsAtOnce, work, kProcessDeadline * (2 + count / 100));
  for (const Outcome& outcome : outcomes) std::cout << (totals->wrong_runs > 0 ? outcome.output : "");
  std::cout << totals->runs << " runs, of which " << totals->cuts << " cut a link and " << totals->runs_with_errors
            << " ended in errors. The slowest news took " << absl::Nanoseconds(totals->slowest_news[0].load())
            << " after a kill, and " << absl::Nanoseconds(totals->slowest_news[1].load()) << " after a cut.\n";
  require_all_ok(outcomes);
  CHECK(totals->runs == count);
  CHECK(totals->wrong_runs == 0);
}

}  // namespace
}  // namespace meshcomm::test
