// Joining by each launcher's variables. scripts/extras/launchers runs the real launchers.
#include <cstring>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "meshcomm/rendezvous/slurm_lists.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/rendezvous/ticket.h"
#include "meshcomm/rendezvous/torch_store.h"
#include "tests/rendezvous/planes.h"
#include "tests/support/catch.h"
#include "tests/support/hosts.h"

namespace meshcomm::test {
namespace {

using absl::StrCat;
using internal::Endpoint;
using internal::FileDescriptor;
using internal::Launch;
using Words = std::vector<std::string>;

absl::StatusOr<Launch> launch_with(const std::string& variables) {
  set_environment(variables);
  return internal::launch_from_env("");
}

// As much of torchrun's store as ranks use. Like the real one, it hangs up on what it does not expect.
class SmallStore {
 public:
  explicit SmallStore(const std::string& address = "127.0.0.1") : listener_(inheritable_listener(address)) {}
  int port() const { return Endpoint::near_end(listener_).port(); }
  std::string variables(int rank, int size, int local_size) const {
    return StrCat("TORCHELASTIC_USE_AGENT_STORE=True MASTER_ADDR=localhost MASTER_PORT=", port(), " RANK=", rank,
                  " WORLD_SIZE=", size, " LOCAL_WORLD_SIZE=", local_size);
  }
  void preset(const std::string& value) { values_[internal::kTicketStoreKey] = value; }
  const Gate& gets() const { return gets_; }

  // Runs `body` for each rank, and the store in one more process until they are done.
  void run(int size, const std::function<void(int)>& body) {
    const Gate done;
    expect_all_ok(run_processes(size + 1, [&](int index) {
      if (index < size) {
        body(index);
        return done.arrive();
      }
      std::thread([this] { accept_clients(); }).detach();
      done.await(size);
    }));
  }

 private:
  void accept_clients() {
    for (pollfd ready = {listener_.get(), POLLIN}; poll(&ready, 1, -1) > 0;) {
      const int client = accept(listener_.get(), nullptr, nullptr);
      if (client >= 0) std::thread([this, client] { serve(FileDescriptor(client)); }).detach();
    }
  }

  void serve(const FileDescriptor& client) {
    const auto take = [&](size_t size) {
      std::string bytes(size, '\xff');
      if (size > 0) recv(client.get(), bytes.data(), size, MSG_WAITALL);
      return bytes;
    };
    const auto take_number = [&] {
      uint64_t number = 0;
      std::memcpy(&number, take(8).data(), 8);
      return number;
    };
    const auto give = [&](const void* bytes, size_t size) { ::send(client.get(), bytes, size, MSG_NOSIGNAL); };
    if (take(5) != std::string("\x00\xce\xf7\x85\x3c", 5)) return;
    for (char opcode = 0; (opcode = take(1)[0]) == 1 || opcode == 3 || (opcode == 5 && take_number() == 1);) {
      const std::string key = take(take_number());
      const std::string value = opcode == 1 ? take(take_number()) : "";
      const std::scoped_lock lock(mutex_);
      const char missing = values_.contains(key) ? 0 : 1;
      if (!key.starts_with("/meshcomm/") || (opcode == 3 && missing != 0)) return;
      if (opcode == 1) values_[key] = value;
      if (opcode == 5) give(&missing, 1);
      if (opcode != 3) continue;
      const uint64_t size = values_[key].size();
      give(&size, 8);
      give(values_[key].data(), size);
      gets_.arrive();
    }
  }

