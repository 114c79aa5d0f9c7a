// What a small call costs, and what piles up over many calls, groups and worlds.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <utility>

#include "absl/time/clock.h"
#include "tests/diagnosis/backends.h"
#include "tests/dtensor/allocations.h"
#include "tests/tools/commands.h"

namespace {
thread_local const std::function<void()>* instead_of_yielding = nullptr;
}

// Lets one thread be both ranks: when the first would yield to its peer, the peer's call is made there and then.
extern "C" int sched_yield() noexcept {
  if (instead_of_yielding == nullptr) return static_cast<int>(syscall(SYS_sched_yield));
  (*std::exchange(instead_of_yielding, nullptr))();
  return 0;
}

namespace meshcomm::test {
namespace {

// The kernel kills the process if this thread makes any other system call. Reading the clock is one only on a machine
// whose clock the vDSO cannot read.
void forbid_system_calls() {
  sock_filter filter[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 2, 0),
                          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 1, 0),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const sock_fprog program{std::size(filter), filter};
  EXPECT(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

struct Member {
  World world;
  ProcessGroup group;
  Tensor one, two, more;
};

std::array<Member, 2> both_members() {
  std::array<Member, 2> members;
  run_threads(2, {}, [&](const World& world) {
    members[rank_of(world)] = {world, world.group(), tensor_of(world, {1}, {1}), tensor_of(world, {1, 2}, {2}),
                               tensor_of(world, {3, 4}, {2})};
  });
  return members;
}

TEST_CASE("a small call on shared memory makes no allocation and no system call") {
  const bool is_traced = GENERATE(false, true);
  const Scratch directory;
  require_all_ok(run_processes(1, [&](int) {
    if (is_traced) setenv("MESHCOMM_TRACE", directory.file(".").c_str(), 1);
    const std::array<Member, 2> members = both_members();
    const CallOptions labelled{.label = "a label that is too long to fit inside its string"};
    const std::function<absl::Status(const Member&)> calls[] = {
        [&](const Member& m) { return m.group.all_reduce(m.one, ReduceOp::max, labelled); },
        [](const Member& m) { return m.group.broadcast(m.one, GlobalRank(1)); },
        [](const Member& m) { return m.group.all_gather(m.one, m.two); },
        [](const Member& m) { return m.group.reduce_scatter(m.two, m.one); },
        [](const Member& m) { return m.group.all_to_all(m.two, m.more); },
        [](const Member& m) { return m.group.barrier(); },
        [&](const Member& m) {
          return &m == members.data() ? m.group.recv(m.one, GroupRank(1)) : m.group.send(m.one, GroupRank(0));
        }};
    bool all_ok = true;
    size_t next = 0;
    const std::function<void()> second = [&] { all_ok &= calls[next](members[1]).ok(); };
    const auto make_calls = [&](int rounds) {
      for (size_t call = 0; call < rounds * std::size(calls); ++call) {
        next = call % std::size(calls);
        instead_of_yielding = &second;
        all_ok &= calls[next](members[0]).ok();
      }
    };
    make_calls(1);
    const int64_t before = allocation_count();
    forbid_system_calls();
    make_calls(100);
    syscall(SYS_exit_group, !all_ok ? 2 : allocation_count() != before ? 3 : 0);
  }));
}

TEST_CASE("a recv that is repeated allocates nothing when its sender is first late") {
  require_all_ok(run_processes(1, [](int) {
    const std::array<Member, 2> members = both_members();
    bool all_ok = true;
    const std::function<void()> send = [&] { all_ok &= members[1].group.send(members[1].one, GroupRank(0)).ok(); };
    const auto recv = [&] { all_ok &= members[0].group.recv(members[0].one, GroupRank(1)).ok(); };
    send();
    recv();
    const int64_t before = allocation_count();
    instead_of_yielding = &send;
    recv();
    syscall(SYS_exit_group, !all_ok ? 2 : allocation_count() != before ? 3 : 0);
  }));
}

TEST_CASE("a short exchange whose peer is ready ends within start(), with no allocation and no system call") {
  require_all_ok(run_processes(1, [](int) {
    const std::array<Member, 2> members = both_members();
    const Op both[] = {op::Recv{members[0].more, GroupRank(1)}, op::Send{members[0].one, GroupRank(1)}};
    bool all_ok = true;
    const auto exchange = [&] {
      all_ok &= members[1].group.send(members[1].two, GroupRank(0)).ok();
      const absl::StatusOr<Work> work = members[0].group.start(both);
      all_ok &= work.ok() && work->done() && work->wait().ok();
      all_ok &= members[1].group.recv(members[1].one, GroupRank(0)).ok();
    };
    exchange();
    EXPECT_EQ(values_of(members[0].more), (Ints{1, 2}));
    const int64_t before = allocation_count();
    forbid_system_calls();
    for (int round = 0; round < 100; ++round) exchange();
    syscall(SYS_exit_group, !all_ok ? 2 : allocation_count() != before ? 3 : 0);
  }));
}

int64_t resident_bytes() {
  malloc_trim(0);
  int64_t size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

int64_t heap_bytes() { return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd); }

// After a tenth of the rounds, the rest must add nothing to speak of.
void expect_flat(int rounds, const std::function<void()>& round, int64_t allowance = 256 << 10,
                 absl::Duration lag = absl::ZeroDuration()) {
  // What is dropped may be held for up to `lag`, and is then freed by the next drop. Its communicator goes when
  // another group is made after that.
  const auto settle = [&] {
    for (int count = 0; count < 3; ++count) {
      absl::SleepFor(lag);
      round();
    }
  };
  for (int count = 0; count < rounds / 10; ++count) round();
  settle();
  const Holdings held = holdings();
  const int64_t heap = heap_bytes();
  const int64_t resident = resident_bytes();
  for (int count = rounds / 10; count < rounds; ++count) round();
  settle();
  const Context context("growth of " + std::to_string(heap_bytes() - heap) + " bytes on the heap and " +
                        std::to_string(resident_bytes() - resident) + " resident");
  const Holdings now = holdings();
  // A dropped group lingers until its peers have checked what it sent.
  EXPECT(now.descriptors <= held.descriptors + 8 && now.threads <= held.threads + 4 &&
         now.shared_mappings <= held.shared_mappings + 4);
  EXPECT(heap_bytes() - heap < allowance);
#ifndef WITH_SANITIZER  // Which holds on to what is freed.
  EXPECT(resident_bytes() - resident < 4 << 20);
#endif
}

// One thread is both ranks, so that this is quick on a busy machine too.
TEST_CASE("memory, descriptors and threads stay flat over a million calls") {
  require_all_ok(run_processes(1, [](int) {
    const std::array<Member, 2> members = both_members();
    expect_flat(100, [&] {
      bool all_ok = true;
      for (int call = 0; call < 5000; ++call) {
        for (const Member& m : members) all_ok &= m.group.broadcast(m.one, GroupRank(0)).ok();
        all_ok &= members[1].group.send(members[1].two, GroupRank(0)).ok();
        all_ok &= members[0].group.recv(members[0].two, GroupRank(1)).ok();
      }
      EXPECT(all_ok);
      const auto start_large = [](const Member& m) {
        const Tensor large = VALUE(m.world.empty({2000}, DType::uint64));
        return VALUE(m.group.start({op::AllReduce{large, large, ReduceOp::max}}));
      };
      for (const Work& work : {start_large(members[0]), start_large(members[1])}) EXPECT_OK(work.wait());
    });
  }));
}

TEST_CASE("memory, descriptors and threads stay flat over a thousand groups") {
  EVERY_BACKEND(backend);
  on_ranks(job_on(backend, 2), [&](const World& world) {
    const Op sum = sum_of_ones(world);
    const auto round = [&] {
      EXPECT_OK(complete_batch(VALUE(world.new_group(global_ranks({0, 1}))), {sum}));
      if (backend == Backend::nccl) absl::SleepFor(absl::Milliseconds(10));
    };
    // The simulator remembers each communicator that was destroyed, to catch a later use. On GPUs a dropped group
    // also waits for the watchdog's patrol, so the pause keeps the number held at once from depending on the machine's
    // speed.
    backend == Backend::nccl ? expect_flat(1000, round, 2 << 20, absl::Milliseconds(300)) : expect_flat(1000, round);
  });
}

TEST_CASE("memory, descriptors and threads stay flat over a thousand worlds, failed ones among them") {
  require_all_ok(run_processes(1, [](int) {
    setenv("MESHCOMM_LOG", "off", 1);
    int made = 0;
    expect_flat(1000, [&] {
      const bool fails = ++made % 4 == 0;
      run_threads(2, {}, [&](const World& world) {
        const absl::Status status = complete_batch(world.group(), {sum_of_ones(world)});
        if (fails) return world.abort(absl::CancelledError("enough"));
        EXPECT_OK(status);
      });
    });
  }));
}

}  // namespace
}  // namespace meshcomm::test
