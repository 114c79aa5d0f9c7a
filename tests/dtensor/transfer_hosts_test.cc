// Transfers among ranks that count as different hosts.
#include <cstring>
#include <thread>

#include "absl/time/clock.h"
#include "meshcomm/dtensor/transfer_state.h"
#include "tests/dtensor/samples.h"
#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace meshcomm::test {
namespace {

// A rank for each letter, which names its host.
Job job_on(const std::string& hosts) {
  return {.size = static_cast<int>(hosts.size()),
          .before_joining = [hosts](int rank) { setenv("MESHCOMM_HOST_ID", hosts.substr(rank, 1).c_str(), 1); }};
}

TEST_CASE("a transfer takes each box from the nearest host that has it", "[one host]") {
  on_ranks(job_on("abbac"), [](const World& world) {
    const int rank = world.rank().value();
    constexpr int64_t kCount = 1 << 18;  // Large enough to be shared between two holders.
    // Ranks 0 and 1 hold the first so many elements. Gives the elements that this rank sends to `receiver`.
    const auto sent_to = [&](int receiver, const Ints& held) {
      StateDict from, to;
      if (rank < 2)
        from["w"] = Pieces{{kCount}, DType::int64, {{{0}, tensor_of(world, iota(held[rank]), {held[rank]})}}};
      if (rank == receiver) to["w"] = meta_of({kCount});
      const int64_t bytes = run_counted(world, VALUE(Transfer::create(world.group(), from, to))).bytes_sent;
      if (rank == receiver) EXPECT(values_of(std::get<Tensor>(to["w"])) == iota(kCount));
      return bytes / 8;
    };
    EXPECT_EQ(sent_to(2, {kCount, kCount}), Ints{0, kCount, 0, 0, 0}[rank]);
    EXPECT_EQ(sent_to(3, {kCount, kCount}), Ints{kCount, 0, 0, 0, 0}[rank]);
    EXPECT_EQ(sent_to(4, {kCount, kCount}), Ints{kCount / 2, kCount / 2, 0, 0, 0}[rank]);
    EXPECT_EQ(sent_to(2, {kCount, 100}), Ints{kCount - 100, 100, 0, 0, 0}[rank]);
    EXPECT_EQ(sent_to(3, {100, kCount}), Ints{100, kCount - 100, 0, 0, 0}[rank]);
  });
}

// A rank that is alone on its host has a core to pack on, if the machine has two.
TEST_CASE("a started transfer packs the next round while one travels", "[one host]") {
  const bool peer_leaves = GENERATE(false, true);
  require_all_ok(run_ranks(job_on("ab"), [&](const World& world) {
    const bool sends = world.rank().value() == 0;
    const ProcessGroup side = VALUE(world.new_group(global_ranks({0, 1})));
    const Tensor turned = VALUE(tensor_of(world, sends ? iota(120'000, 1) : Ints(120'000), {300, 400}).transpose(0, 1));
    StateDict none, state = {{"w", turned}};
    const Transfer transfer = VALUE(
        Transfer::create(world.group(), sends ? state : none, sends ? none : state, {.scratch_bytes = 400 << 10}));
    std::optional<Work> work;
    if (sends) {
      const Tensor second_half = internal::TransferState::of(transfer)->pipeline().tensors[1];
      std::memset(second_half.data(), 0, second_half.nbytes());
      work = VALUE(transfer.start());
      // The first round cannot end before the barrier below.
      while (std::thread::hardware_concurrency() > 1 && bytes_of(second_half) == Bytes(second_half.nbytes()))
        absl::SleepFor(absl::Milliseconds(1));
    }
    EXPECT_OK(side.barrier());
    if (peer_leaves) {
      if (sends) EXPECT_ERROR(work->wait(), kUnavailable, "global rank 1");
      return;
    }
    EXPECT_OK(sends ? work->wait() : VALUE(transfer.start()).wait());
    EXPECT(values_of(VALUE(turned.transpose(0, 1))) == iota(120'000, 1));
    EXPECT_OK(transfer.run());
    EXPECT(values_of(VALUE(turned.transpose(0, 1))) == iota(120'000, 1));
  }));
}

}  // namespace
}  // namespace meshcomm::test
