// NCCL's collectives, sends and receives: from a call, through its group, to one kernel on each device.
#include <algorithm>
#include <cstring>
#include <deque>

#include "tests/simulator/communicators.h"
#include "tests/simulator/streams.h"

namespace meshcomm::simulator {
namespace {

constexpr int kConnectionMib = 10;
constexpr int kFirstFloat8 = 10, kDTypeCount = 12;
constexpr int kFloat8Version = 22403, kAlltoAllVersion = 22803;

ncclResult_t from_cuda(cudaError_t error) {
  if (error == cudaSuccess) return ncclSuccess;
  return fail(ncclUnhandledCudaError, absl::StrCat("Cuda failure '", cudaGetErrorString(error), "'"));
}

bool is_to_self(const GroupedCall& entry) {
  return entry.call.signature.is_point_to_point() && entry.call.signature.root == entry.communicator->rank;
}

Transfer resolve(const GroupedCall& entry, bool is_replay) {
  const Communicator& on = *entry.communicator;
  Signature call = entry.call.signature;
  call.is_replay = is_replay;
  return {call, backing_of(entry.call.in, call.in_bytes(on.rank, on.size), on.device, call.name()),
          backing_of(entry.call.out, call.out_bytes(on.rank, on.size), on.device, call.name())};
}

// One run of a kernel. Its collectives go first, in order. Then each direction of each peer goes at its own pace.
class KernelRun {
 public:
  KernelRun(const std::vector<GroupedCall>& calls, bool is_replay) {
    std::map<Key, size_t> places;
    for (const GroupedCall& entry : calls) {
      const Transfer transfer = resolve(entry, is_replay);
      const Signature& call = transfer.signature;
      Communicator* const on = entry.communicator.get();
      const Key key = call.is_point_to_point() ? Key{on, call.verb, call.root} : Key{on, Verb::all_reduce, 0};
      std::vector<Queue>& queues = call.is_point_to_point() ? pairs_ : collectives_;
      if (places.emplace(key, queues.size()).second) queues.emplace_back();
      queues[places[key]].push_back(
          {entry.communicator, transfer, *on->abort_flag ? Step() : on->exchange->start(transfer)});
    }
    std::shuffle(pairs_.begin(), pairs_.end(), machine().random);
  }

  bool operator()() { return advance(collectives_) && advance(pairs_); }

 private:
  using Key = std::tuple<Communicator*, Verb, int>;
  struct Task {
    std::shared_ptr<Communicator> communicator;
    Transfer transfer;
    Step step;
  };
  using Queue = std::deque<Task>;

  static bool run(Task& task) {
    const Communicator& on = *task.communicator;
    if (!*on.abort_flag) return !machine().nccl_stalled && !on.is_stuck() && task.step();
    std::fill_n(task.transfer.out, task.transfer.signature.out_bytes(on.rank, on.size), std::byte{kPoison});
    return true;
  }

  // Whether all have ended.
  static bool advance(std::vector<Queue>& queues) {
    for (Queue& queue : queues) {
      while (!queue.empty() && run(queue.front())) queue.pop_front();
    }
    std::erase_if(queues, [](const Queue& queue) { return queue.empty(); });
    return queues.empty();
  }

