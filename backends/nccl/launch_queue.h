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
// Room. A launch blocks when CUDA's own queue is full, and would then keep the watchdog from the mutex for as long as
// the oldest kernel is stuck. So only so many are in flight, and the next waits without the mutex.
//
// The end. Since an abort waits, the handle of an idle communicator is only put aside when it leaves. Such handles are
// freed by a caller that may wait, when nothing is in flight.
#pragma once

#include <condition_variable>
#include <thread>

#include "meshcomm/backends/nccl/nccl_api.h"
#include "meshcomm/backends/nccl/supervisor.h"
#include "meshcomm/core/cuda/stream_order.h"

namespace meshcomm::internal::nccl {

class LaunchQueue {
 public:
  // One communicator, as the queue sees it.
  struct Client {
    Supervisor& supervisor;
    ncclComm_t handle = nullptr;  // Null once aborted. Guarded by the queue's mutex.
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

    // Takes the result of a call, and returns once NCCL has finished making it.
    absl::Status await(ncclResult_t result, const char* action);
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

  void watch();
  void patrol(std::unique_lock<std::mutex>& lock);
  // These need the mutex.
  void note_finished_launches();
  std::vector<std::pair<Client*, absl::Status>> poll_async_errors();
  void abort_if_needed();
  void abort_handles(std::vector<ncclComm_t> handles, bool has_graphs);

  cuda::Gpu& gpu_;
  const NcclApi& api_;

  // Taken in this order.
  std::mutex patrol_mutex_;  // Held while the watchdog uses clients without mutex_.
  std::mutex turn_mutex_;    // Held through a Turn.
  std::mutex mutex_;         // Held for every NCCL call, and guards what follows. A Turn lets go of it between polls.
  std::condition_variable wake_;
  std::vector<Client*> clients_;
  std::deque<Launch> in_flight_;
  std::optional<std::chrono::steady_clock::time_point> oldest_since_;
  cuda::StreamOrder order_;
  std::vector<ncclComm_t> unused_handles_;
  bool stopping_ = false;

  std::thread watchdog_;
};

}  // namespace meshcomm::internal::nccl