  const FileDescriptor listener_;
  const Gate gets_;
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

TEST_CASE("with no launcher the world is of one, and has no socket or thread") {
  require_all_ok(run_processes(1, [](int) {
    const Words descriptors = proc_entries("fd");
    const Words threads = proc_entries("task");
    for (const char* variables : {"", "RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=8", "PMI_RANK=0 PMI_SIZE=1",
                                  "MASTER_ADDR=localhost MASTER_PORT=1", "RANK=0 WORLD_SIZE=1 PMI_SIZE=4"}) {
      const Plane plane = VALUE(join_with_variables(variables));
      plane->start({});
      EXPECT_EQ(plane->members().size(), 1);
      EXPECT_OK(plane->peer_status(GlobalRank(0)));
      EXPECT_EQ(proc_entries("fd"), descriptors);
      EXPECT_EQ(proc_entries("task"), threads);
    }
  }));
}

TEST_CASE("half-set, malformed or contradictory variables are named") {
  require_all_ok(run_processes(1, [](int) {
    const std::string two = "RANK=1 WORLD_SIZE=2 ";
    const std::string open_mpi = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=7 ";
    const std::string slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 ";
    const std::pair<std::string, std::string> malformed[] = {
        {"RANK=0", "WORLD_SIZE is not set"},
        {"WORLD_SIZE=2", "RANK is not set"},
        {two, "MASTER_ADDR and MASTER_PORT are not set"},
        {two + "MASTER_ADDR=localhost", "MASTER_PORT is not set"},
        {"RANK=2 WORLD_SIZE=2", "RANK is \"2\". Give a whole number from 0 to 1, as WORLD_SIZE is 2."},
        {"RANK=one WORLD_SIZE=2", "RANK is \"one\""},
        {"RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\""},
        {two + "MASTER_ADDR=localhost MASTER_PORT=70000", "MASTER_PORT is \"70000\""},
        {two + "MASTER_ADDR=localhost:1 MASTER_PORT=1", "MASTER_ADDR is \"localhost:1\""},
        {two + "MASTER_ADDR=localhost MASTER_PORT=1 LOCAL_WORLD_SIZE=3", "LOCAL_WORLD_SIZE is \"3\""},
        {"OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE is not set"},
        {open_mpi + "OMPI_COMM_WORLD_LOCAL_SIZE=1", "mpirun -x MASTER_ADDR="},
        {open_mpi + "OMPI_COMM_WORLD_LOCAL_SIZE=2 MASTER_PORT=1", "MASTER_ADDR is not set"},
        {open_mpi + "WORLD_SIZE=4", "WORLD_SIZE is \"4\". Unset it, or make it agree with OMPI_COMM_WORLD_SIZE=2."},
        {"PMI_RANK=2 PMI_SIZE=2", "PMI_RANK is \"2\""},
        {"PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_FD=999", "mpiexec -genv MASTER_ADDR"},
        {"SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID is not set"},
        {slurm, "SLURM_STEP_NODELIST is not set"},
        {slurm + "SLURM_STEP_TASKS_PER_NODE=2(x2)", "SLURM_STEP_TASKS_PER_NODE is \"2(x2)\""},
        {slurm + "SLURM_STEP_NODELIST=n[1-2", "SLURM_STEP_NODELIST is \"n[1-2\""},
        {slurm + "SLURM_STEP_NODELIST=n[1-2] SLURM_NODEID=1", "Export MASTER_ADDR"},
        {slurm + "SLURM_STEP_NODELIST=n[1-2] SLURM_STEP_RESV_PORTS=x", "SLURM_STEP_RESV_PORTS is \"x\""},
    };
    for (const auto& [variables, part] : malformed) EXPECT_ERROR(launch_with(variables), kInvalidArgument, part);
    EXPECT_ERROR(launch_with("PMI_ID=0 PMI_PORT=localhost:1"), kUnimplemented, "-pmi-port");
  }));
}

TEST_CASE("of nested launchers the innermost counts") {
  require_all_ok(run_processes(1, [](int) {
    std::string variables = "MASTER_ADDR=node MASTER_PORT=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
    int rank = 1;
    for (const char* inner : {"", " PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=1",
                              " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", " RANK=4 WORLD_SIZE=5"}) {
      const Launch launch = VALUE(launch_with(variables += inner));
      EXPECT_EQ(launch.rank, rank);
      EXPECT_EQ(launch.size, ++rank);
    }
  }));
}

TEST_CASE("under srun on several nodes, ranks meet on the first at a port of their step") {
  for (const auto& [list, first] : std::map<std::string, std::string>{
           {"n[01-04,07],m1", "n01"}, {"m1,n[1-2]", "m1"}, {"r[2-3]n[08,10]-ib", "r2n08-ib"}, {"n[]", ""}}) {
    CHECK(internal::first_of_host_list(list) == first);
  }
  for (const char* list : {"", "2,", "2(x)", "2(3)", "0", "2(x99999999999)"})
    CHECK(!internal::add_up_task_counts(list));

  require_all_ok(run_processes(1, [](int) {
    const auto meeting_of = [](const std::string& more) {
      const Launch launch = VALUE(launch_with(
          "SLURM_PROCID=6 SLURM_NODEID=3 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_JOB_ID=41 "
          "SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[01-03,07] " +
          more));
      EXPECT(launch.rank == 6 && launch.size == 7 && !launch.one_host);
      return StrCat(launch.host, ":", launch.port);
    };
    const std::string usual = meeting_of("");
    EXPECT(usual.starts_with("n01:2"));
    EXPECT(meeting_of("SLURM_STEP_ID=1") != usual);
    EXPECT_EQ(meeting_of("WORLD_SIZE=7 PMI_RANK=6 PMI_SIZE=7"), usual);
    EXPECT_EQ(meeting_of("SLURM_STEP_RESV_PORTS=12000-12003"), "n01:12000");
    EXPECT_EQ(meeting_of("MASTER_PORT=99"), "n01:99");
    EXPECT_EQ(meeting_of("MASTER_ADDR=head"), "head" + usual.substr(3));
  }));
}

TEST_CASE("a rank of another Slurm step that has the same port is turned away") {
  const HeldPort port;
  require_all_ok(run_processes(2, [&](int rank) {
    const std::string variables =
        StrCat("SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_STEP_NODELIST=localhost,other",
               " SLURM_JOB_ID=41 SLURM_STEP_RESV_PORTS=", port.number(), " SLURM_PROCID=", rank, " SLURM_STEP_ID=");
    if (rank == 1) EXPECT_ERROR(join_with_variables(variables + "1"), kFailedPrecondition, "another job");
    use(join_with_variables(variables + "0"));
  }));
}

TEST_CASE("on one host, jobs of mpirun and srun need no address, and stay apart") {
  const std::string id = std::to_string(getpid());
  // Hydra's proxy is known by the sockets that it made, so each job here has a process of its own.
  require_all_ok(run_processes(2, [&](int job) {
    int proxy[2];
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, proxy) == 0);
    const std::string dialects[] = {StrCat("OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=", id,
                                           job, " OMPI_COMM_WORLD_RANK="),
                                    StrCat("PMI_SIZE=3 MPI_LOCALNRANKS=3 PMI_FD=", proxy[1], " PMI_RANK="),
                                    StrCat("SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=3 SLURM_JOB_ID=", id,
                                           " SLURM_STEP_ID=", job, " SLURM_PROCID=")};
    expect_all_ok(run_processes(3, [&](int rank) {
      for (const std::string& variables : dialects) {
        use(join_with_variables(StrCat(variables, rank)));
        use(join_with_variables(StrCat(variables, rank), {.host_id = std::to_string(rank)}));
      }
    }));
  }));
}

TEST_CASE("under torchrun, worlds follow each other through its store") {
  const int local_size = GENERATE(4, 2);
  SmallStore store;
  store.run(4, [&](int rank) {
    for (int round = 0; round < 5; ++round) {
      use(join_with_variables(store.variables(rank, 4, local_size), {.host_id = std::to_string(rank / local_size)}));
    }
  });
}

TEST_CASE("under torchrun on two hosts, node 0 may be given its address or localhost") {
  const std::optional<Hosts> hosts = Hosts::create(2);
  if (!hosts) return;
  require_all_ok(run_processes(1, [&](int) {
    hosts->enter(0);
    SmallStore store("0.0.0.0");
    store.run(4, [&](int rank) {
      hosts->enter(rank / 2);
      for (const std::string& on_node_0 : {hosts->address(0), std::string("localhost")}) {
        use(join_with_variables(store.variables(rank, 4, 2) +
                                " MASTER_ADDR=" + (rank < 2 ? on_node_0 : hosts->address(0))));
      }
    });
  }));
}

TEST_CASE("under torchrun on one node, rank 0 listens on loopback alone") {
  SmallStore store;
  const Gate looked;
  store.run(2, [&](int rank) {
    if (rank == 1) looked.await(1);
    auto joining = std::async(std::launch::async, [&] { use(join_with_variables(store.variables(rank, 2, 2))); });
    if (rank == 0) {
      eventually([] { return listening_addresses().size() == 2; });  // With the store's, which this process inherited.
      EXPECT_EQ(listening_addresses(), Words(2, "127.0.0.1"));
      looked.arrive();
    }
    joining.get();
  });
}

TEST_CASE("a restarted job is not misled by what its last attempt left in the store") {
  const std::string now_at_the_port = GENERATE("nothing", "a silent program", "another job", "no ticket");
  const HeldPort unused;
  const FileDescriptor silent = inheritable_listener();
  const int old_port = now_at_the_port == "a silent program" ? Endpoint::near_end(silent).port() : unused.number();
  SmallStore store;
  store.preset(now_at_the_port == "no ticket" ? "\xff garbage"
                                              : internal::Ticket{old_port, "old", "id", "node"}.text());
  store.run(3, [&](int index) {
    if (index == 0) store.gets().await(3);  // Rank 1 has read the old ticket, and come back for more.
    if (index < 2) use(join_with_variables(store.variables(index, 2, 2)));
    if (index > 0 && now_at_the_port == "another job") use(join(unused, 2 - index, 2));
  });
}

TEST_CASE("a store that is absent, foreign, silent or overfull is named") {
  const auto join_through = [](int port, absl::Duration timeout = kPatience) {
    set_environment(
        StrCat("TORCHELASTIC_USE_AGENT_STORE=True RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=", port));
    return internal::join_from_env({}, timeout);
  };
  SmallStore empty;
  empty.run(1, [&](int) {
    EXPECT_ERROR(join_through(empty.port(), absl::Milliseconds(20)), kDeadlineExceeded, "global rank 0 did not come",
                 "no address in torchrun's store");
    EXPECT_ERROR(join_through(HeldPort().number()), kUnavailable, "TORCHELASTIC_USE_AGENT_STORE", "nothing listens");
    const FileDescriptor other = inheritable_listener();
    const int port = Endpoint::near_end(other).port();
    auto joining = std::async(std::launch::async, [&] { return join_through(port).status(); });
    FileDescriptor client;
    eventually([&] { return (client = internal::accept_from(other)).valid(); });
    EXPECT(write(client.get(), "HTTP", 4) == 4);
    EXPECT_ERROR(joining.get(), kFailedPrecondition, "is not torchrun's store");
    EXPECT_ERROR(join_through(port, absl::Milliseconds(20)), kDeadlineExceeded, "torchrun's store at localhost:");
  });
  SmallStore overfull;
  overfull.preset(std::string(internal::kStoreValueLimit + 1, 'x'));
  overfull.run(1, [&](int) { EXPECT_ERROR(join_through(overfull.port()), kResourceExhausted, "above the limit"); });
}

}  // namespace
}  // namespace meshcomm::test