  std::vector<Queue> collectives_, pairs_;
};

void compare_launch_order(const std::vector<GroupedCall>& calls) {
  std::set<Communicator*> involved;
  for (const GroupedCall& entry : calls) {
    if (entry.call.signature.is_point_to_point() || *entry.communicator->abort_flag) continue;
    ++entry.communicator->collectives_issued;
    involved.insert(entry.communicator.get());
  }
  for (Communicator* const on : involved) {
    std::vector<Progress> others;
    for (const auto& [handle, other] : communicators().all()) {
      if (other.get() == on || other->device != on->device || other->size == 1 || !other->exchange) continue;
      if (!*other->abort_flag) others.push_back({other->exchange->nonce(), other->collectives_issued});
    }
    on->exchange->compare_order(on->collectives_issued, others);
  }
}

// The calls of a group have no order, so none may use what another writes.
std::vector<Access> independent_accesses(const std::vector<GroupedCall>& calls) {
  std::vector<Access> all;
  std::vector<const GroupedCall*> owners;
  for (const GroupedCall& entry : calls) {
    const size_t earlier = all.size();
    for (const Access& access : entry.call.accesses(entry.communicator->rank, entry.communicator->size)) {
      if (access.run_bytes == 0) continue;
      for (size_t index = 0; index < earlier; ++index) {
        const bool is_no_op = is_to_self(entry) && is_to_self(*owners[index]) && access.address == all[index].address &&
                              access.is_write != all[index].is_write;
        if (is_no_op || !conflict(access, all[index])) continue;
        violation(owners[index]->call.signature.name(), " and ", entry.call.signature.name(),
                  " are in one group, and one depends on the other");
      }
      all.push_back(access);
      owners.push_back(&entry);
    }
  }
  return all;
}

// One device's share of a group.
struct Launch {
  std::vector<GroupedCall> calls;
  std::vector<std::shared_ptr<Stream>> streams;
};

ncclResult_t check_launch(const Launch& launch) {
  std::map<Communicator*, int> unmatched;
  for (const GroupedCall& entry : launch.calls) {
    if (is_to_self(entry)) unmatched[entry.communicator.get()] += entry.call.signature.verb == Verb::send ? 1 : -1;
  }
  if (std::ranges::any_of(unmatched, [](const auto& entry) { return entry.second != 0; })) {
    return fail(ncclInvalidUsage, "a send to self and its receive must be in one group");
  }
  for (const auto& stream : launch.streams) {
    if (stream->position.capture != launch.streams[0]->position.capture) {
      return fail(ncclInvalidUsage, "the streams of one group are not all in the same capture");
    }
  }
  return ncclSuccess;
}

ncclResult_t enqueue_kernel(const Launch& launch) {
  Stream& first = *launch.streams[0];
  Operation kernel{launch.calls[0].call.signature.name(), Operation::Kind::nccl_kernel,
                   independent_accesses(launch.calls)};
  if (launch.calls.size() > 1) kernel.name += " and the rest of its group";
  kernel.prepare = [calls = launch.calls](bool is_replay) -> Step {
    compare_launch_order(calls);
    return KernelRun(calls, is_replay);
  };
  for (const GroupedCall& entry : launch.calls) {
    if (std::ranges::count(kernel.chains, entry.communicator->last_launch) > 0) continue;
    kernel.chains.push_back(entry.communicator->last_launch);
    if (const auto& capture = first.position.capture) {
      capture->graph.lock()->communicator_tokens.push_back(entry.communicator->graph_token);
    }
  }
  for (const auto& stream : launch.streams) {
    if (const cudaError_t error = order_after(first, *stream)) return from_cuda(error);
  }
  if (const cudaError_t error = enqueue(first, std::move(kernel))) return from_cuda(error);
  for (const auto& stream : launch.streams) order_after(*stream, first);
  return ncclSuccess;
}

// While it lives, its streams take nothing else, and no other thread may launch to its devices.
class UnfinishedLaunch {
 public:
  explicit UnfinishedLaunch(std::vector<GroupedCall> traffic) {
    std::map<Communicator*, int> collectives;
    for (GroupedCall& entry : traffic) {
      Signature& call = entry.call.signature;
      if (!call.is_point_to_point()) call.place_in_group = collectives[entry.communicator.get()]++;
    }
    for (GroupedCall& entry : traffic) {
      Signature& call = entry.call.signature;
      if (!call.is_point_to_point()) call.group_size = collectives[entry.communicator.get()];
      Launch& launch = launches_[entry.communicator->device];
      const std::shared_ptr<Stream> stream = find_stream(entry.call.stream, entry.communicator->device);
      if (std::ranges::count(launch.streams, stream) == 0) launch.streams.push_back(stream);
      launch.calls.push_back(std::move(entry));
    }
    for (const auto& [device, launch] : launches_) {
      const auto [first, last] = launchers().equal_range(device);
      if (first != last && first->second != std::this_thread::get_id())
        violation("two threads launch to device ", device, " at once");
      launchers().emplace(device, std::this_thread::get_id());
      for (const auto& stream : launch.streams) ++stream->unfinished_nccl_calls;
      if (error_ == ncclSuccess) error_ = check_launch(launch);
      if (error_ == ncclSuccess) error_ = connect(launch);
    }
  }
  UnfinishedLaunch(const UnfinishedLaunch&) = delete;
  ~UnfinishedLaunch() { let_go(); }

  ncclResult_t attempt() {
    if (error_ != ncclSuccess) return error_;
    for (const auto& [device, launch] : launches_) {
      for (const GroupedCall& entry : launch.calls) {
        if (entry.communicator->exchange->is_connected(entry.call.signature)) continue;
        if (*entry.communicator->abort_flag) return fail(ncclInternalError, "the call was aborted");
        const ncclResult_t error = poll_transport(*entry.communicator);
        return error == ncclSuccess ? ncclInProgress : error;
      }
    }
    for (const auto& [device, launch] : let_go()) {
      if (const ncclResult_t error = enqueue_kernel(launch)) return error;
    }
    return ncclSuccess;
  }

 private:
  static std::multimap<int, std::thread::id>& launchers() {
    static auto& instance = *new std::multimap<int, std::thread::id>;
    return instance;
  }

  static void compare_first_uses(const Launch& launch) {
    std::map<std::pair<Exchange*, int>, Exchange::Directions> uses;
    for (const GroupedCall& entry : launch.calls) {
      const Signature& call = entry.call.signature;
      if (!call.is_point_to_point()) continue;
      Exchange::Directions& directions = uses[{entry.communicator->exchange.get(), call.root}];
      (call.verb == Verb::send ? directions.sends : directions.receives) = true;
    }
    for (const auto& [pair, directions] : uses) pair.first->compare_first_use(pair.second, directions);
  }

