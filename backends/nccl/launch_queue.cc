#include "meshcomm/backends/nccl/launch_queue.h"

#include <future>

#include "meshcomm/core/cuda/backoff.h"

namespace meshcomm::internal::nccl {
namespace {

using Clock = std::chrono::steady_clock;

// Callers never wake the watchdog, which would cost each call a system call.
constexpr std::chrono::milliseconds kBusyTick(2), kIdleTick(20), kPatrolInterval(100);
// CUDA's queue holds about a thousand entries, and a call makes several: its kernels, event records and waits.
constexpr size_t kMostInFlight = 128;

// Of the GPU in its oldest launch, or of the host in making one.
struct Wait {
  Wait(LaunchQueue::Client& client, absl::Duration limit, Clock::time_point since)
      : supervisor(client.supervisor), timeout(limit), waited(absl::FromChrono(Clock::now() - since)) {}

  Supervisor& supervisor;
  absl::Duration timeout, waited;
};

bool is_at_work(const LaunchQueue::Client* client) { return client->parent != nullptr && client->is_busy(); }
bool needs_abort(const LaunchQueue::Client* client) { return is_at_work(client) && !client->supervisor.status().ok(); }

}  // namespace

std::shared_ptr<LaunchQueue> LaunchQueue::of(cuda::Gpu& gpu, const NcclApi& api) {
  static auto* const mutex = new std::mutex;
  static auto* const queues = new std::map<cuda::Gpu*, std::weak_ptr<LaunchQueue>>;
  const std::scoped_lock lock(*mutex);
  std::shared_ptr<LaunchQueue> queue = (*queues)[&gpu].lock();
  if (!queue) (*queues)[&gpu] = queue = std::make_shared<LaunchQueue>(gpu, api);
  return queue;
}

LaunchQueue::LaunchQueue(cuda::Gpu& gpu, const NcclApi& api) : gpu_(gpu), api_(api), watchdog_([this] { watch(); }) {}

LaunchQueue::~LaunchQueue() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  watchdog_.join();
  free_unused_handles();
}

void LaunchQueue::join(Client& client) {
  const std::scoped_lock lock(mutex_);
  clients_.push_back(&client);
}

void LaunchQueue::leave(Client& client) {
  const cuda::DeviceScope scope(gpu_);
  const std::scoped_lock patrol_lock(patrol_mutex_);
  const std::scoped_lock lock(mutex_);
  abort_if_needed();
  std::erase(clients_, &client);
  std::erase_if(in_flight_, [&](const Launch& launch) { return launch.client == &client; });
  if (client.parent == nullptr) return;
  unused_children_.push_back(std::exchange(client.child, nullptr));
  unused_parents_.push_back(std::exchange(client.parent, nullptr));
}

void LaunchQueue::free_unused_handles() {
  const cuda::DeviceScope scope(gpu_);
  std::unique_lock lock(mutex_);
  note_finished_launches();
  if (unused_parents_.empty() || std::any_of(clients_.begin(), clients_.end(), is_at_work)) return;
  abort_unused_handles();
  lock.unlock();
  gpu_.trim();  // The scratch memory of a group's stream has no further taker.
}

// ---- issuing ----

LaunchQueue::Turn::Turn(LaunchQueue& queue, Client& client, absl::Duration timeout, bool needs_room)
    : queue_(queue), client_(client), timeout_(timeout), turn_(queue.turn_mutex_), lock_(queue.mutex_) {
  // The watchdog keeps the deadline of a launch that is in the way. An abort that it has yet to make would take this
  // group along.
  const auto must_wait = [&] {
    return (needs_room && queue_.in_flight_.size() >= kMostInFlight) ||
           std::any_of(queue_.clients_.begin(), queue_.clients_.end(), needs_abort);
  };
  for (cuda::Backoff backoff; must_wait() && client_.supervisor.status().ok();) {
    lock_.unlock();
    backoff.pause();
    lock_.lock();
    queue_.note_finished_launches();
  }
  client_.is_issuing = true;
}

LaunchQueue::Turn::~Turn() { client_.is_issuing = false; }

