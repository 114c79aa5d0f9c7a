// The state of NCCL in one process: its communicators, and each thread's open group.
#pragma once

#include <thread>

#include "tests/simulator/exchange.h"

namespace meshcomm::simulator {

// The part of a call that may have to wait: `attempt` gives ncclInProgress until it has ended.
struct PendingCall {
  std::function<ncclResult_t()> attempt;
  int polls_left = 0;
  ncclResult_t result = ncclInProgress;
};

struct Communicator {
  bool is_stuck() const { return async_error != ncclSuccess; }

  ncclComm_t handle = nullptr;
  int rank = 0, size = 0, device = 0;
  bool is_blocking = true;
  std::unique_ptr<Exchange> exchange;  // Null once it is destroyed.
  std::shared_ptr<PendingCall> pending;
  ncclResult_t sticky_error = ncclSuccess;  // Of a call on a non-blocking communicator.
  ncclResult_t async_error = ncclSuccess;   // Of the transport.
  bool is_finalized = false, is_aborted = false, shares_with_child = false, was_split = false;
  // Makes kernels and waiting calls quit. A child may have its parent's.
  std::shared_ptr<bool> abort_flag = std::make_shared<bool>();
  int64_t memory_bytes = 0;
  uint64_t collectives_issued = 0;
  std::optional<std::thread::id> in_group_of;
  std::shared_ptr<Clock> last_launch = std::make_shared<Clock>();
  std::shared_ptr<void> graph_token = std::make_shared<char>();  // Each graph that captured it holds a copy.
};
using Communicators = std::vector<std::shared_ptr<Communicator>>;

struct GroupedCall {
  std::shared_ptr<Communicator> communicator;
  NcclCall call;
};

// Every call is in a group, of its own if need be.
struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  Communicators members = {};  // Of all the calls below.
  std::vector<GroupedCall> traffic = {};
  std::vector<PendingCall> life_cycle = {};  // Initialisations, splits and finalisations.
  Communicators aborts = {};
};
Group& thread_group();

Registry<ncclComm_t, Communicator>& communicators();

// Notes `text` as NCCL's last error.
ncclResult_t fail(ncclResult_t code, const std::string& text);

// The entry to an NCCL call. `body` gets the communicator, or null, with the call's group open.
ncclResult_t nccl_call(const char* function, ncclComm_t handle, const std::function<ncclResult_t(Communicator*)>& body);

// The refusals that every call on a communicator shares.
ncclResult_t check_ready(const Communicator* communicator);
void add_to_group(Communicator& communicator);
bool charge_communicator(Communicator& communicator, int mebibytes);
// Notices a lost peer, if the options say that NCCL can.
ncclResult_t poll_transport(Communicator& communicator);

// In launches.cc. Checks a group's traffic and asks for its connections. The result launches it once they are made.
std::function<ncclResult_t()> prepare_launch(std::vector<GroupedCall> traffic);

}  // namespace meshcomm::simulator
