// All of this process's NCCL work on one GPU, whatever its group or world, and the watchdog that looks after it.
//
// Order. Each launch waits for the one before it, through an event if their streams differ. So kernels of two
// communicators never wait for each other's place on the GPU, and launches end in the order of their issue: only the
// oldest can be stuck, and only its deadline runs.
//
// Failure. An abort frees memory, which waits for every kernel on the device, and one of those may be stuck on the
// same dead peer. So a failed communicator with work in flight is aborted together with all others that have some, and
// they fail with its cause. Each has failed before its kernels are made to quit, so no garbage is ever called good.
//
// Two communicators. A non-blocking one starts a thread for each launch, which costs several times the launch. A
// blocking one holds its caller while it connects, and may not be aborted meanwhile. So calls go to a blocking child of
// a non-blocking parent, which stays idle. They share one abort flag, so aborting the parent lets that caller go.
//
// Room. CUDA blocks a launch or an event record when its own queue is full, and a Turn would then keep the watchdog
// from the mutex for as long as the oldest kernel is stuck. So only so many are in flight, and the next waits without
// the mutex.
//
// The end. Since an abort waits, the handle of an idle communicator is only put aside when it leaves. Such handles are
// freed by a caller that may wait, when nothing is in flight.
#pragma once

#include <condition_variable>
#include <thread>

#include "absl/functional/function_ref.h"
#include "meshcomm/backends/nccl/nccl_api.h"
#include "meshcomm/backends/nccl/supervisor.h"
#include "meshcomm/core/cuda/stream_order.h"

namespace meshcomm::internal::nccl {

class LaunchQueue {
 public:
  // One group, as the queue sees it.
  struct Client {
    Supervisor& supervisor;
    // Null once aborted. Guarded by the queue's mutex, but while the parent is splitting, NCCL may write the child.
    ncclComm_t parent = nullptr, child = nullptr;
    // Launches outside capture: those issued, and those that ended before any failure.
    std::atomic<uint64_t> issued = 0, finished = 0;
    std::atomic<bool> is_issuing = false;
    // Captured launches whose graphs are alive. The graphs share it.
    const std::shared_ptr<std::atomic<int>> graphs = std::make_shared<std::atomic<int>>(0);
    uint64_t finished_at_last_patrol = 0;  // These two are the watchdog's.
    bool was_busy_at_last_patrol = false;

    bool is_busy() const { return is_issuing || finished < issued || *graphs > 0; }
  };

  // One thread's right to call NCCL on this GPU.
  class Turn {
   public:
    // Unless the group fails, it first waits for any abort that is due and, with `needs_room`, until another launch
    // may be in flight.
    Turn(LaunchQueue& queue, Client& client, absl::Duration timeout, bool needs_room = false);
    ~Turn();

    // Takes the result of a call that makes the parent or splits it, and returns once NCCL has finished that.
    absl::Status await_set_up(ncclResult_t result);
    // Runs `calls`, which use `child` and may block, without the mutex. The watchdog keeps their deadline.
    absl::Status launch(absl::FunctionRef<absl::Status(ncclComm_t child)> calls);
    absl::Status follow_last_launch(const cuda::StreamState& stream) { return queue_.order_.follow(stream); }
    // Comes before NCCL sees a capture: from then on, an abort may wait for the graph and must not hold up its owner.
    absl::Status count_graph(cudaGraph_t graph);
    // Ends a launch, and returns the event after it.
    absl::StatusOr<std::shared_ptr<cuda::Event>> submit(const cuda::StreamState& stream);
    // Fails the group, unless it has failed, and aborts. Returns the first cause.
    absl::Status give_up(const absl::Status& error);

   private:
    LaunchQueue& queue_;
    Client& client_;
    const absl::Duration timeout_;
    const std::scoped_lock<std::mutex> turn_;
    std::unique_lock<std::mutex> lock_;
  };

  // The GPU's queue, which lasts for as long as someone holds it.
  static std::shared_ptr<LaunchQueue> of(cuda::Gpu& gpu, const NcclApi& api);
  LaunchQueue(cuda::Gpu& gpu, const NcclApi& api);
  ~LaunchQueue();

  void join(Client& client);
  void leave(Client& client);  // Afterwards its supervisor is not called again.
  void free_unused_handles();
  void wake_watchdog() { wake_.notify_one(); }

 private:
  struct Launch {
    Client* client;
    std::shared_ptr<cuda::Event> event;
    absl::Duration timeout;
  };

  struct Launcher {
    Client* client = nullptr;
    absl::Duration timeout;
    // When the watchdog first saw it, which spares a call the clock.
    std::optional<std::chrono::steady_clock::time_point> seen_at = {};
  };

  void watch();
  void patrol(std::unique_lock<std::mutex>& lock);
  // These need the mutex.
  void note_finished_launches();
  std::vector<std::pair<Client*, absl::Status>> poll_async_errors();
  void abort_if_needed();
  void stop_and_abort(const std::vector<Client*>& clients);
  void abort_unused_handles();

  cuda::Gpu& gpu_;
  const NcclApi& api_;

  // Taken in this order.
  std::mutex patrol_mutex_;  // Held while the watchdog uses clients without mutex_.
  std::mutex turn_mutex_;    // Held through a Turn.
  std::mutex mutex_;         // Guards what follows. A Turn lets go of it to launch, and between polls.
  std::condition_variable wake_;
  std::vector<Client*> clients_;
  std::deque<Launch> in_flight_;
  std::optional<std::chrono::steady_clock::time_point> oldest_since_;
  Launcher launcher_;  // Who is in Turn::launch, if anyone.
  cuda::StreamOrder order_;
  std::vector<ncclComm_t> unused_children_, unused_parents_;
  bool stopping_ = false;

  std::atomic<bool> is_in_nccl_ = false;  // The launcher is. An abort waits for that to end, and holds the mutex.
  std::thread watchdog_;
};

}  // namespace meshcomm::internal::nccl