absl::Status LaunchQueue::Turn::await_set_up(ncclResult_t result) {
  if (result == ncclSuccess) result = ncclInProgress;  // A split says that while it still runs.
  for (cuda::Backoff backoff; result == ncclInProgress;) {
    const bool is_oldest = queue_.in_flight_.empty();
    lock_.unlock();
    backoff.pause();
    if (is_oldest && backoff.waited() > kLongWait) client_.supervisor.note_wait(backoff.waited(), timeout_);
    if (backoff.waited() > timeout_) client_.supervisor.report_timeout(timeout_).IgnoreError();
    lock_.lock();
    MESHCOMM_RETURN_IF_ERROR(client_.supervisor.status());
    result = async_state(queue_.api_, client_.parent);
  }
  return result == ncclSuccess ? absl::OkStatus() : nccl_error(queue_.api_, result, "connect the group");
}

absl::Status LaunchQueue::Turn::launch(absl::FunctionRef<absl::Status(ncclComm_t)> calls) {
  ncclComm_t child = client_.child;
  queue_.launcher_ = {&client_, timeout_};
  queue_.is_in_nccl_.store(true, std::memory_order_relaxed);
  lock_.unlock();
  const absl::Status status = calls(child);
  queue_.is_in_nccl_.store(false, std::memory_order_release);
  lock_.lock();
  queue_.launcher_ = {};
  return client_.parent == nullptr ? client_.supervisor.status() : status;
}

absl::StatusOr<std::shared_ptr<cuda::Event>> LaunchQueue::Turn::submit(const cuda::StreamState& stream) {
  MESHCOMM_ASSIGN_OR_RETURN(std::shared_ptr<cuda::Event> event, queue_.gpu_.record(stream.stream));
  queue_.order_.note(stream, event);
  if (stream.graph == nullptr) {
    queue_.in_flight_.push_back({&client_, event, timeout_});
    ++client_.issued;
  }
  return event;
}

absl::Status LaunchQueue::Turn::count_graph(cudaGraph_t graph) {
  using Count = std::shared_ptr<std::atomic<int>>;
  const cudaHostFn_t release = [](void* object) { --**std::unique_ptr<Count>(static_cast<Count*>(object)); };
  auto* const count = new Count(client_.graphs);
  ++**count;
  const cudaError_t error = queue_.gpu_.api().graph_retain(graph, count, release);
  if (error != cudaSuccess) release(count);
  return queue_.gpu_.check(error, "follow the graph's lifetime");
}

absl::Status LaunchQueue::Turn::give_up(const absl::Status& error) {
  lock_.unlock();
  client_.supervisor.look_for_culprit(error);
  lock_.lock();
  absl::Status cause = client_.supervisor.report_error(error);
  queue_.abort_if_needed();
  return cause;
}

// ---- the watchdog ----

void LaunchQueue::watch() {
  gpu_.api().set_device(gpu_.device().index());
  const cuda::BesideCapture beside_capture(gpu_.api());
  Clock::time_point next_patrol = Clock::now() + kPatrolInterval;
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    note_finished_launches();
    abort_if_needed();
    if (launcher_.client != nullptr && !launcher_.seen_at) launcher_.seen_at = Clock::now();
    if (Clock::now() >= next_patrol) {
      patrol(lock);
      next_patrol = Clock::now() + kPatrolInterval;
    } else {
      wake_.wait_for(lock, in_flight_.empty() ? kIdleTick : kBusyTick);
    }
  }
}

// It asks peers, so it lets go of the mutex.
void LaunchQueue::patrol(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  const std::scoped_lock patrol_lock(patrol_mutex_);
  lock.lock();
  note_finished_launches();
  const std::vector<std::pair<Client*, absl::Status>> errors = poll_async_errors();
  const std::vector<Client*> clients = clients_;
  std::vector<Wait> waits;
  if (oldest_since_) waits.emplace_back(*in_flight_.front().client, in_flight_.front().timeout, *oldest_since_);
  if (launcher_.seen_at) waits.emplace_back(*launcher_.client, launcher_.timeout, *launcher_.seen_at);
  lock.unlock();

  for (const auto& [client, error] : errors) {
    client->supervisor.look_for_culprit(error);
    client->supervisor.report_error(error).IgnoreError();
  }
  for (Client* const client : clients) {
    const bool has_not_moved = std::exchange(client->finished_at_last_patrol, client->finished) == client->finished;
    const bool is_busy = client->is_busy();
    const bool was_busy = std::exchange(client->was_busy_at_last_patrol, is_busy);
    if (client->supervisor.status().ok()) client->supervisor.patrol(is_busy && was_busy && has_not_moved);
  }
  for (const Wait& wait : waits) {
    if (!wait.supervisor.status().ok()) continue;
    if (wait.waited > wait.timeout) {
      wait.supervisor.report_timeout(wait.timeout).IgnoreError();
    } else if (wait.waited > kLongWait && &wait == &waits.front()) {
      wait.supervisor.note_wait(wait.waited, wait.timeout);
    }
  }
  lock.lock();
}

