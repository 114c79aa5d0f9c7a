// NCCL's groups, and the life of a communicator.
#include "tests/simulator/communicators.h"

#include <algorithm>
#include <cstring>

namespace meshcomm::simulator {
namespace {

constexpr unsigned kConfigMagic = 0xcafebeef;
constexpr int kCommunicatorMib = 32;
char last_error[512];

// Marks a communicator as used by this thread. It comes before the machine's lock, which would hide the overlap.
class Claim {
 public:
  Claim(ncclComm_t handle, const char* function) : handle_(handle) {
    if (handle == nullptr) return;
    const std::scoped_lock lock(state().mutex);
    const auto [other, is_first] = state().users.emplace(handle, function);
    if (!is_first) violation("two threads are inside one communicator: ", function, " and ", other->second);
  }
  Claim(const Claim&) = delete;
  ~Claim() {
    const std::scoped_lock lock(state().mutex);
    state().users.erase(handle_);
  }

 private:
  struct State {
    std::mutex mutex;
    std::map<ncclComm_t, const char*> users;
  };
  static State& state() {
    static auto& instance = *new State;
    return instance;
  }
  ncclComm_t handle_;
};

std::shared_ptr<Communicator> find_communicator(ncclComm_t handle, const char* function) {
  if (handle == nullptr) return nullptr;
  std::shared_ptr<Communicator> found = communicators().at(handle);
  if (found->in_group_of && found->in_group_of != std::this_thread::get_id()) {
    violation("two threads are inside one communicator: ", function, " and another's group");
  }
  if (found->is_aborted) violation(function, " on a communicator that was aborted");
  return found;
}

void remove_communicator(Communicator& communicator) {
  charge_memory(communicator.device, -communicator.memory_bytes);
  communicator.exchange.reset();
  communicators().remove(communicator.handle);
}

bool has_live_graph(const Communicator& communicator) { return communicator.graph_token.use_count() > 1; }

void check_no_live_graph(const Communicator& communicator, const char* function) {
  if (has_live_graph(communicator)) violation(function, " would hang: a graph that captured the communicator is alive");
}

// What an abort does at once, even inside a group.
void stop(Communicator& communicator) {
  *communicator.abort_flag = true;
  if (communicator.exchange) communicator.exchange->announce_end(true);
  if (const auto pending = std::exchange(communicator.pending, nullptr); pending && pending->attempt) {
    pending->result = fail(ncclInternalError, "the call was aborted");
    pending->attempt = nullptr;
  }
  machine().doorbell.ring();
}

// Freeing memory waits for the whole device, where other communicators' kernels may still be stuck.
void abort_together(const Communicators& aborts) {
  for (const auto& communicator : aborts) communicator->is_aborted = true;
  for (const auto& communicator : aborts) {
    wait_until([&] { return !has_live_graph(*communicator); });
    wait_for(everything_queued_on(communicator->device));
    remove_communicator(*communicator);
  }
}

ncclResult_t poll(PendingCall& pending) {
  if (pending.result != ncclInProgress || pending.polls_left-- > 0) return pending.result;
  pending.result = pending.attempt();
  if (pending.result != ncclInProgress) pending.attempt = nullptr;
  return pending.result;
}

ncclResult_t poll_all(std::vector<PendingCall>& calls) {
  ncclResult_t result = ncclSuccess;
  for (PendingCall& call : calls) {
    const ncclResult_t own = poll(call);
    if (own != ncclSuccess && (result == ncclSuccess || result == ncclInProgress)) result = own;
  }
  return result;
}

ncclResult_t run_group(Group& group) {
  if (!group.aborts.empty()) abort_together(group.aborts);
  if (group.error != ncclSuccess) return group.error;
  if (group.traffic.empty() && group.life_cycle.empty()) return ncclSuccess;
  if (!group.aborts.empty() || (!group.traffic.empty() && !group.life_cycle.empty())) {
    violation("one group mixes traffic, aborts, or the start or end of communicators");
  }
  const bool is_blocking = group.members[0]->is_blocking;
  if (std::ranges::any_of(group.members, [&](const auto& member) { return member->is_blocking != is_blocking; })) {
    if (!group.traffic.empty()) violation("one group mixes blocking and non-blocking communicators");
    return fail(ncclInvalidArgument, "one group mixes blocking and non-blocking communicators");
  }

  const auto pending = std::make_shared<PendingCall>();
  if (group.traffic.empty()) {
    pending->attempt = [calls = std::move(group.life_cycle)]() mutable { return poll_all(calls); };
  } else {
    pending->attempt = prepare_launch(std::move(group.traffic));
  }
  if (is_blocking) {
    if (poll(*pending) == ncclInProgress) wait_until([&] { return poll(*pending) != ncclInProgress; });
    return pending->result;
  }
  pending->polls_left = machine().random_up_to(machine().options.max_polls);
  if (poll(*pending) == ncclInProgress) {
    for (const auto& member : group.members) member->pending = pending;
  }
  return pending->result;
}

void open_group() {
  if (thread_group().depth++ == 0) ++machine().census.open_groups;
}

ncclResult_t close_group(ncclResult_t error) {
  Group& open = thread_group();
  if (open.error == ncclSuccess) open.error = error;
  if (--open.depth > 0) return error;
  --machine().census.open_groups;
  Group group = std::exchange(open, {});
  const ncclResult_t result = run_group(group);
  for (const auto& member : group.members) {
    member->in_group_of.reset();
    if (!member->is_blocking && result != ncclSuccess && result != ncclInProgress) member->sticky_error = result;
  }
  return result;
}

// For the calls that are not part of a group. `body` gets the code that the call is to fail with, or success.
template <class Body>
ncclResult_t enter(const char* function, Body body) {
  if (is_forked_child()) return ncclUnhandledCudaError;
  const std::scoped_lock lock(machine().mutex);
  const auto fault = static_cast<ncclResult_t>(machine().admit(function));
  if (fault != ncclSuccess) fail(fault, absl::StrCat("a fault was injected into ", function));
  return body(fault);
}

ncclResult_t read_config(const ncclConfig_t* config, Communicator& communicator) {
  if (config != nullptr) {
    if (config->magic != kConfigMagic) return fail(ncclInvalidArgument, "the config was not initialised");
    if (config->minCTAs != NCCL_CONFIG_UNDEF_INT && config->minCTAs > config->maxCTAs) {
      return fail(ncclInvalidArgument, "minCTAs is set, and maxCTAs is not or is smaller");
    }
    if (config->blocking != NCCL_CONFIG_UNDEF_INT && config->blocking != 0 && config->blocking != 1) {
      return fail(ncclInvalidArgument, "blocking is neither 0 nor 1");
    }
    communicator.is_blocking = config->blocking != 0;
    communicator.shares_with_child = config->splitShare == 1;
  }
  if (variable_is("NCCL_COMM_SPLIT_SHARE_RESOURCES", "0")) communicator.shares_with_child = false;
  if (variable_is("NCCL_COMM_BLOCKING", "0")) communicator.is_blocking = false;
  if (variable_is("NCCL_COMM_BLOCKING", "1")) communicator.is_blocking = true;
  return ncclSuccess;
}

ncclResult_t initialize(ncclComm_t* handle, int size, const ncclUniqueId& id, int rank, const ncclConfig_t* config) {
  if (!machine().options.driver || machine().gpus.empty()) {
    open_group();  // As the real one does.
    return fail(ncclUnhandledCudaError, "there is no CUDA driver or device");
  }
  if (size < 1 || rank < 0 || rank >= size)
    return fail(ncclInvalidArgument, absl::StrCat("no rank ", rank, " of ", size));
  const auto self = std::make_shared<Communicator>(Communicator{.rank = rank, .size = size, .device = current_device});
  if (const ncclResult_t error = read_config(config, *self)) return error;
  *handle = self->handle = communicators().add(self);
  add_to_group(*self);
  self->exchange = Exchange::join(id, rank, size, machine().gpus[self->device]);
  thread_group().life_cycle.push_back({[self, handle] {
    const std::optional<std::string> refusal = self->exchange ? self->exchange->poll_members() : "";
    if (!refusal) return ncclInProgress;
    ncclResult_t result = ncclSuccess;
    if (!self->exchange) {
      result = fail(ncclSystemError, "connection refused: the maker of the unique id is gone");
    } else if (!refusal->empty()) {
      result = fail(ncclInvalidUsage, *refusal);
    } else if (!charge_communicator(*self, kCommunicatorMib)) {
      result = ncclUnhandledCudaError;
    }
    if (result != ncclSuccess && self->is_blocking) {
      remove_communicator(*self);
      *handle = nullptr;
    }
    return result;
  }});
  return ncclSuccess;
}

// The child is handed out only when it is whole, by whoever polls then.
ncclResult_t split(Communicator* parent, int color, int key, ncclComm_t* handle, const ncclConfig_t* config) {
  if (const ncclResult_t error = check_ready(parent)) return error;
  if (color != 0 || key != parent->rank || config == nullptr || std::exchange(parent->was_split, true)) {
    violation("it plays only one split of a communicator, with a config, into the same ranks");
  }
  const auto self = std::make_shared<Communicator>(
      Communicator{.rank = parent->rank, .size = parent->size, .device = parent->device});
  if (const ncclResult_t error = read_config(config, *self)) return error;
  if (parent->shares_with_child) self->abort_flag = parent->abort_flag;
  *handle = nullptr;
  add_to_group(*parent);
  thread_group().life_cycle.push_back({[parent, self, handle] {
    if (!self->exchange) {
      const std::optional<ncclUniqueId> id = parent->exchange->child_id();
      if (!id) return ncclInProgress;
      self->exchange = Exchange::join(*id, self->rank, self->size, machine().gpus[self->device]);
      if (!self->exchange) return fail(ncclSystemError, "connection refused: rank 0 is gone");
    }
    if (!self->exchange->poll_members()) return ncclInProgress;
    if (!parent->shares_with_child && !charge_communicator(*self, kCommunicatorMib)) return ncclUnhandledCudaError;
    *handle = self->handle = communicators().add(self);
    return ncclSuccess;
  }});
  return ncclSuccess;
}

ncclResult_t finalize(Communicator* communicator) {
  if (communicator == nullptr) return ncclSuccess;
  if (const ncclResult_t error = check_ready(communicator)) return error;
  if (std::exchange(communicator->is_finalized, true)) return fail(ncclInvalidArgument, "it is already finalized");
  check_no_live_graph(*communicator, "ncclCommFinalize");
  add_to_group(*communicator);
  thread_group().life_cycle.push_back({[communicator] {
    if (!is_done(*communicator->last_launch)) return ncclInProgress;
    communicator->exchange->announce_end(false);
    return ncclSuccess;
  }});
  return ncclSuccess;
}

ncclResult_t destroy(Communicator* communicator) {
  if (communicator == nullptr) return ncclSuccess;
  const ncclResult_t error = communicator->is_stuck() ? communicator->async_error : check_ready(communicator);
  if (error != ncclSuccess) {
    open_group();  // As the real one does.
    return error;
  }
  check_no_live_graph(*communicator, "ncclCommDestroy");
  wait_for(*communicator->last_launch);
  communicator->exchange->announce_end(false);
  wait_until([&] { return communicator->exchange->have_all_ended(); });
  remove_communicator(*communicator);
  return ncclSuccess;
}

}  // namespace

Group& thread_group() {
  struct Checked {
    ~Checked() {
      if (group.depth > 0) violation("a thread ended with an NCCL group open");
    }
    Group group;
  };
  thread_local Checked checked;
  return checked.group;
}

Registry<ncclComm_t, Communicator>& communicators() {
  static auto& instance = *new Registry<ncclComm_t, Communicator>("a communicator", machine().census.communicators);
  return instance;
}

ncclResult_t fail(ncclResult_t code, const std::string& text) {
  last_error[text.copy(last_error, sizeof(last_error) - 1)] = '\0';
  return code;
}

ncclResult_t nccl_call(const char* function, ncclComm_t handle,
                       const std::function<ncclResult_t(Communicator*)>& body) {
  const Claim claim(handle, function);
  return enter(function, [&](ncclResult_t result) {
    const std::shared_ptr<Communicator> communicator = find_communicator(handle, function);
    open_group();
    if (result == ncclSuccess) result = body(communicator.get());
    if (result != ncclSuccess && communicator && !communicator->is_blocking) communicator->sticky_error = result;
    return close_group(result);
  });
}

ncclResult_t check_ready(const Communicator* communicator) {
  if (communicator == nullptr) return fail(ncclInvalidArgument, "the communicator is null");
  if (communicator->pending) return fail(ncclInvalidArgument, "the communicator's last call is still in progress");
  return communicator->is_stuck() ? communicator->async_error : communicator->sticky_error;
}

void add_to_group(Communicator& communicator) {
  if (std::exchange(communicator.in_group_of, std::this_thread::get_id())) return;
  thread_group().members.push_back(communicators().at(communicator.handle));
}

bool charge_communicator(Communicator& communicator, int mebibytes) {
  const int64_t bytes = int64_t{mebibytes} << 20;
  if (!charge_memory(communicator.device, bytes)) {
    fail(ncclUnhandledCudaError, "Cuda failure 'out of memory'");
    return false;
  }
  communicator.memory_bytes += bytes;
  return true;
}

ncclResult_t poll_transport(Communicator& communicator) {
  if (machine().options.remote_errors && !communicator.is_stuck()) {
    if (const std::optional<int> peer = communicator.exchange->lost_neighbour()) {
      communicator.async_error = fail(ncclRemoteError, absl::StrCat("connection closed by remote peer ", *peer));
    }
  }
  return communicator.async_error;
}

void raise_async_error(int code, const std::string& text) {
  const std::scoped_lock lock(machine().mutex);
  for (const auto& entry : communicators().all())
    entry.second->async_error = fail(static_cast<ncclResult_t>(code), text);
}

}  // namespace meshcomm::simulator

