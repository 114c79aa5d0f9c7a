#include "tests/support/ranks.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <future>

#include "absl/time/clock.h"
#include "tests/support/hosts.h"

namespace meshcomm::test {
namespace {

// Where rank 0 leaves its address for the processes forked beside it.
struct Noticeboard {
  std::atomic<size_t> length;
  char text[4000];
};

std::string share_through(Noticeboard& board, int rank, const std::string& text) {
  if (rank == 0) {
    EXPECT(text.size() <= sizeof(board.text));
    std::memcpy(board.text, text.data(), text.size());
    board.length = text.size();
  }
  while (board.length == 0) absl::SleepFor(absl::Milliseconds(1));
  return {board.text, board.length};
}

// MESHCOMM_TEST_HOSTS spreads every job over that many hosts.
const Hosts* hosts_for_every_job() {
  const char* const count = std::getenv("MESHCOMM_TEST_HOSTS");
  if (count == nullptr) return nullptr;
  static const std::optional<Hosts> hosts = Hosts::create(std::stoi(count));
  if (!hosts) std::exit(0);
  return &*hosts;
}

// Two hosts each take a run of ranks, and more take them in turn.
int host_of(int rank, int ranks, int hosts) { return hosts == 2 ? 2 * rank / ranks : rank % hosts; }

// A test may move from `world`, to drop it early.
void run_or_abort(World&& world, const std::function<void(const World&)>& body) {
  try {
    body(world);
  } catch (const std::exception& error) {
    world.abort(absl::AbortedError(std::string("a check failed: ") + error.what()));
    throw;
  }
}

}  // namespace

std::vector<Outcome> run_ranks(const Job& job, const std::function<void(const World&)>& body) {
  const Hosts* const hosts = hosts_for_every_job();
  void* const page = mmap(nullptr, sizeof(Noticeboard), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EXPECT(page != MAP_FAILED);
  std::vector<Outcome> outcomes = run_processes(job.size, [&](int rank) {
    if (hosts != nullptr) hosts->enter(host_of(rank, job.size, hosts->count()));
    // Ranks may share a real GPU only if NCCL takes each for another host.
    if (const char* const host = std::getenv("NCCL_HOSTID"))
      setenv("NCCL_HOSTID", (host + std::to_string(rank)).c_str(), 1);
    if (job.before_joining) job.before_joining(rank);
    const auto share = [&](const std::string& text) {
      return share_through(*static_cast<Noticeboard*>(page), rank, text);
    };
    run_or_abort(VALUE(World::connect(share, GlobalRank(rank), job.size, job.options)), body);
  });
  munmap(page, sizeof(Noticeboard));
  return outcomes;
}

void on_ranks(const Job& job, const std::function<void(const World&)>& body) {
  if (const char* const most = std::getenv("MESHCOMM_TEST_MAX_RANKS"); most != nullptr && job.size > std::stoi(most)) {
    std::printf("Left out a job of %d ranks.\n", job.size);
    return;
  }
  if (std::getenv("MESHCOMM_TEST_THREADS") != nullptr && !job.before_joining) return on_threads(job, body);
  require_all_ok(run_ranks(job, [&](const World& world) {
    body(world);
    EXPECT_OK(world.close());
  }));
}

void run_threads(int size, const WorldOptions& options, const std::function<void(const World&)>& body) {
  Noticeboard board{};
  std::vector<std::future<void>> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank] {
      const auto share = [&](const std::string& text) { return share_through(board, rank, text); };
      run_or_abort(VALUE(World::connect(share, GlobalRank(rank), size, options)), body);
    }));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

void on_threads(const Job& job, const std::function<void(const World&)>& body) {
  require_all_ok(run_processes(1, [&](int) {
    run_threads(job.size, job.options, [&](const World& world) {
      body(world);
      EXPECT_OK(world.close());
    });
  }));
}

std::vector<GlobalRank> global_ranks(const std::vector<int>& values) { return {values.begin(), values.end()}; }

}  // namespace meshcomm::test