void LaunchQueue::note_finished_launches() {
  while (!in_flight_.empty()) {
    // A launch is done if a later one is, so a run of them costs one query.
    const bool are_all_done = in_flight_.size() > 1 && in_flight_.back().event->query().value_or(false);
    const absl::StatusOr<bool> is_done = are_all_done ? true : in_flight_.front().event->query();
    if (!is_done.ok()) in_flight_.front().client->supervisor.report_error(is_done.status()).IgnoreError();
    if (!is_done.value_or(false)) break;
    for (size_t count = are_all_done ? in_flight_.size() : 1; count > 0; --count) {
      ++in_flight_.front().client->finished;
      in_flight_.pop_front();
    }
    oldest_since_.reset();
  }
  if (in_flight_.empty()) {
    oldest_since_.reset();
  } else if (!oldest_since_) {
    oldest_since_ = Clock::now();
  }
}

// An idle communicator is not asked: a peer that has left in good order may well have closed its sockets.
std::vector<std::pair<LaunchQueue::Client*, absl::Status>> LaunchQueue::poll_async_errors() {
  std::vector<std::pair<Client*, absl::Status>> errors;
  for (Client* const client : clients_) {
    if (!is_at_work(client) || client->is_issuing) continue;
    const ncclResult_t result = async_state(api_, client->child);
    if (result == ncclSuccess || result == ncclInProgress) continue;
    errors.emplace_back(client, nccl_error(api_, result, "finish its work"));
  }
  return errors;
}

void LaunchQueue::abort_if_needed() {
  if (std::none_of(clients_.begin(), clients_.end(), needs_abort)) return;
  note_finished_launches();
  const auto culprit = std::find_if(clients_.begin(), clients_.end(), needs_abort);
  if (culprit == clients_.end()) return;

  const absl::Status cause = (*culprit)->supervisor.status();
  std::vector<Client*> doomed;
  std::copy_if(clients_.begin(), clients_.end(), std::back_inserter(doomed), is_at_work);
  for (Client* const client : doomed) client->supervisor.adopt_cause(cause).IgnoreError();
  in_flight_.clear();
  oldest_since_.reset();

  if (std::none_of(doomed.begin(), doomed.end(), [](const Client* client) { return *client->graphs > 0; })) {
    api_.group_start();
    stop_and_abort(doomed);
    api_.group_end();
    abort_unused_handles();
    return;
  }
  // NCCL stops the kernels at once, but the group ends only when the user has destroyed the graphs.
  std::packaged_task<void()> stop([&] { stop_and_abort(doomed); });
  const std::future<void> stopped = stop.get_future();
  std::thread([&gpu = gpu_, &api = api_, stop = std::move(stop)]() mutable {
    gpu.api().set_device(gpu.device().index());
    api.group_start();
    stop();
    api.group_end();
  }).detach();
  stopped.wait();
}

// Within a group, an abort raises its flag at once, and frees nothing before the group ends.
void LaunchQueue::stop_and_abort(const std::vector<Client*>& clients) {
  for (Client* const client : clients) api_.comm_abort(std::exchange(client->parent, nullptr));
  for (cuda::Backoff backoff; is_in_nccl_.load(std::memory_order_acquire);) backoff.pause();
  for (Client* const client : clients) api_.comm_abort(std::exchange(client->child, nullptr));
}

// Parents go last, since they own what the two share.
void LaunchQueue::abort_unused_handles() {
  for (std::vector<ncclComm_t>* const handles : {&unused_children_, &unused_parents_}) {
    api_.group_start();
    for (ncclComm_t handle : std::exchange(*handles, {})) api_.comm_abort(handle);
    api_.group_end();
  }
}

}  // namespace meshcomm::internal::nccl