using namespace meshcomm::simulator;

ncclResult_t ncclGetVersion(int* version) {
  *version = options_from_environment().nccl_version;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {"no error",       "unhandled cuda error", "unhandled system error",
                                    "internal error", "invalid argument",     "invalid usage",
                                    "remote error",   "operation in progress"};
  return static_cast<size_t>(result) < std::size(kTexts) ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return enter("ncclGetUniqueId", [&](ncclResult_t fault) {
    if (fault == ncclSuccess) *uniqueId = Exchange::create_id();
    return fault;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  return nccl_call("ncclCommInitRankConfig", nullptr,
                   [&](Communicator*) { return initialize(comm, nranks, commId, rank, config); });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config) {
  const ncclResult_t result = nccl_call(
      "ncclCommSplit", comm, [&](Communicator* parent) { return split(parent, color, key, newcomm, config); });
  return result == ncclInProgress ? ncclSuccess : result;  // As the real one does.
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  constexpr char kName[] = "ncclCommGetAsyncError";
  const Claim claim(comm, kName);
  return enter(kName, [&](ncclResult_t fault) {
    const std::shared_ptr<Communicator> self = find_communicator(comm, kName);
    if (!self) return check_ready(nullptr);
    if (fault != ncclSuccess) return fault;
    const ncclResult_t call = self->pending ? poll(*self->pending) : ncclSuccess;
    if (call != ncclInProgress) self->pending = nullptr;
    if (call != ncclInProgress && call != ncclSuccess) self->sticky_error = call;
    if (self->exchange && !is_done(*self->last_launch)) poll_transport(*self);
    *asyncError = self->is_stuck() ? self->async_error : self->sticky_error != ncclSuccess ? self->sticky_error : call;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return nccl_call("ncclCommFinalize", comm, finalize); }

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return nccl_call("ncclCommDestroy", comm, destroy); }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return nccl_call("ncclCommAbort", comm, [&](Communicator* self) {
    if (self == nullptr) return ncclSuccess;
    Communicators& aborts = thread_group().aborts;
    if (std::ranges::count(aborts, communicators().at(comm)) > 0) violation("a communicator was aborted twice");
    add_to_group(*self);
    aborts.push_back(communicators().at(comm));
    stop(*self);
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupStart() {
  return enter("ncclGroupStart", [](ncclResult_t fault) {
    if (fault == ncclSuccess) open_group();
    return fault;
  });
}

ncclResult_t ncclGroupEnd() {
  return enter("ncclGroupEnd", [](ncclResult_t fault) {
    return thread_group().depth == 0 ? fail(ncclInvalidUsage, "no group is open") : close_group(fault);
  });
}