  static ncclResult_t connect(const Launch& launch) {
    compare_first_uses(launch);
    for (const GroupedCall& entry : launch.calls) {
      if (!entry.communicator->exchange->request_connection(entry.call.signature)) continue;
      ++machine().counters.connections;
      if (!charge_communicator(*entry.communicator, kConnectionMib)) return ncclUnhandledCudaError;
      // Connecting allocates, on a thread that knows nothing of the caller's capture mode.
      const auto& capture = launch.streams[0]->position.capture;
      if (capture && capture->mode == cudaStreamCaptureModeGlobal) {
        capture->is_invalidated = true;
        return fail(ncclUnhandledCudaError, "a connection was first used under a capture in global mode");
      }
    }
    return ncclSuccess;
  }

  std::map<int, Launch> let_go() {
    for (const auto& [device, launch] : launches_) {
      launchers().erase(launchers().find(device));
      for (const auto& stream : launch.streams) --stream->unfinished_nccl_calls;
    }
    return std::exchange(launches_, {});
  }

  std::map<int, Launch> launches_;
  ncclResult_t error_ = ncclSuccess;
};

// A collective of one rank is a copy, queued at once even inside a group.
ncclResult_t copy_alone(const GroupedCall& entry) {
  const Signature& call = entry.call.signature;
  if (entry.communicator->device != current_device)
    violation(call.name(), " of one rank needs its device to be current");
  if (call.op == ncclAvg && static_cast<int>(call.dtype) >= kFirstFloat8)
    return fail(ncclInvalidArgument, "one rank cannot average fp8");
  const auto prepare = [entry](bool is_replay) -> Step {
    return [transfer = resolve(entry, is_replay)] {
      std::memmove(transfer.out, transfer.in, transfer.signature.block_bytes());
      return true;
    };
  };
  return from_cuda(enqueue(*find_stream(entry.call.stream),
                           {call.name(), Operation::Kind::transfer, entry.call.accesses(0, 1), prepare}));
}

ncclResult_t check_arguments(const Communicator& on, const Signature& call) {
  const Options& options = machine().options;
  const auto refuse = [&](const auto&... parts) {
    return fail(ncclInvalidArgument, absl::StrCat(call.name(), " : ", parts...));
  };
  if (call.root < 0 || call.root >= on.size) return refuse("invalid root ", call.root, " among ", on.size, " ranks");
  const auto dtype = static_cast<unsigned>(call.dtype);
  const unsigned dtype_count = options.nccl_version >= kFloat8Version ? kDTypeCount : kFirstFloat8;
  if (dtype >= dtype_count) return refuse("invalid type ", dtype);
  if (static_cast<unsigned>(call.op) > ncclAvg)
    return refuse("invalid reduction operation ", static_cast<int>(call.op));
  if (call.reduces() && dtype >= kFirstFloat8 && options.compute_capability < 90) return refuse("fp8 needs sm90");
  return ncclSuccess;
}

ncclResult_t post(const Signature& signature, const void* in, void* out, ncclComm_t handle, cudaStream_t stream) {
  const char* const name = signature.name();
  return nccl_call(name, handle, [&](Communicator* on) {
    const Verb verb = signature.verb;
    const bool is_new = verb == Verb::all_to_all || verb == Verb::gather || verb == Verb::scatter;
    if (is_new && machine().options.nccl_version < kAlltoAllVersion) violation(name, " does not exist in this version");
    if (const ncclResult_t error = check_ready(on)) return error;
    if (const ncclResult_t error = check_arguments(*on, signature)) return error;
    if (on->is_finalized) violation(name, " on a communicator that was finalized");
    if (!on->is_blocking && stream == cudaStreamPerThread) violation(name, " would launch on another thread's stream");
    if (find_stream(stream, on->device)->device != on->device) violation(name, " was given a stream of another device");
    if (signature.count == 0 && !signature.is_point_to_point()) return ncclSuccess;

    const GroupedCall entry{communicators().at(handle), {signature, in, out, stream}};
    resolve(entry, false);
    if (on->size == 1 && !signature.is_point_to_point()) return copy_alone(entry);
    add_to_group(*on);
    thread_group().traffic.push_back(entry);
    return ncclSuccess;
  });
}

}  // namespace

std::function<ncclResult_t()> prepare_launch(std::vector<GroupedCall> traffic) {
  return [launch = std::make_shared<UnfinishedLaunch>(std::move(traffic))] { return launch->attempt(); };
}

}  // namespace meshcomm::simulator

using meshcomm::simulator::post;
using meshcomm::simulator::Verb;

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return post({Verb::broadcast, count, datatype, ncclSum, root}, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return post({Verb::all_reduce, count, datatype, op}, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return post({Verb::reduce, count, datatype, op, root}, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  return post({Verb::all_gather, sendcount, datatype}, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return post({Verb::reduce_scatter, recvcount, datatype, op}, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return post({Verb::send, count, datatype, ncclSum, peer}, sendbuff, nullptr, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return post({Verb::recv, count, datatype, ncclSum, peer}, nullptr, recvbuff, comm, stream);
}

// An older nccl.h does not declare these.
extern "C" {
ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
                          cudaStream_t stream) {
  return post({Verb::all_to_all, count, datatype}, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return post({Verb::gather, count, datatype, ncclSum, root}, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return post({Verb::scatter, count, datatype, ncclSum, root}, sendbuff, recvbuff, comm, stream);
}
}
