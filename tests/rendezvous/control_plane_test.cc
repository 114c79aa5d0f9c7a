#include <fcntl.h>
#include <sys/mman.h>

#include <csignal>
#include <random>
#include <thread>

#include "absl/time/clock.h"
#include "meshcomm/rendezvous/wire.h"
#include "tests/rendezvous/planes.h"
#include "tests/support/catch.h"
#include "tests/support/hosts.h"

namespace meshcomm::test {
namespace {

using internal::FileDescriptor;

FileDescriptor file_of_size(int size) {
  FileDescriptor file(memfd_create("test", MFD_CLOEXEC));
  EXPECT(ftruncate(file.get(), size) == 0);
  return file;
}

void require_ok_but_killed(std::vector<Outcome> outcomes, int killed) {
  REQUIRE(outcomes[killed].signal == SIGKILL);
  REQUIRE(outcomes[killed].output.empty());
  outcomes[killed] = {};
  require_all_ok(outcomes);
}

TEST_CASE("random traffic arrives whole and in order, and before the sender's departure") {
  const Spread spread = GENERATE(Spread::one_host, Spread::many_hosts);
  const int seed = GENERATE(1, 2, 3, 4, 5);
  constexpr int kSize = 4;
  const auto script = [&](int from, int to) {
    std::mt19937 random(seed * 100 + from * 10 + to);
    std::vector<std::pair<std::string, std::string>> messages(random() % 30);
    for (auto& [topic, payload] : messages) {
      topic = std::string(random() % 3, 't');
      payload = std::string(random() % (1 << random() % 21), static_cast<char>(random()));
    }
    return messages;
  };
  require_all_ok(run_planes(kSize, spread, [&](ControlPlane& plane, int rank) {
    plane.start({});
    for (int to = 0; to < kSize; ++to) {
      for (const auto& [topic, payload] : script(rank, to)) send(plane, to, payload, topic);
    }
    if (rank == seed % kSize) return;
    for (int from = 0; from < kSize; ++from) {
      for (const auto& [topic, payload] : script(from, rank))
        EXPECT(VALUE(receive(plane, from, topic)).payload == payload);
    }
    EXPECT_ERROR(receive(plane, seed % kSize), kUnavailable, "left the world.");
  }));
}

TEST_CASE("what a rank sent just before leaving is kept for one that starts later") {
  const Spread spread = GENERATE(Spread::one_host, Spread::many_hosts);
  const Gate left;
  const std::string large(8 << 20, 'x');
  require_all_ok(run_planes(2, spread, [&](ControlPlane& plane, int rank) {
    if (rank == 0) {
      plane.start({});
      send(plane, 1, large);
      plane.notify(GlobalRank(1), "last words");
      EXPECT_OK(plane.peer_status(GlobalRank(1)));
      plane.leave(absl::DataLossError("the disk is gone."));
      EXPECT_ERROR(receive(plane, 1), kFailedPrecondition, "closed");
      EXPECT_ERROR(plane.ask({GlobalRank(1)}, "", absl::InfiniteFuture())[0], kFailedPrecondition, "closed");
      return left.arrive();
    }
    left.await(1);
    std::vector<std::string> events;
    const Gate departed;
    plane.start({.on_notice = [&](GlobalRank, const std::string& notice) { events.push_back(notice); },
                 .on_departure =
                     [&](GlobalRank peer) {
                       events.push_back(to_string(peer));
                       departed.arrive();
                     }});
    departed.await(1);
    EXPECT_EQ(events, std::vector<std::string>{"last words", "GlobalRank(0)"});
    EXPECT(VALUE(receive(plane, 0)).payload == large);
    EXPECT_ERROR(receive(plane, 0), kUnavailable, "global rank 0 on ", "left", "the disk is gone.");
  }));
}

TEST_CASE("a killed rank is said to have died, after all that it sent") {
  const Spread spread = GENERATE(Spread::one_host, Spread::many_hosts);
  const int victim = GENERATE(0, 2);
  const auto body = [&](ControlPlane& plane, int rank) {
    plane.start({});
    greet_all(plane);
    if (rank == victim) {
      for (int peer = 0; peer < 3; ++peer) send(plane, peer, "last");
      raise(SIGKILL);
    }
    EXPECT_EQ(VALUE(receive(plane, victim)).payload, "last");
    EXPECT_ERROR(receive(plane, victim), kUnavailable, plane.describe(GlobalRank(victim)) + " died:");
    send(plane, victim, "nobody reads this, and no signal comes of it");
    EXPECT_ERROR(plane.ask({GlobalRank(victim)}, "", absl::InfiniteFuture())[0], kUnavailable, "died:");
  };
  require_ok_but_killed(run_planes(3, spread, body), victim);
}

TEST_CASE("a rank that went before any link was made is reported when first asked for") {
  const Spread spread = GENERATE(Spread::one_host, Spread::many_hosts);
  const Gate left;
  const auto body = [&](ControlPlane& plane, int rank) {
    plane.start({});
    if (rank == 0) raise(SIGKILL);
    EXPECT_ERROR(receive(plane, 0), kUnavailable, "global rank 0 on ", spread == Spread::one_host ? "died:" : "died");
    if (rank == 1) {
      plane.leave(plane.peer_status(GlobalRank(0)));
      return left.arrive();
    }
    left.await(1);
    EXPECT_ERROR(receive(plane, 1), kUnavailable, "global rank 1 on ",
                 spread == Spread::one_host ? "after a failure: global rank 0 on " : "died or left");
  };
  require_ok_but_killed(run_planes(3, spread, body), 0);
}

TEST_CASE("questions are answered by those who can, and a stopped or unstarted rank is only late") {
  const Gate asked;
  const auto body = [&](ControlPlane& plane, int rank) {
    if (rank == 2) asked.await(1);
    if (rank == 3) raise(SIGSTOP);
    plane.start({.on_question = [rank](GlobalRank from, const std::string& question) {
      return question + " " + std::to_string(from.value()) + std::to_string(rank);
    }});
    if (rank != 0) return EXPECT_ERROR(receive(plane, 0), kUnavailable, "left");

    for (const auto& answer : plane.ask({GlobalRank(2), GlobalRank(3)}, "old", absl::Now() + absl::Milliseconds(50))) {
      EXPECT_ERROR(answer, kDeadlineExceeded, "global rank ");
    }
    EXPECT_OK(plane.peer_status(GlobalRank(2)));
    EXPECT_OK(plane.peer_status(GlobalRank(3)));
    asked.arrive();
    const auto answers = plane.ask({GlobalRank(2), GlobalRank(1)}, "new", absl::Now() + kPatience);
    EXPECT_EQ(VALUE(answers[0]), "new 02");
    EXPECT_EQ(VALUE(answers[1]), "new 01");
    send(plane, 3, std::string(4 << 20, 'x'));  // Leaving must not wait for ever on this.
  };
  require_ok_but_killed(run_planes(4, Spread::one_host, body), 3);
}

TEST_CASE("a forked child neither harms its parent's links nor hides its death") {
  const Spread spread = GENERATE(Spread::one_host, Spread::many_hosts);
  const Gate noticed;
  const auto body = [&](ControlPlane& plane, int rank) {
    plane.start({});
    if (rank == 0) {
      EXPECT_EQ(VALUE(receive(plane, 1)).payload, "linked");
      EXPECT(run_processes(1, [](int) {})[0].ok());
      send(plane, 1, "still linked");
      if (fork() == 0) {
        noticed.await(2);
        _exit(0);
      }
      raise(SIGKILL);
    }
    if (rank == 1) {
      send(plane, 0, "linked");
      EXPECT_EQ(VALUE(receive(plane, 0)).payload, "still linked");
    }
    if (rank == 2) noticed.await(1);  // It has no link, and must find nobody listening.
    EXPECT_ERROR(receive(plane, 0), kUnavailable, "global rank 0 on ", "died");
    noticed.arrive();
  };
  require_ok_but_killed(run_planes(3, spread, body), 0);
}

TEST_CASE("a cut link is found by heartbeat, whether it is idle, has data in flight or is yet to be made") {
  const std::optional<Hosts> hosts = Hosts::create(2);
  if (!hosts) return;
  const Gate step;
  // Rank 0 is cut off from ranks 1 to 3.
  require_all_ok(run_processes(4, [&](int rank) {
    hosts->enter(rank == 0 ? 0 : 1);
    const Plane plane = VALUE(internal::join_at(hosts->address(0) + ":29500", GlobalRank(rank), 4, {}, kPatience));
    plane->start({});
    for (const int peer : {1, 2}) {
      if (rank == 0) send(*plane, peer, "linked");
      if (rank == peer) EXPECT_OK(receive(*plane, 0));
    }
    step.arrive();
    step.await(4);
    if (rank == 0) {
      hosts->cut(0);
      step.arrive();
    }
    step.await(5);
    const absl::Time cut = absl::Now();
    if (rank == 2) send(*plane, 0, "in flight");
    EXPECT_ERROR(receive(*plane, rank == 0 ? 1 : 0), kUnavailable,
                 rank == 0 ? "global rank 1 on host1 cannot be reached" : "global rank 0 on host0 cannot be reached",
                 "heartbeat");
    EXPECT(absl::Now() - cut < absl::Seconds(15));  // The kernel alone would take minutes over ranks 2 and 3.
  }));
}

TEST_CASE("a stopped rank outlasts the heartbeat's patience, even with its buffers full") {
  const Gate greeted;
  const std::string large(32 << 20, 'x');
  require_all_ok(run_planes(3, Spread::many_hosts, [&](ControlPlane& plane, int rank) {
    plane.start({});
    greet_all(plane);
    greeted.arrive();
    greeted.await(3);
    if (rank == 2) {
      EXPECT(VALUE(receive(plane, 0)).payload == large);
      for (const int peer : {0, 1}) send(plane, peer, "back");
      return;
    }
    if (rank == 0) {
      const pid_t stopped = plane.members()[2].process_id;
      kill(stopped, SIGSTOP);
      send(plane, 2, large);
      absl::SleepFor(absl::Seconds(6));
      kill(stopped, SIGCONT);
    }
    EXPECT_EQ(VALUE(receive(plane, 2)).payload, "back");
  }));
}

TEST_CASE("a wait ends at its deadline, on an interruption, or when its own rank leaves") {
  require_all_ok(run_planes(2, Spread::one_host, [](ControlPlane& plane, int rank) {
    plane.start({});
    if (rank == 1) return EXPECT_ERROR(receive(plane, 0), kUnavailable, "left");
    EXPECT_ERROR(
        plane.receive(GlobalRank(1), "", absl::Now() + absl::Milliseconds(10), [] { return absl::OkStatus(); }),
        kDeadlineExceeded, "global rank 1 on ");

    int calls = 0;
    const auto interrupt_then_fail = [&] {
      plane.interrupt();  // Between the check and the sleep: the worst moment.
      return ++calls < 3 ? absl::OkStatus() : absl::AbortedError("enough");
    };
    EXPECT_ERROR(plane.receive(GlobalRank(1), "", absl::InfiniteFuture(), interrupt_then_fail), kAborted, "enough");

    const std::jthread leaver([&] { plane.leave(absl::OkStatus()); });
    EXPECT_ERROR(receive(plane, 1), kFailedPrecondition, "closed");
  }));
}

TEST_CASE("64 ranks pass descriptors between all pairs within 1024 open files") {
  const HeldPort port;
  require_all_ok(run_processes(64, [&](int rank) {
    limit_open_files(1024);
    const Plane plane = VALUE(join(port, rank, 64));
    plane->start({});
    for (int peer = 0; peer < 64; ++peer) plane->send(GlobalRank(peer), "", {"", file_of_size(rank)});
    for (int peer = 0; peer < 64; ++peer) {
      EXPECT_EQ(lseek(VALUE(receive(*plane, peer)).descriptor.get(), 0, SEEK_END), peer);
    }
  }));
}

TEST_CASE("a message that cannot travel whole gives an error in its place, and the link lives on") {
  const Gate step;
  require_all_ok(run_planes(2, Spread::one_host, [&](ControlPlane& plane, int rank) {
    plane.start({});
    greet_all(plane);
    if (rank == 0) {
      send(plane, 1, std::string(internal::kFrameLimit + 1, 'x'));
      step.await(1);
      plane.send(GlobalRank(1), "", {"", file_of_size(1)});
      return send(plane, 1, "next");
    }
    EXPECT_ERROR(receive(plane, 0), kResourceExhausted, "global rank 0 on ", "256 MiB");
    limit_open_files(3);
    step.arrive();
    EXPECT_ERROR(receive(plane, 0), kResourceExhausted, "global rank 0 on ", "ulimit -n");
    limit_open_files(1024);  // UBSan cannot check a virtual call without opening a pipe.
    EXPECT_EQ(VALUE(receive(plane, 0)).payload, "next");
  }));
}

TEST_CASE("a plane takes no signals, passes nothing to a program it runs, and leaves nothing open") {
  const Spread spread = GENERATE(Spread::one_host, Spread::many_hosts);
  const HeldPort port;
  require_all_ok(run_processes(2, [&](int rank) {
    const std::vector<std::string> before = proc_entries("fd");
    Plane plane = VALUE(join(port, rank, 2, spread));
    plane->start({.on_question = [](GlobalRank, const std::string&) {
      sigset_t blocked;
      pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
      return sigismember(&blocked, SIGINT) == 1 && sigismember(&blocked, SIGALRM) == 1 ? "blocked" : "open";
    }});
    EXPECT_EQ(VALUE(plane->ask({GlobalRank(1 - rank)}, "", absl::Now() + kPatience)[0]), "blocked");
    if (spread == Spread::one_host) plane->send(GlobalRank(1 - rank), "kept", {"", file_of_size(1)});
    greet_all(*plane);
    for (const std::string& name : proc_entries("fd")) {
      if (std::count(before.begin(), before.end(), name) == 0) EXPECT(fcntl(std::stoi(name), F_GETFD) != 0);
    }
    plane.reset();
    EXPECT_EQ(proc_entries("fd"), before);
  }));
}

}  // namespace
}  // namespace meshcomm::test
