// The library as a guest in another program: whose memory and log it uses, and what it leaves alone.
#include <spdlog/logger.h>
#include <spdlog/sinks/ostream_sink.h>

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "meshcomm/meshcomm.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

constexpr WorldOptions kOptions = {.timeout = absl::Seconds(60)};  // Programs may have theirs as a constant too.

Job pair_with(const Allocator* allocator, spdlog::logger* logger = nullptr) {
  return {2, {.timeout = kOptions.timeout, .allocator = allocator, .logger = logger}};
}

// Rows large enough for every path of the backends, resharded into columns and gathered.
DTensor reshard(const World& world) {
  constexpr int64_t kSide = 256;
  const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", -1}}));
  const Tensor whole = tensor_of(world, iota(kSide * kSide), {kSide, kSide});
  DTensor columns = VALUE(VALUE(DTensor::distribute(whole, mesh, {Shard{0}})).redistribute({Shard{1}}));
  EXPECT_EQ(values_of(VALUE(columns.full_tensor())), iota(kSide * kSide));
  return columns;
}

TEST_CASE("a world's tensors come from the program's allocator, and all go back to it") {
  std::mutex mutex;
  std::map<void*, Tensor> lent;
  std::vector<Tensor> returned;  // Kept, since work on a GPU may still be queued.
  const Allocator allocator = [&](int64_t bytes, Device device, Stream) {
    EXPECT(bytes > 0);
    const Tensor block = VALUE(Tensor::empty({bytes}, DType::uint8, device));
    const std::scoped_lock lock(mutex);
    lent[block.data()] = block;
    return std::shared_ptr<void>(block.data(), [&](void* data) {
      const std::scoped_lock lock(mutex);
      returned.push_back(lent.extract(data).mapped());
    });
  };
  on_ranks(pair_with(&allocator), [&](const World& world) {
    {
      const Tensor made[] = {VALUE(world.empty({3}, DType::int64)), VALUE(reshard(world).to_local())};
      EXPECT_EQ(VALUE(world.empty({0}, DType::int64)).numel(), 0);
      EXPECT_OK(world.close());
      const std::scoped_lock lock(mutex);
      for (const Tensor& tensor : made) EXPECT_EQ(lent.at(tensor.data()).nbytes(), tensor.nbytes());
    }
    const std::scoped_lock lock(mutex);
    if (world.device().is_cpu()) EXPECT_EQ(lent.size(), 0);
  });
}

TEST_CASE("an allocator that fails, throws or gives null is named, and a peer does not wait for it", "[cpu]") {
  bool runs_out = true;
  const Allocator allocator = [&](int64_t bytes, Device, Stream) -> absl::StatusOr<std::shared_ptr<void>> {
    if (!runs_out) return std::shared_ptr<void>(std::malloc(bytes), std::free);
    if (bytes == 1) return absl::UnavailableError("the pool is closed");
    if (bytes == 2) return std::shared_ptr<void>();
    throw std::runtime_error("out of pool");
  };
  on_ranks(pair_with(&allocator), [&](const World& world) {
    EXPECT_ERROR(world.empty({1}, DType::int8), kUnavailable, "WorldOptions::allocator", "the pool is closed");
    EXPECT_ERROR(world.empty({2}, DType::int8), kResourceExhausted, "2 bytes on cpu", "null");
    runs_out = world.rank() == GlobalRank(1);
    const DeviceMesh mesh = VALUE(DeviceMesh::create(world, {{"tp", 2}}));
    const absl::Status failure = DTensor::distribute(tensor_of(world, iota(4), {4}), mesh, {Shard{0}}).status();
    EXPECT(absl::StrContains(failure.message(), "out of pool"));
  });
}

TEST_CASE("the program's logger takes every line, with its rank, as MESHCOMM_LOG allows", "[cpu]") {
  const bool verbose = GENERATE(false, true);
  std::ostringstream lines;
  auto logger = std::make_unique<spdlog::logger>("host", std::make_shared<spdlog::sinks::ostream_sink_mt>(lines));
  logger->set_pattern("%n %l %v");
  Job job = pair_with(nullptr, logger.get());
  job.before_joining = [&](int) { setenv("MESHCOMM_LOG", verbose ? "info" : "", 1); };
  const std::vector<Outcome> outcomes = run_ranks(job, [&](const World& world) {
    logger.reset();
    const std::string rank = "meshcomm rank " + std::to_string(world.rank().value());
    const Tensor tensor = VALUE(world.empty({1 + world.rank().value()}, DType::int8));
    EXPECT_ERROR(world.group().all_reduce(tensor), kFailedPrecondition);
    world.close().IgnoreError();
    EXPECT_EQ(absl::StrContains(lines.str(), "host info " + rank + ": joined a world of 2"), verbose);
    EXPECT(absl::StrContains(lines.str(), "host error " + rank + ": FAILED_PRECONDITION"));
  });
  require_all_ok(outcomes);
  for (const Outcome& outcome : outcomes) CHECK(outcome.output.empty());
}

// Each signal's handler, and whether this thread blocks it.
std::vector<std::pair<void (*)(int), int>> signal_state() {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  std::vector<std::pair<void (*)(int), int>> state;
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action = {};
    sigaction(number, nullptr, &action);
    state.emplace_back(action.sa_handler, sigismember(&blocked, number));
  }
  return state;
}

// The simulator has a signal handler of its own.
TEST_CASE("a job that succeeds prints nothing and leaves every signal as it was", "[cpu]") {
  decltype(signal_state()) before;
  const auto note_signals = [&](int) { before = signal_state(); };
  const std::vector<Outcome> outcomes = run_ranks({3, kOptions, note_signals}, [&](const World& world) {
    reshard(world);
    EXPECT_OK(VALUE(world.group().start({op::Barrier{}})).wait());
    EXPECT(signal_state() == before);
    if (world.rank() == GlobalRank(0)) EXPECT_OK(world.close());
  });
  require_all_ok(outcomes);
  for (const Outcome& outcome : outcomes) CHECK(outcome.output == "");
}

TEST_CASE("the library refers to nothing that exits, handles a signal or writes to standard output", "[cpu]") {
  const Outcome listing = run_program({NM, "--undefined-only", MESHCOMM_LIBRARY});
  REQUIRE(listing.ok());
  const std::set<std::string> symbols = absl::StrSplit(listing.output, absl::ByAnyChar(" @\n"));
  REQUIRE(symbols.contains("mmap"));
  for (const char* name : {"exit", "_exit", "_Exit", "quick_exit", "signal", "__sysv_signal", "sigaction", "raise",
                           "stdout", "printf", "__printf_chk", "puts", "_ZSt4cout"}) {
    CAPTURE(name);
    CHECK_FALSE(symbols.contains(name));
  }
}

}  // namespace
}  // namespace meshcomm::test
